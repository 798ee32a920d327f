"""Where each video model puts the video in the sequence that it attends over."""

from __future__ import annotations

from dataclasses import replace

from ...kernels.call.tokens import merged
from .sequence import EVERY_TOKEN, Inputs, Layout

H3_VISUAL_SEGMENTS = ("cond", "ref_img")
"""Keyframes, and reference images and clips."""
H3_VISUAL_TAG = 0


def wan(inputs: Inputs, before: int = 0, after: int | None = 0) -> Layout:
    image = [inputs.conditions["clip_fea"].shape[-2]] if inputs.has("clip_fea") else []
    return Layout(
        inputs.patches(*inputs.model.patch_size), before, after, frozenset([inputs.text, *image]), EVERY_TOKEN
    )


def wan_with_references(inputs: Inputs) -> Layout:
    """`reference_latent` comes first. Every other kind of reference follows the video."""
    first = inputs.has("reference_latent") and (
        inputs.model.ref_conv or type(inputs.model).__name__.startswith("SCAIL")
    )
    return wan(inputs, inputs.patches(2, 2, of=inputs.conditions["reference_latent"].shape) if first else 0, None)


def wan_with_references_last(inputs: Inputs) -> Layout:
    return wan(inputs, after=None)


def causal_wan(inputs: Inputs) -> Layout:
    """The new frames attend to themselves and, before them, to the cached ones, which count as references."""
    new = wan(inputs)
    return replace(new, before=None, queries=new.video)


def wan_animate_2(inputs: Inputs) -> Layout:
    """Each frame attends in turn to the video and, but for the first, to one frame of poses.

    The poses have a sequence of their own, which is one frame shorter than the video.
    """
    whole = wan(inputs)
    frame = whole.video // inputs.shapes[0][2]
    by_frame = replace(whole, queries=frame), replace(whole, queries=frame, after=frame)
    return replace(whole, variants=by_frame, side_lengths=frozenset([whole.video - frame]))


def hunyuan(inputs: Inputs) -> Layout:
    """A reference, then the latent, whose first frame may be given. The text comes first, or on older hosts last."""
    patch = inputs.model.patch_size
    latent = inputs.patches(*patch)
    given = latent // inputs.shapes[0][2] if inputs.has("guiding_frame_index") else 0
    reference = inputs.patches(*patch, of=inputs.conditions["ref_latent"].shape) if inputs.has("ref_latent") else 0
    text = frozenset([inputs.text])
    if any(getattr(block, "flipped_img_txt", False) for block in getattr(inputs.model, "double_blocks", ())):
        return Layout(latent - given, reference + given, None, text, ((0, reference + latent),))
    return Layout(latent - given, None, 0, text, ((-latent - reference, None),))


def h3(inputs: Inputs) -> Layout:
    """References lie between the text and the audio, each clip after its own sound. The model lists them."""
    payload = inputs.conditions.get("minimax_payload") or {}
    segments, tags = getattr(payload.get("layout"), "segments", ()), payload.get("text_token_tags")
    visual = []
    # A list that was made for another prompt would put audio among the pictures.
    if (0, inputs.text, "text") in segments:
        visual += [(start, stop) for start, stop, kind in segments if kind in H3_VISUAL_SEGMENTS]
    # The text encoder sees the references too, and puts thousands of their patches among the words.
    if tags is not None and tags.numel() == inputs.text:
        patches = [(at, at + 1) for at, tag in enumerate(tags.flatten().tolist()) if tag == H3_VISUAL_TAG]
        visual += merged(patches, inputs.text)
    return replace(_video_last(inputs, *inputs.model.patch_size), visual=tuple(visual))


def cogvideox(inputs: Inputs) -> Layout:
    size = inputs.model.patch_size
    return _video_last(inputs, inputs.model.patch_size_t or 1, size, size)


def mochi(inputs: Inputs) -> Layout:
    size = inputs.model.patch_size
    return Layout(inputs.patches(size, size), after=None)


def ltx(inputs: Inputs) -> Layout:
    """Guides are the latent's last frames. Audio is a sequence of its own.

    Where a guide has a strength or a mask, the video's queries and the guides' attend in separate calls.
    """
    guides = inputs.conditions["keyframe_idxs"].shape[2] if inputs.has("keyframe_idxs") else 0
    reference = inputs.conditions["ref_audio"]["tokens"].shape[1] if inputs.has("ref_audio") else 0
    others = frozenset([inputs.text, *(reference + shape[2] for shape in inputs.shapes[1:])])
    video, after = inputs.patches() - guides, None if guides else 0
    # Some guiders leave out a block's self-attention.
    whole = Layout(video, 0, after, others, EVERY_TOKEN, starts_with_video=False, masks_need_precision=False)
    return replace(whole, variants=(replace(whole, queries=video),)) if guides else whole


def kandinsky(inputs: Inputs) -> Layout:
    return Layout(inputs.patches(*inputs.model.patch_size), other_lengths=frozenset([inputs.text]))


def cosmos(inputs: Inputs) -> Layout:
    size = inputs.model.patch_spatial
    video = inputs.patches(inputs.model.patch_temporal, size, size)
    return Layout(video, other_lengths=frozenset([inputs.text]))


def _video_last(inputs: Inputs, *patch: int) -> Layout:
    return Layout(inputs.patches(*patch), None, other_lengths=frozenset([inputs.text]))
