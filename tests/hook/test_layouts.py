"""Which calls are located, and what they keep, on hosts and models that the pinned ComfyUI does not have."""

from types import SimpleNamespace

import pytest
import torch
from newest_host import DEVICE, LINEAR_SIGMAS
from support import normal

from attention_patch.nodes.hook.hooked_pass import HookedPass
from attention_patch.nodes.hook.override import Override
from attention_patch.nodes.models.locator import Locator
from attention_patch.runtime.model_pass import (
    CROSS_ATTENTION,
    MAYBE_CROSS_ATTENTION,
    NOT_MAIN,
    NOT_VIDEO,
    UNLOCATED,
)
from attention_patch.runtime.request import FULL_PRECISION, QUERY_MASK, WIDE_HEADS, Call, request_for
from attention_patch.runtime.settings import Settings

PICTURES = SimpleNamespace(latent_rgb_factors=[[0, 0, 0]], latent_dimensions=2)
AUDIO = SimpleNamespace(latent_rgb_factors=None, latent_dimensions=2)


def empty(*shape):
    return torch.empty(1, *shape, device="meta")


def model_pass(name, latent, text=77, conditions=None, latent_format=PICTURES, **attributes):
    model = type(name, (torch.nn.Module,), {})()
    for key, value in ({"layers": torch.nn.ModuleList([torch.nn.Identity()])} | attributes).items():
        setattr(model, key, value)
    return Locator.of(model, empty(16, *latent), empty(text, 8), conditions or {}, latent_format)


def kept(found, queries, keys, routes_references=False):
    """Or the reason."""
    place = found.locate(queries, keys, {}, routes_references)
    return place if isinstance(place, str) else place.keep


@pytest.mark.parametrize(
    ("text_last", "routes_references", "keep"),
    [
        (True, False, ((0, 200), (500, 577))),
        (True, True, ((500, 577),)),
        (False, False, ((0, 277),)),
        (False, True, ((0, 77),)),
    ],
)
def test_hunyuan_keeps_its_text_at_either_end(text_last, routes_references, keep):
    """ComfyUI 0.3.64 puts the text last, and says so in each double block."""
    block = SimpleNamespace(flipped_img_txt=True) if text_last else SimpleNamespace()
    conditions = {"ref_latent": empty(16, 1, 20, 20), "guiding_frame_index": 0}
    found = model_pass("HunyuanVideo", (4, 20, 20), 77, conditions, patch_size=[1, 2, 2], double_blocks=[block])
    assert kept(found, 577, 577, routes_references) == keep


def test_flux_with_tokens_that_a_node_added_is_not_located():
    """A style adapter puts its tokens before the prompt, which then lies where the picture would."""
    found = model_pass("Flux", (40, 40), 77, {"ref_latents": [empty(16, 20, 20)]}, patch_size=2)
    assert kept(found, 577, 577) == ((0, 77), (477, 577)) and kept(found, 769, 769) == UNLOCATED


def test_qwen_image_21_keeps_the_words_between_its_references():
    conditions = {"ref_latents": [empty(16, 20, 20), empty(16, 10, 10), empty(16, 5, 5)], "image_slots": [10, 14]}
    found = model_pass("QwenImage21Transformer2DModel", (20, 20), 77, conditions)
    assert kept(found, 400, 1002, routes_references=True) == ((0, 10), (410, 414), (514, 577))
    before = [(10, 10), (400, 410), (4, 414), (100, 514), (63, 577), (25, 602)]
    assert [kept(found, *call) for call in before] == [NOT_VIDEO, *[NOT_MAIN, CROSS_ATTENTION] * 2, NOT_MAIN]


def test_flux_3_counts_the_states_of_its_early_blocks():
    found = model_pass("Flux3", (20, 20), 1, {"txt_states": empty(50, 8), "ref_states": empty(300, 8)})
    assert kept(found, 750, 750, routes_references=True) == ((700, 750),) and kept(found, 400, 400) == NOT_MAIN


def test_a_long_caption_is_not_taken_for_z_images_picture():
    found = model_pass("NextDiT", (20, 20), 1000, patch_size=2, pad_tokens_multiple=32)
    assert kept(found, 1024, 1024) == NOT_VIDEO and kept(found, 1152, 1152) == ((0, 1024), (1124, 1152))


def test_audio_as_long_as_a_guided_video_is_not_taken_for_it():
    conditions = {"keyframe_idxs": empty(3, 100, 2), "latent_shapes": [(1, 128, 5, 10, 10), (1, 8, 400, 16)]}
    assert kept(model_pass("LTXAVModel", (), 77, conditions), 400, 500) == MAYBE_CROSS_ATTENTION


@pytest.mark.parametrize(
    ("changes", "tokens", "outcome"),
    [
        ({}, 400, ()),
        ({}, 477, ((0, 77), (400, 477))),
        ({"patch_size": (1, 2, 2)}, 400, ()),
        ({"patch_size": None, "embed": torch.nn.Linear(16, 8)}, 1600, ()),
        ({"patch_size": None}, 1600, UNLOCATED),
        ({}, 485, UNLOCATED),
        ({"text": 500}, 900, UNLOCATED),
        ({"latent_format": AUDIO}, 400, UNLOCATED),
        ({"latent_format": None}, 400, UNLOCATED),
        ({"patch_size": torch.ones(2)}, 400, UNLOCATED),
        ({"layers": None}, 400, UNLOCATED),
        ({"layers": [2, 2, 6]}, 400, UNLOCATED),
        ({"text": 400}, 400, MAYBE_CROSS_ATTENTION),
        ({"conditions": {"speech": empty(400, 8)}}, 400, MAYBE_CROSS_ATTENTION),
        ({"conditions": {"latent_shapes": [(1, 16, 40, 40), (1, 8, 2, 200)]}}, 400, MAYBE_CROSS_ATTENTION),
    ],
)
def test_the_general_rule(changes, tokens, outcome):
    found = model_pass("NextYearsModel", (40, 40), **{"patch_size": 2} | changes)
    found.entered = 0
    assert kept(found, tokens, tokens) == outcome


def test_the_general_rule_takes_only_a_blocks_first_call_of_a_length():
    """A model may pad its text to the picture's length, for a refiner and for cross-attention."""
    found = model_pass("NextYearsModel", (40, 40), patch_size=2)
    assert kept(found, 400, 400) == UNLOCATED
    found.entered = 0
    assert [kept(found, 400, 400) for _ in range(2)] == [(), MAYBE_CROSS_ATTENTION]


@pytest.mark.parametrize(
    ("name", "changes", "why"),
    [
        ("LTXVModel", {}, None),
        ("LTXVModel", {"mask": None}, FULL_PRECISION),
        ("LTXVModel", {"attn_precision": torch.float32}, FULL_PRECISION),
        ("AceStepConditionGenerationModel", {}, FULL_PRECISION),
    ],
)
def test_only_ltxs_masked_calls_do_without_the_full_precision_that_they_ask_for(on_reference, name, changes, why):
    keywords = {"mask": torch.zeros(1, 1, 1, 8), "low_precision_attention": False, "skip_reshape": True} | changes
    override = Override(Settings("sage2"), LINEAR_SIGMAS, DEVICE)
    with HookedPass(override, override.run.step(), {}, model_pass(name, (2, 2, 2))).following(torch.nn.Module(), []):
        override(None, *normal(1, 1, 8, 8, 64), 1, **keywords)
    assert override.run.stats.calls == {(f"{'dense' if why else 'sage2'} on reference", why): 1}


@pytest.mark.parametrize(
    ("mask", "head_dim", "why"),
    [
        (torch.zeros(8), 128, None),
        (torch.zeros(1, 1, 8).expand(1, 8, 8), 128, None),
        (torch.zeros(1, 8, 8), 128, QUERY_MASK),
        (None, 256, WIDE_HEADS),
    ],
)
def test_a_call_that_no_sparse_kernel_takes_skips_nothing_and_says_why(mask, head_dim, why):
    q, k, _ = normal(1, 1, 8, 8, head_dim)
    call = Call()
    call.q, call.k, call.mask = q, k, mask
    request = request_for(call, Settings("sla", strict=True), None, 0.8, (), None)
    assert (request.options.sparsity, request.why) == (0 if why else 0.8, why)
