"""Workflows and flags that need `sageattention`, in a real ComfyUI that lacks it."""

import pytest
from host import BACKEND, ON_SERVER, insert, status, store_settings

from attention_patch.kernels.testing import fp64
from attention_patch.standin.finder import real_location
from tools.comfyui import wan

pytestmark = pytest.mark.skipif(real_location("sageattention") is not None, reason="the real package is installed")
VIDEO = wan.Video(128, 128, 9, steps=1)


def assert_runs_on_the_stand_in(server, nodes, mode, exact):
    nodes["last"] = {"class_type": "LastRunOfTheNodesLibrary", "inputs": {"samples": [wan.SAMPLER, 0]}}
    outputs = server.run(nodes)
    assert outputs["last"]["facts"] == [f"{mode} on {BACKEND}", True, "2.2.0"]
    assert 0 < fp64.error(wan.saved_latent(server, outputs), exact.double()) < 0.02
    assert server.log.read_text(errors="replace").count("stands in for sageattention") == 1


def test_another_packs_sage_node(comfyui):
    exact = wan.sample(comfyui, wan.workflow(VIDEO)).latent
    assert_runs_on_the_stand_in(comfyui, insert(wan.workflow(VIDEO), wan.LOADER, "PatchWithSage"), "sage2++", exact)


def test_a_pack_that_takes_what_it_finds_is_exact_unless_someone_asks(comfyui):
    """The node's inputs never change, so ComfyUI's cache must not answer for it either."""

    def is_exact(class_type="ShowMessage", **inputs):
        nodes = {"1": {"class_type": "TakesWhatItFinds", "inputs": {}}}
        return comfyui.run(nodes | {"2": {"class_type": class_type, "inputs": inputs}})["1"]["error"][0] < 1e-5

    assert not is_exact(choice="sageattn_2")
    assert is_exact(text="sage", choice="sage.safetensors", use_sage=False)
    assert not is_exact(use_sage=True)
    assert is_exact(choice="low usage")
    assert not is_exact("PatchWithSage")
    assert is_exact("AttentionPatch", mode="dense")
    assert not is_exact("AttentionPatch", mode="int8")
    try:
        for mode in ("dense", "auto"):
            comfyui.fetch("/settings/AttentionPatch.DefaultMode", mode)
            assert is_exact() == (mode == "dense")
    finally:
        store_settings(comfyui.base, "{}")
    assert is_exact()


@ON_SERVER["crowded"]
def test_comfyuis_own_flag_with_two_copies_of_the_pack(comfyui, crowded):
    exact = wan.sample(comfyui, wan.workflow(VIDEO)).latent
    assert_runs_on_the_stand_in(crowded, wan.workflow(VIDEO), "sage2", exact)


@ON_SERVER["crowded"]
def test_the_baseline_is_never_the_stand_in(crowded):
    crowded.fetch("/tests/timing", {})
    try:
        crowded.run(wan.workflow(wan.Video(128, 128, 9, steps=2), mode="sage2"))
    finally:
        crowded.fetch("/tests/card", {})
    facts = status(crowded, "reports")["report"]
    assert facts["baseline"] in ("attention_pytorch", "attention_sub_quad", "attention_xformers")
    assert facts["seconds_saved"] is not None
