"""Tiny random models from ComfyUI's own classes, each through the node: only video tokens are ever skipped."""

import pytest
import torch
from host import BACKEND, insert, status, witness
from support import MAX_ERROR

from attention_patch.kernels.testing import fp64
from attention_patch.nodes.sampling import budget
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("tiny models")
WITH_REFERENCES = ["wan", "hunyuan", "ltx", "ltx-2", "h3", "flux", "qwen"]
FAMILIES = [*WITH_REFERENCES, "mochi", "cogvideox"]
BLOCKS = 3


def one_step(comfyui, family, *arguments, **options):
    return witness(comfyui, tiny_workflow(family, *arguments, **options))


def tiny_workflow(family, seed=0, text=19, referring=False, subclass=False, **patch):
    model = {"family": family, "seed": seed, "text": text, "referring": referring, "subclass": subclass}
    patch = {"mode": "sla", "sparsity": 0.7, "skipped": "drop", "regroup": False, "sparse_start": 0} | patch
    sampler = {"add_noise": "enable", "noise_seed": 0, "steps": 2, "start_at_step": 1, "end_at_step": 2, "cfg": 1}
    sampler |= {"sampler_name": "euler", "scheduler": "simple", "return_with_leftover_noise": "disable"}
    sampler |= {"model": [wan.PATCH, 0], "positive": ["tiny", 1], "negative": ["tiny", 1], "latent_image": ["tiny", 2]}
    return {
        "tiny": {"class_type": "TinyModel", "inputs": model},
        wan.PATCH: {"class_type": "AttentionPatch", "inputs": {"model": ["tiny", 0], **patch}},
        "sampler": {"class_type": "KSamplerAdvanced", "inputs": sampler},
        "finish": {"class_type": "Finish", "inputs": {"samples": ["sampler", 0]}},
    }


def is_dense(call):
    # HunyuanVideo masks the whole row of a padding token, on which torch's own kernels disagree.
    exact = fp64.attention(call.q, call.k, call.v, bias=call.mask)
    rows = torch.ones(exact.shape[:3], dtype=torch.bool) & (call.mask is None or call.mask.amax(-1) == 0)
    return fp64.error(call.out[rows], exact[rows]) <= MAX_ERROR


@pytest.mark.parametrize(("family", "referring"), [(x, False) for x in FAMILIES] + [(x, True) for x in WITH_REFERENCES])
def test_only_the_video_is_sparse(comfyui, family, referring):
    other_video, calls = (one_step(comfyui, family, seed, referring=referring) for seed in (1, 0))
    # The first keys to differ between two videos show where the video lies, whatever the pack believes.
    changes = [(a.k != b.k).any(3).any(1)[0] for a, b in zip(calls, other_video, strict=True)]
    video = next(changed for changed in changes if changed.any())
    keep = [(token, token + 1) for token in (~video).nonzero()[:, 0].tolist()]
    assert bool(keep) == (referring or family not in ("wan", "ltx", "ltx-2"))

    joint = [call for call in calls if call.q.shape[2] == call.k.shape[2] == len(video)]
    assert len(joint) == BLOCKS and all(is_dense(call) for call in calls if not any(call is x for x in joint))
    for q, k, v, out, mask in joint:
        kept = fp64.kept_blocks(q, k, 0.7, keep=keep).repeat_interleave(128, 2).repeat_interleave(128, 3)
        bias = kept[..., : len(video), : len(video)].double().log() + (0 if mask is None else mask)
        assert fp64.error(out, fp64.attention(q, k, v, bias=bias)) <= MAX_ERROR
    assert not is_dense(joint[0])
    (row,) = [row for row in status(comfyui, "nodes") if row["kernel"] == f"sla on {BACKEND}"]
    assert (row["calls"], row["reason"]) == (BLOCKS, None)
    assert row["exact_share"] == pytest.approx(float(fp64.kept_blocks(q, k, 0.7, keep=keep).double().mean()), abs=1e-4)


@pytest.mark.parametrize("family", ["wan", "hunyuan", "ltx-2", "h3"])
@pytest.mark.parametrize(("dense_blocks", "dense"), [("0", [True, False, False]), ("1; -1", [False, True, True])])
def test_blocks_are_numbered_through_the_model(comfyui, family, dense_blocks, dense):
    calls = one_step(comfyui, family, dense_blocks=dense_blocks, sparsity=0.9)
    joint = [call for call in calls if 700 < call.q.shape[2] == call.k.shape[2] != 800]
    assert list(map(is_dense, joint)) == dense


@pytest.mark.parametrize("family", ["h3", "wan", "ltx", "mochi", "cogvideox"])
@pytest.mark.parametrize(("dense_blocks", "dense_calls"), [("0-2", 12), ("-1", 4)])
def test_blocks_are_not_counted_by_calls(comfyui, family, dense_blocks, dense_calls):
    nodes = tiny_workflow(family, dense_blocks=dense_blocks)
    comfyui.run(insert(nodes, wan.PATCH, "OtherAttention", manner="four chunks"))
    calls = {row["reason"]: row["calls"] for row in status(comfyui, "nodes")}
    assert (calls["listed in dense_blocks"], calls.get(None, 0)) == (dense_calls, 4 * BLOCKS - dense_calls)


@pytest.mark.parametrize("family", WITH_REFERENCES)
def test_sparse_references_leave_only_text_and_audio_exact(comfyui, family):
    calls = one_step(comfyui, family, referring=True, references="sparse", skipped="auto", regroup=True)
    q, k, v, out, mask = next(call for call in calls if 700 < call.q.shape[2] == call.k.shape[2] != 800)
    exact = fp64.attention(q, k, v, bias=mask)
    text = {"wan": 0, "ltx": 0, "ltx-2": 0}.get(family, 19)
    # H3's audio lies between its keyframe and its video.
    audio = range(text + 255, text + 255 + 140) if family == "h3" else ()
    # HunyuanVideo's last two text tokens are padding.
    if kept := [*range(text - 2), *audio]:
        assert fp64.error(out[:, :, kept], exact[:, :, kept]) <= MAX_ERROR
    tokens = q.shape[2]
    routed = (tokens - text - len(audio)) // 256 * 256 if text else tokens
    (row,) = [row for row in status(comfyui, "nodes") if "exact_share" in row]
    share = 1 - (1 - row["exact_share"]) / (routed / tokens) ** 2
    # This is the second step of two, and a block takes at least 128 keys.
    assert share == pytest.approx(max(budget.exact_share(0.3, 0.5, 1), 128 / routed), abs=0.01)


@pytest.mark.parametrize(
    ("family", "text", "sparse_calls"), [("wan", 765, BLOCKS), ("ltx", 780, 0), ("hunyuan", 900, BLOCKS)]
)
def test_text_as_long_as_the_video_is_never_sparse(comfyui, family, text, sparse_calls):
    calls = one_step(comfyui, family, text=text)
    assert sum(row["calls"] for row in status(comfyui, "nodes") if "exact_share" in row) == sparse_calls
    assert all(map(is_dense, calls[:2] if family == "hunyuan" else calls[1::2]))


@pytest.mark.parametrize(("family", "referring"), [("hunyuan", False), ("wan", True)])
def test_a_model_whose_tokens_cannot_be_located_stays_dense_and_says_so(comfyui, family, referring):
    assert all(map(is_dense, one_step(comfyui, family, referring=referring, subclass=True)))
    assert any("must not be skipped" in row["reason"] for row in status(comfyui, "nodes"))


def test_the_defaults_regroup_around_what_is_kept(comfyui):
    call = one_step(comfyui, "h3", referring=True, skipped="auto", regroup=True, strict=True)[0]
    before_video, exact = call.q.shape[2] - 765, fp64.attention(call.q, call.k, call.v)
    assert fp64.error(call.out[:, :, :before_video], exact[:, :, :before_video]) <= MAX_ERROR
    assert not is_dense(call) and torch.isfinite(call.out).all()
