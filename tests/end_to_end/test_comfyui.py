"""Workflows posted to a real ComfyUI."""

import pytest
import torch
from host import BACKEND, insert, status, store
from support import HAS_HOPPER

from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.testing import fp64
from attention_patch.runtime.settings import Settings
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("patch")
MODEL_FILE = "two_narrow_blocks.safetensors"
SIZE, VIDEO = wan.Size(dim=128, ffn=8, layers=2), wan.Video(256, 256, 9, steps=2)
CALLS = 2 * SIZE.layers * VIDEO.steps


@pytest.fixture(scope="module", autouse=True)
def model(comfyui):
    store(comfyui, MODEL_FILE, wan.random_weights(SIZE))


def workflow(video, **patch):
    nodes = wan.workflow(video, **patch)
    nodes[wan.LOADER]["inputs"]["unet_name"] = MODEL_FILE
    return nodes


@pytest.fixture(scope="module")
def plain(comfyui):
    # On Hopper, torch picks another kernel for a process's first attention call, with or without this pack.
    wan.sample(comfyui, workflow(VIDEO))
    return wan.sample(comfyui, workflow(VIDEO)).latent


def calls_of(run, kernel):
    return sum(row["calls"] for row in run.ran if row["kernel"] == kernel)


def test_the_inputs_in_their_stored_order(comfyui):
    node = comfyui.ask("/object_info/AttentionPatch")["AttentionPatch"]
    assert node["display_name"] == "Attention Patch (Sage, sparse)"
    assert node["input_order"]["required"] == ["model", "mode", "sparsity"]
    optional = {"sparse_start": Settings.sparse_start, "sparse_end": 1.0, "dense_blocks": "", "skipped": "auto"}
    optional |= {"regroup": True, "strict": False, "max_error": Settings.max_error}
    optional |= {"references": Settings.references, "forecast": 0}
    assert node["input_order"]["optional"] == list(optional)
    inputs = {name: spec[1] for group in ("required", "optional") for name, spec in node["input"][group].items()}
    assert {name: inputs[name]["default"] for name in optional} == optional
    assert inputs["mode"]["options"] == ["auto", "dense", "sage2", "sage2++", "int8", "sla"]
    assert inputs["skipped"]["options"] == ["auto", "summarize", "drop"]
    assert [inputs["sparsity"][key] for key in ("display", "min", "max", "default")] == [
        "slider",
        0,
        0.98,
        Settings.sparsity,
    ]


def test_the_card_and_its_script_are_served(comfyui):
    card = comfyui.ask("/attention_patch/status")["card"]
    assert card["name"] == (torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    assert (card["family"] == "Hopper") == HAS_HOPPER
    assert any(script.endswith("/status.js") for script in comfyui.ask("/extensions"))


@pytest.mark.parametrize(
    ("mode", "runs"), [("auto", "sage2"), ("sage2", "sage2"), ("sage2++", "sage2++"), ("int8", "int8")]
)
def test_quantised_modes(comfyui, plain, mode, runs):
    earlier = comfyui.log.stat().st_size
    run = wan.sample(comfyui, workflow(VIDEO, mode=mode, strict=True))
    assert run.ran == [{"kernel": f"{runs} on {BACKEND}", "calls": CALLS, "reason": None}]
    assert 0 < fp64.error(run.latent, plain.double()) < 0.01
    assert f"{runs} on {BACKEND} x {CALLS}" in comfyui.log.read_bytes()[earlier:].decode(errors="replace")


def test_dense(comfyui, plain):
    run = wan.sample(comfyui, workflow(VIDEO, mode="dense"))
    assert calls_of(run, "dense on cudnn" if HAS_HOPPER else "dense on reference") == CALLS
    assert fp64.error(run.latent, plain.double()) < 0.002


def test_the_slider_changes_the_result(comfyui, plain):
    runs = [wan.sample(comfyui, workflow(VIDEO, mode="sla", sparsity=s, sparse_start=0)) for s in (0.3, 0.9)]
    assert all(calls_of(run, f"sla on {BACKEND}") == CALLS / 2 for run in runs)
    mild, strong = (fp64.error(run.latent, plain.double()) for run in runs)
    assert 0 < mild < strong < 0.2


@pytest.mark.parametrize("shift", [1.0, 8.0])
def test_the_schedule_follows_a_shift_that_comes_after_the_patch(comfyui, shift):
    nodes = workflow(wan.Video(256, 256, 9, steps=5), mode="sla", sparse_start=0.2, sparse_end=0.8, dense_blocks="-1")
    nodes[wan.SHIFT]["inputs"]["shift"] = shift
    assert calls_of(wan.sample(comfyui, nodes), f"sla on {BACKEND}") == 3


@pytest.mark.parametrize("shift_first", [False, True])
def test_two_samplers_are_sparse_on_the_same_steps_as_one(comfyui, shift_first):
    """As in Wan 2.2, each half has a patch of its own."""
    nodes = workflow(wan.Video(256, 256, 9, steps=4), mode="sla", sparse_start=0.25, sparse_end=0.75)
    if shift_first:
        shift = nodes.pop(wan.SHIFT)
        nodes["timer"]["inputs"]["model"] = [wan.PATCH, 0]
        insert(nodes, wan.LOADER, shift["class_type"], wan.SHIFT, shift=shift["inputs"]["shift"])
    whole = wan.sample(comfyui, nodes)
    assert calls_of(whole, f"sla on {BACKEND}") == 2 * SIZE.layers

    nodes["late patch"] = nodes[wan.PATCH]
    nodes["late shift"] = {**nodes[wan.SHIFT], "inputs": nodes[wan.SHIFT]["inputs"] | {"model": ["late patch", 0]}}
    shared = nodes[wan.SAMPLER]["inputs"].copy()
    shared |= {"noise_seed": shared.pop("seed"), "start_at_step": 0, "end_at_step": 2}
    early = shared | {"add_noise": "enable", "return_with_leftover_noise": "enable"}
    late = shared | {"add_noise": "disable", "return_with_leftover_noise": "disable", "latent_image": ["early", 0]}
    late |= {"start_at_step": 2, "end_at_step": 4, "model": ["late patch" if shift_first else "late shift", 0]}
    for name, inputs in (("early", early), (wan.SAMPLER, late)):
        nodes[name] = {"class_type": "KSamplerAdvanced", "inputs": inputs}
    assert fp64.error(wan.sample(comfyui, nodes).latent, whole.latent.double()) < 0.01
    for patch in (wan.PATCH, "late patch"):
        assert [row["calls"] for row in status(comfyui, "nodes", patch) if "exact_share" in row] == [SIZE.layers]


def test_only_the_required_inputs(comfyui):
    nodes = workflow(VIDEO, mode="sla")
    nodes[wan.PATCH]["inputs"] = {"model": [wan.LOADER, 0], "mode": "sla", "sparsity": 0.5}
    assert calls_of(wan.sample(comfyui, nodes), f"sla on {BACKEND}") == 2 * SIZE.layers


def test_the_patch_does_not_outlive_its_node(comfyui, plain):
    nodes = workflow(VIDEO, mode="sla", sparse_start=0)
    assert not torch.equal(wan.sample(comfyui, nodes).latent, plain)
    assert torch.equal(wan.sample(comfyui, workflow(VIDEO)).latent, plain)


@pytest.mark.parametrize(
    "bad",
    [
        {"mode": "sage3"},
        {"sparsity": 1.5},
        {"sparsity": float("nan")},
        {"dense_blocks": "first", "mode": "sla"},
        {"max_error": -1},
        {"references": "some"},
    ],
    ids=str,
)
def test_a_bad_input_is_named(comfyui, bad):
    with pytest.raises(RunError, match=next(iter(bad))):
        comfyui.run(workflow(VIDEO, **bad))
