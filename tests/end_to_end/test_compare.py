"""Attention Compare in a real ComfyUI."""

import io
import urllib.parse

import pytest
import torch
from host import BACKEND, SHARED_SIZE, insert, interrupt, needs, store, weights_with_branches, witness
from PIL import Image

from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.testing import fp64
from attention_patch.nodes.comparison.profiler import CANDIDATES, NO_PATCH
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("compare")
VIDEO = wan.Video(256, 256, 17, steps=1)


def comparing(nodes):
    nodes[wan.SAMPLER]["class_type"] = "AttentionPatchCompare"
    nodes["save"]["inputs"]["samples"] = [wan.SAMPLER, 3]
    del nodes["times"]
    return nodes


def compare(comfyui, nodes):
    shown = comfyui.run(comparing(nodes))[wan.SAMPLER]
    return shown, {row["setting"]: row for row in shown["attention_comparison"][0]["rows"]}


def test_its_errors_are_those_of_the_patch_itself(comfyui):
    shown, rows = compare(comfyui, wan.workflow(VIDEO, mode="sla"))
    assert list(rows) == [NO_PATCH, *CANDIDATES] and all(row["milliseconds"] > 0 for row in rows.values())
    for name, patch in (("sage2", {}), ("int8", {}), ("sla 0.5", {"sparsity": 0.5}), ("sla 0.9", {"sparsity": 0.9})):
        mode = name.split()[0]
        q, k, v, out, _ = witness(comfyui, wan.workflow(VIDEO, mode=mode, max_error=0.3, **patch))[0]
        assert rows[name]["error"] == pytest.approx(fp64.error(out, fp64.attention(q, k, v)), rel=0.1)
        assert rows[name]["kernels"] == [f"{mode} on {BACKEND}"]
    assert max(rows[name]["error"] for name in (NO_PATCH, "dense")) < 0.003
    assert shown["text"][0].startswith("Recommended: ") and len(shown["text"][1].splitlines()) == 1 + len(rows)
    picture = Image.open(io.BytesIO(comfyui.fetch(f"/view?{urllib.parse.urlencode(shown['images'][0])}")))
    assert (0xD5, 0x5E, 0x00) in [colour for _, colour in picture.getcolors(100_000)]


def test_sla_is_measured_with_each_steps_own_share(comfyui):
    video = wan.Video(256, 256, 17, steps=3)
    _, rows = compare(comfyui, wan.workflow(video))
    assert (rows["sla 0.5"]["kernels"], rows["sla 0.5"]["reasons"]) == (
        [f"sage2 on {BACKEND}", f"sla on {BACKEND}"],
        [],
    )
    # At a higher sparsity these random weights lie at the bound, where rounding decides what a step runs.
    (row,) = [
        row for row in wan.sample(comfyui, wan.workflow(video, mode="sla", sparsity=0.5)).ran if not row["reason"]
    ]
    assert rows["sla 0.5"]["error"] == pytest.approx(row["measured_error"] * row["calls"] / video.steps, rel=0.25)


def test_it_measures_a_spread_of_steps_and_samples_as_dense(comfyui):
    video = wan.Video(128, 128, 17, steps=6)
    dense = wan.sample(comfyui, wan.workflow(video, mode="dense")).latent
    outputs = comfyui.run(comparing(wan.workflow(video, mode="sla")))
    assert outputs[wan.SAMPLER]["attention_comparison"][0]["steps_and_blocks"] == [[1, 0], [3, 0], [5, 0]]
    assert torch.equal(wan.saved_latent(comfyui, outputs), dense)


@pytest.mark.parametrize(("family", "subclass"), [("hunyuan", False), ("h3", False), ("h3", True)])
def test_joint_sequences(comfyui, family, subclass):
    if family == "h3":
        needs(comfyui, "0.30.0")
    nodes = wan.workflow(VIDEO)
    model = {"family": family, "seed": 0, "text": 19, "referring": False, "subclass": subclass}
    links = {"model": ["tiny", 0], "positive": ["tiny", 1], "negative": ["tiny", 1], "latent_image": ["tiny", 2]}
    sampler = {"class_type": "AttentionPatchCompare", "inputs": nodes[wan.SAMPLER]["inputs"] | links}
    shown = comfyui.run({"tiny": {"class_type": "TinyModel", "inputs": model}, "compare": sampler})["compare"]
    (facts,) = shown["attention_comparison"]
    assert facts["steps_and_blocks"] == [[0, 0], [0, 1], [0, 2]] and facts["rows"][1]["error"] < 0.005
    assert any("must not be skipped" in reason for reason in facts["rows"][-1]["reasons"]) == subclass


def test_a_trained_model_is_measured_against_its_own_formula(comfyui):
    store(comfyui, "trained_for_compare.safetensors", weights_with_branches(SHARED_SIZE))
    nodes = wan.workflow(VIDEO)
    nodes[wan.LOADER] = {
        "class_type": "AttentionPatchLoader",
        "inputs": {"unet_name": "trained_for_compare.safetensors", "weight_dtype": "default"},
    }
    shown, rows = compare(comfyui, nodes)
    assert rows["sla 0.9"]["error"] < 0.05 < rows["dense"]["error"]
    assert shown["attention_comparison"][0]["recommended"]["inputs"] == {"mode": "sla", "sparsity": 0.9}


def test_it_can_be_interrupted(comfyui):
    nodes = insert(comparing(wan.workflow(wan.Video(128, 128, 5, steps=10_000))), wan.SHIFT, "Spoil", where="nowhere")
    assert interrupt(comfyui, nodes, once_logged="not spoiling")
    assert compare(comfyui, wan.workflow(wan.Video(128, 128, 5, steps=1)))[1]["dense"]["error"] < 0.003


def test_a_model_with_nothing_to_measure(comfyui):
    nodes = insert(wan.workflow(VIDEO), wan.LOADER, "OtherAttention", manner="leave the hook unused")
    with pytest.raises(RunError, match="no self-attention to measure"):
        compare(comfyui, nodes)
