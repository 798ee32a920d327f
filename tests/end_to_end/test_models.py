"""Tiny random models from ComfyUI's own classes, each through the node: only video tokens are ever skipped."""

import collections
import functools

import pytest
import torch
from host import BACKEND, insert, needs, status, witness
from support import MAX_ERROR

from attention_patch.kernels.testing import fp64
from attention_patch.runtime.model_pass import CROSS_ATTENTION, NOT_MAIN, NOT_VIDEO, UNLOCATED
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("tiny models")
WITH_REFERENCES = ["wan", "scail-2", "hunyuan", "ltx", "ltx-2", "h3", "flux", "flux-2", "qwen", "z-image", "krea"]
FAMILIES = [*WITH_REFERENCES, "mochi", "cogvideox", "kandinsky", "cosmos", "cosmos-2", "chroma", "lumina"]
TEXT_APART = ["wan", "scail-2", "ltx", "ltx-2", "kandinsky", "cosmos", "cosmos-2"]
BLOCKS = 3
PINNED = "0.30.0"


@pytest.fixture(autouse=True)
def family_on_this_host(request, comfyui):
    if "family" in request.fixturenames:
        families = comfyui.ask("/object_info/TinyModel")["TinyModel"]["input"]["required"]["family"][0]
        if request.getfixturevalue("family") not in families:
            needs(comfyui, PINNED)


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


def with_stand_in(kind, family, *arguments, **options):
    return insert(tiny_workflow(family, *arguments, **options), "tiny", "UseStandIn", kind=kind)


def guided(family, **patch):
    nodes = tiny_workflow(family, referring=True, **patch)
    nodes["guide"] = {"class_type": "GuideStrength", "inputs": {"conditioning": ["tiny", 1], "strength": 0.7}}
    nodes["sampler"]["inputs"] |= {"positive": ["guide", 0], "negative": ["guide", 0]}
    return nodes


def changed_keys(calls, with_other_video):
    """The first keys to differ between two videos show where the video lies, whatever the pack believes."""
    changes = [(a.k != b.k).any(3).any(1)[0] for a, b in zip(calls, with_other_video, strict=True)]
    return next(changed for changed in changes if changed.any())


def as_ranges(flags):
    return [(token, token + 1) for token in flags.nonzero()[:, 0].tolist()]


def assert_top_k(call, keep, query_keep=None):
    q, k, v, out, mask = call
    kept = fp64.kept_blocks(q, k, 0.7, keep=keep, query_keep=query_keep)
    bias = kept.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., : q.shape[2], : k.shape[2]].double().log()
    assert fp64.error(out, fp64.attention(q, k, v, bias=bias + (0 if mask is None else mask))) <= MAX_ERROR
    return float(kept.double().mean())


def calls_by_reason(comfyui):
    calls = collections.Counter()
    for row in status(comfyui, "nodes"):
        calls[row["reason"]] += row["calls"]
    return calls


def sparse_calls(comfyui):
    return sum(row["calls"] for row in status(comfyui, "nodes") if row["kernel"] == f"sla on {BACKEND}")


@pytest.mark.parametrize(("family", "referring"), [(x, False) for x in FAMILIES] + [(x, True) for x in WITH_REFERENCES])
def test_only_the_video_is_sparse(comfyui, family, referring):
    other_video, calls = (one_step(comfyui, family, seed, referring=referring) for seed in (1, 0))
    video = changed_keys(calls, other_video)
    keep = as_ranges(~video)
    assert bool(keep) == (referring or family not in TEXT_APART)

    joint = [call for call in calls if call.q.shape[2] == call.k.shape[2] == len(video)]
    assert len(joint) == BLOCKS and all(is_dense(call) for call in calls if not any(call is x for x in joint))
    shares = [assert_top_k(call, keep) for call in joint]
    assert not is_dense(joint[0])
    (row,) = [row for row in status(comfyui, "nodes") if row["kernel"] == f"sla on {BACKEND}"]
    assert (row["calls"], row["reason"]) == (BLOCKS, None)
    assert row["exact_share"] == pytest.approx(shares[-1], abs=1e-4)


@pytest.mark.parametrize("family", ["wan", "hunyuan", "ltx-2", "h3", "z-image", "krea", "cosmos", "kandinsky", "sd3"])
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
    calls = calls_by_reason(comfyui)
    assert (calls["listed in dense_blocks"], calls[None]) == (dense_calls, 4 * BLOCKS - dense_calls)


@pytest.mark.parametrize("family", WITH_REFERENCES)
def test_sparse_references_leave_only_text_and_audio_exact(comfyui, family):
    calls = one_step(comfyui, family, referring=True, references="sparse", skipped="auto", regroup=True, max_error=0)
    q, k, v, out, mask = next(call for call in calls if 700 < call.q.shape[2] == call.k.shape[2] != 800)
    exact = fp64.attention(q, k, v, bias=mask)
    # Z-Image pads two captions and two sets of SigLIP tokens to 32 each, and its picture by 20.
    text = 0 if family in TEXT_APART else {"flux-2": 512, "z-image": 128}.get(family, 19)
    padding = 20 * (family == "z-image")
    # H3's audio lies between its keyframe and its video.
    audio = range(text + 255, text + 255 + 140) if family == "h3" else ()
    # HunyuanVideo's last two text tokens are padding.
    words = range(text - 2)
    if family == "hunyuan" and not mask[..., : len(words) + 2].any():
        # On the oldest hosts the text, and so the mask's padding, comes last.
        words = range(-text, -2)
    if kept := [*words, *audio]:
        assert fp64.error(out[:, :, kept], exact[:, :, kept]) <= MAX_ERROR
    tokens = q.shape[2]
    routed = (tokens - text - len(audio) - padding) // 256 * 256 if text else tokens
    (row,) = [row for row in status(comfyui, "nodes") if "exact_share" in row]
    share = 1 - (1 - row["exact_share"]) / (routed / tokens) ** 2
    # A block takes at least 128 keys.
    assert share == pytest.approx(max(0.3, 128 / routed), abs=0.01)


@pytest.mark.parametrize(
    ("family", "text", "sparse"),
    [("wan", 765, BLOCKS), ("cosmos-2", 765, BLOCKS), ("ltx", 780, 0), ("hunyuan", 900, BLOCKS)],
)
def test_text_as_long_as_the_video_is_never_sparse(comfyui, family, text, sparse):
    calls = one_step(comfyui, family, text=text)
    assert sparse_calls(comfyui) == sparse
    assert all(map(is_dense, calls[:2] if family == "hunyuan" else calls[1::2]))


def test_refiner_blocks_are_dense_and_take_no_number(comfyui):
    needs(comfyui, PINNED)
    calls = one_step(comfyui, "z-image with refiners", referring=True, dense_blocks="1", sparsity=0.9)
    assert list(map(is_dense, calls)) == [True, True, True, False, True, False]
    assert calls_by_reason(comfyui) == {NOT_VIDEO: 2, NOT_MAIN: 1, "listed in dense_blocks": 1, None: 2}


@pytest.mark.parametrize(
    "workflow",
    [
        functools.partial(tiny_workflow, "sd3", text=150),
        functools.partial(tiny_workflow, "hunyuan", text=150, subclass=True),
        functools.partial(tiny_workflow, "wan", subclass=True),
        functools.partial(with_stand_in, "TextLast", "flux", text=150),
    ],
    ids=["another class", "a subclass", "text apart", "text last"],
)
def test_a_model_that_we_have_not_met_skips_only_what_must_be_video(comfyui, workflow):
    other_video, calls = (witness(comfyui, workflow(seed=seed)) for seed in (1, 0))
    video = changed_keys(calls, other_video)
    # Both ends are kept, as the text could be at either.
    keep = as_ranges(~video | ~video.flip(0))
    joint = [call for call in calls if call.q.shape[2] == call.k.shape[2] == len(video)]
    assert len(joint) == sparse_calls(comfyui) == BLOCKS and not is_dense(joint[0])
    assert all(assert_top_k(call, keep) < 1 for call in joint)


@pytest.mark.parametrize(
    ("family", "referring", "subclass"), [("auraflow", False, False), ("h3", False, True), ("wan", True, True)]
)
def test_a_model_whose_tokens_cannot_be_located_stays_dense_and_says_so(comfyui, family, referring, subclass):
    """These add learned tokens, audio and references to the sequence."""
    assert all(map(is_dense, one_step(comfyui, family, referring=referring, subclass=subclass)))
    assert calls_by_reason(comfyui)[UNLOCATED] == BLOCKS


@pytest.mark.parametrize(("references", "kept"), [("exact", 512 + 400), ("sparse", 512)])
def test_qwen_image_21_routes_every_query_and_keeps_the_prompts_keys(comfyui, references, kept):
    needs(comfyui, PINNED)
    nodes = with_stand_in("QwenImage21Transformer2DModel", "flux-2", referring=True, references=references)
    text, reference, picture = witness(comfyui, nodes)[:3]
    assert is_dense(text) and is_dense(reference)
    assert assert_top_k(picture, [(0, kept)], query_keep=()) < 1
    assert calls_by_reason(comfyui) == {NOT_VIDEO: BLOCKS, NOT_MAIN: BLOCKS, None: BLOCKS}


@pytest.mark.parametrize(("references", "keep"), [("exact", [(765, 1020)]), ("sparse", [])])
def test_wan_animate_2_is_sparse_frame_by_frame(comfyui, references, keep):
    nodes = with_stand_in("WanAnimate2Model", "hunyuan", references=references, dense_blocks="-1")
    poses, first, *others, cross = witness(comfyui, nodes)[:5]
    assert is_dense(poses) and is_dense(cross)
    assert assert_top_k(first, []) < 1 and all(assert_top_k(frame, keep, query_keep=()) < 1 for frame in others)
    assert calls_by_reason(comfyui) == {NOT_MAIN: BLOCKS, CROSS_ATTENTION: BLOCKS, "listed in dense_blocks": 3, None: 6}


@pytest.mark.parametrize(("references", "first_kept"), [("exact", 783), ("sparse", 783 + 400)])
def test_flux_3_keeps_the_text_at_its_end(comfyui, references, first_kept):
    needs(comfyui, PINNED)
    call = witness(comfyui, with_stand_in("Flux3", "flux-2", referring=True, references=references))[0]
    assert assert_top_k(call, [(first_kept, call.k.shape[2])]) < 1 and sparse_calls(comfyui) == BLOCKS


@pytest.mark.parametrize("family", ["ltx", "ltx-2"])
def test_guided_ltx_is_sparse_under_its_key_mask(comfyui, family):
    needs(comfyui, PINNED)
    video, guides, *others = witness(comfyui, guided(family, strict=True))
    assert video.mask.shape == (1, 1, 1, 780) and video.mask.min() < 0 and guides.mask.shape == (1, 1, 156, 780)
    assert assert_top_k(video, [(624, 780)], query_keep=()) < 1 and sparse_calls(comfyui) == BLOCKS
    assert all(is_dense(call) for call in (guides, *others) if call.q.shape[2] != 624)
    assert all(row["kernel"].endswith(BACKEND) and "dense" not in row["kernel"] for row in status(comfyui, "nodes"))


def test_guided_ltx_runs_on_the_8_bit_kernels(comfyui):
    needs(comfyui, PINNED)
    for q, k, v, out, mask in witness(comfyui, guided("ltx", mode="sage2", strict=True))[:2]:
        error, error_without_mask = (fp64.error(out, fp64.attention(q, k, v, bias=bias)) for bias in (mask, None))
        assert error <= MAX_ERROR < error_without_mask
    assert {row["kernel"] for row in status(comfyui, "nodes")} == {f"sage2 on {BACKEND}"}


def test_the_defaults_regroup_around_what_is_kept(comfyui):
    needs(comfyui, PINNED)
    call = one_step(comfyui, "h3", referring=True, skipped="auto", regroup=True, strict=True)[0]
    before_video, exact = call.q.shape[2] - 765, fp64.attention(call.q, call.k, call.v)
    assert fp64.error(call.out[:, :, :before_video], exact[:, :, :before_video]) <= MAX_ERROR
    assert not is_dense(call) and torch.isfinite(call.out).all()
