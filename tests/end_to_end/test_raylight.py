"""The node for raylight, against a stand-in of its hook and of Ray's pickled calls, with ComfyUI's own tiny models."""

import subprocess
import sys
import uuid
from typing import NamedTuple

import pytest
import torch
from host import BACKEND, ON_SERVER, SHARED_SIZE, needs, store, weights_with_branches
from support import MAX_ERROR

from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.testing import fp64
from tools.comfyui.pinned import find_comfyui

pytestmark = ON_SERVER["crowded"]
BLOCKS, TEXT, VIDEO_TOKENS, H3_AUDIO = 3, 19, 765, 140
TOP_K = {"mode": "sla", "sparsity": 0.7, "skipped": "drop", "regroup": False, "references": "exact"}


@pytest.fixture(scope="module")
def comfyui(crowded):
    """For its cache, which keeps a node's earlier results."""
    return crowded


class Call(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    rows_left_to_raylight: int

    def error(self, **options):
        return fp64.error(self.out, fp64.attention(self.q, self.k, self.v, **options))


class Run(NamedTuple):
    message: bytes
    calls: list[Call]
    log: str


def run(comfyui, family="wan", loader=None, text=TEXT, steps=1, sampled="patch", keeps_node=False, **patch):
    model = {"family": family, "seed": 0, "text": text, "referring": False, "subclass": False}
    sampler = {"add_noise": "enable", "noise_seed": 0, "steps": steps, "start_at_step": 0, "end_at_step": steps}
    sampler |= {"cfg": 1, "sampler_name": "euler", "scheduler": "simple", "return_with_leftover_noise": "disable"}
    sampler |= {"positive": ["tiny", 1], "negative": ["tiny", 1], "latent_image": ["tiny", 2], "file": uuid.uuid4().hex}
    patch = {"ray_actors": ["loader", 0], "enabled": True, "mode": "sla", "sparsity": 0.7, "max_error": 0} | patch
    earlier = comfyui.log.stat().st_size
    nodes = {
        "tiny": {"class_type": "TinyModel", "inputs": model},
        "loader": {"class_type": "RayLoader", "inputs": {"model": ["tiny", 0], "cards": 4} | (loader or {})},
        "patch": {"class_type": "AttentionPatchRaylight", "inputs": patch},
        "sampler": {"class_type": "RaySampler", "inputs": sampler | {"ray_actors": [sampled, 0]}},
        "finish": {"class_type": "Finish", "inputs": {"samples": ["sampler", 0]}},
    }
    if sampled != "patch" and not keeps_node:
        del nodes["patch"]
    comfyui.run(nodes)
    message, calls = torch.load(comfyui.base / "output" / sampler["file"])
    log = comfyui.log.read_bytes()[earlier:].decode(errors="replace")
    return Run(bytes(message), [Call(*call) for call in calls], log)


def top_k_error(q, k, v, out, keep):
    tokens = k.shape[2]
    kept = fp64.kept_blocks(q, k, 0.7, keep=keep).repeat_interleave(128, 2).repeat_interleave(128, 3)
    assert not kept.all()
    return fp64.error(out, fp64.attention(q, k, v, bias=kept[..., :tokens, :tokens].double().log()))


def test_a_quantised_mode_takes_every_call_with_its_scale(comfyui):
    _, calls, log = run(comfyui, loader={"softmax_scale": 0.05}, mode="sage2", strict=True)
    assert len(calls) == 2 * BLOCKS and f"sage2 on {BACKEND} x {2 * BLOCKS}" in log
    assert all(not call.rows_left_to_raylight and 0 < call.error(scale=0.05) <= MAX_ERROR for call in calls)


@pytest.mark.parametrize("cuts_keys", [False, True], ids=["padded keys", "cut keys"])
@pytest.mark.parametrize("family", ["wan", "h3", "ltx"])
def test_sla_keeps_text_audio_and_padding(comfyui, family, cuts_keys):
    if family == "h3":
        needs(comfyui, "0.30.0")
    _, calls, log = run(comfyui, family, {"cards": 8, "cuts_keys": cuts_keys}, strict=True, **TOP_K)
    tokens = {"wan": VIDEO_TOKENS, "h3": TEXT + H3_AUDIO + VIDEO_TOKENS, "ltx": 780}[family]
    padding = -tokens % 8
    over_the_video = [call for call in calls if call.k.shape[2] >= tokens]
    assert padding and len(over_the_video) == BLOCKS and f"sla on {BACKEND} x {BLOCKS}" in log
    for q, k, v, out, rows_left_to_raylight in over_the_video:
        keys = k.shape[2]
        # H3's length is not known beforehand, so padded keys make the text and audio seem that much longer.
        before = [(0, keys - VIDEO_TOKENS)] if family == "h3" else []
        after = [(tokens, keys)] if family != "h3" and not cuts_keys else []
        assert top_k_error(q[:, :, :keys], k, v, out[:, :, :keys], before + after) <= MAX_ERROR
        assert out.shape == q.shape and rows_left_to_raylight == (padding if cuts_keys else 0)
        if cuts_keys:
            assert fp64.error(out[:, :, keys:], fp64.attention(q[:, :, keys:], k, v)) < 0.01


def test_sla_follows_its_schedule(comfyui):
    _, calls, log = run(comfyui, steps=2, sparse_start=0.5, dense_blocks="-1", **TOP_K)
    is_sparse = [call.error() > MAX_ERROR for call in calls[::2]]
    assert is_sparse == [False, False, False, True, True, False]
    assert all(call.error() <= MAX_ERROR for call in calls[1::2])
    assert "outside sparse_start to sparse_end" in log and "listed in dense_blocks" in log


def test_the_default_sla_measures_its_error(comfyui):
    assert "measured error" in run(comfyui, strict=True).log


def test_copies_of_the_text_that_add_up_to_the_video_are_not_skipped(comfyui):
    _, calls, _ = run(comfyui, loader={"cards": 3}, text=VIDEO_TOKENS // 3, **TOP_K)
    assert all(call.q.shape == call.k.shape for call in calls)
    assert [call.error() > MAX_ERROR for call in calls] == [True, False] * BLOCKS


def test_a_model_whose_tokens_raylight_reorders_is_not_sparse(comfyui):
    _, calls, log = run(comfyui, "qwen", **TOP_K)
    assert calls and all(not call.rows_left_to_raylight and call.error() <= MAX_ERROR for call in calls)
    assert "No call ran as sla: raylight may mix this model's text" in log
    with pytest.raises(RunError, match="No call ran as sla"):
        run(comfyui, "qwen", strict=True, **TOP_K)


@pytest.mark.parametrize(("loader", "words"), [({"ring": 2}, "ring_degree above 1"), ({"causal": True}, "causal")])
def test_another_formula_goes_back_to_raylight(comfyui, loader, words):
    _, calls, log = run(comfyui, loader=loader)
    assert all(call.rows_left_to_raylight == call.q.shape[2] for call in calls)
    assert f"raylight's attention x {2 * BLOCKS}" in log and words in log
    with pytest.raises(RunError, match=words):
        run(comfyui, loader=loader, strict=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the workers would see the real card")
def test_a_card_without_kernels_leaves_the_calls_to_raylight(comfyui):
    comfyui.fetch("/tests/card", {"name": "NVIDIA GeForce GTX 1080", "sm": 61})
    try:
        _, calls, log = run(comfyui, mode="sage2")
    finally:
        comfyui.fetch("/tests/card", {})
    assert all(call.rows_left_to_raylight == call.q.shape[2] and call.error() < 0.01 for call in calls)
    assert f"raylight's attention x {2 * BLOCKS}" in log


def test_the_workers_follow_each_change_of_the_node(comfyui):
    for mode in ("int8", "sage2", "int8"):
        log = run(comfyui, mode=mode).log
        assert f"{mode} on {BACKEND}" in log and log.count("Attention Patch in raylight") == 1
    _, calls, log = run(comfyui, enabled=False)
    assert all(call.rows_left_to_raylight for call in calls) and "Attention Patch" not in log


@pytest.mark.parametrize("keeps_node", [False, True], ids=["deleted", "left unwired"])
def test_a_patch_ends_with_its_node_and_returns_with_it(comfyui, keeps_node):
    for sampled in ("patch", "loader") * 2:
        calls = run(comfyui, sampled=sampled, keeps_node=keeps_node, mode="int8").calls
        assert {bool(call.rows_left_to_raylight) for call in calls} == {sampled == "loader"}


def test_a_branch_that_raylight_drops_stops_the_run(comfyui):
    name = store(comfyui, "for_raylight.safetensors", weights_with_branches(SHARED_SIZE)).name
    with pytest.raises(RunError, match=f"{name} has a linear branch, which raylight drops"):
        run(comfyui, loader={"unet_name": name})


def test_a_process_without_the_pack_or_a_server_can_read_the_message(comfyui):
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[0].__name__, 'server' in sys.modules)"
    message = run(comfyui, mode="int8").message
    worker = subprocess.run([sys.executable, "-c", script], input=message, cwd=find_comfyui(), capture_output=True)
    assert worker.stdout.split() == [b"patch_model", b"False"], worker.stderr.decode()
