"""A patched model under torch.compile with fullgraph, in a real ComfyUI."""

import json

import pytest
from host import BACKEND, insert, needs, status, store

from attention_patch.kernels.testing import fp64
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("fullgraph")
SIZE, VIDEO = wan.Size(dim=128, ffn=8, layers=3), wan.Video(256, 256, 9, steps=4)
SPARSE = {"mode": "sla", "sparsity": 0.8, "sparse_start": 0.2, "dense_blocks": "1", "strict": True}
MODEL_FILE = "compiled.safetensors"


@pytest.fixture(scope="module", autouse=True)
def model(comfyui):
    needs(comfyui, "0.30.0")
    store(comfyui, MODEL_FILE, wan.random_weights(SIZE))


def workflow(**patch):
    nodes = wan.workflow(VIDEO, **patch)
    nodes[wan.LOADER]["inputs"]["unet_name"] = MODEL_FILE
    return nodes


def new_graphs(comfyui, reset=False):
    """For each, the count of attention operators in it."""
    return json.loads(comfyui.fetch("/tests/graphs", {"reset": reset}))


def counts(run):
    return [(row["kernel"], row["calls"], row["reason"], round(row.get("exact_share", 1), 2)) for row in run.ran]


@pytest.mark.parametrize(("what", "graphs"), [("blocks", [2, 2]), ("model", [2 * SIZE.layers])])
def test_the_same_graphs_serve_every_step_block_and_setting(comfyui, what, graphs):
    """Wan's first block has a graph of its own without the patch too, because its input is transposed."""
    new_graphs(comfyui, reset=True)
    cases = [(wan.LOADER, SPARSE), (wan.SHIFT, SPARSE | {"sparsity": 0.9, "dense_blocks": "0,-1"})]
    for after, patch in [*cases, (wan.SHIFT, {"mode": "int8"})]:
        eager = wan.sample(comfyui, workflow(**patch))
        run = wan.sample(comfyui, insert(workflow(**patch), after, "FullGraph", what=what))
        assert counts(run) == counts(eager) and f"{patch['mode']} on {BACKEND}" in run.kernels
        assert fp64.error(run.latent, eager.latent.double()) < 0.02 and status(comfyui, "warnings") == []
    assert new_graphs(comfyui) == graphs


@pytest.mark.parametrize("backend", ["cudagraphs", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_comfyuis_own_compile_node(comfyui, backend):
    new_graphs(comfyui, reset=True)
    run = wan.sample(comfyui, insert(workflow(**SPARSE), wan.SHIFT, "TorchCompileModel", backend=backend))
    eager = wan.sample(comfyui, workflow(**SPARSE))
    assert counts(run) == counts(eager) and fp64.error(run.latent, eager.latent.double()) < 0.02
