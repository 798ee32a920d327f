"""Where each model puts the video in the sequence that it attends over. A new model is a new row of LAYOUTS."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...kernels.call.tokens import Ranges, ceil_div, merged

WAN_TEXT_TOKENS = 512
H3_VISUAL_SEGMENTS = ("cond", "ref_img")
"""Keyframes, and reference images and clips."""
H3_VISUAL_TAG = 0
EVERY_TOKEN = ((0, None),)


@dataclass(frozen=True)
class Inputs:
    """What one pass through a diffusion model is given."""

    model: Any
    shapes: Sequence[Sequence[int]]
    """Of the video's latent, and of the audio's if there is one."""
    text: int
    conditions: dict[str, Any]

    def patches(self, *patch: int, of: Sequence[int] | None = None) -> int:
        """The tokens of a latent whose last axes are cut into patches of this size."""
        grid = (of or self.shapes[0])[2:]
        return math.prod(map(ceil_div, grid, (1,) * (len(grid) - len(patch)) + patch))

    def has(self, name: str) -> bool:
        return self.conditions.get(name) is not None


@dataclass(frozen=True)
class Layout:
    """A sequence is the video, with other tokens before or after it. One of those two counts may be unknown."""

    video: int
    before: int | None = 0
    after: int | None = 0
    other_lengths: frozenset[int] = field(default_factory=frozenset)
    """Of sequences that hold no video: text, audio or image embeddings."""
    visual: tuple[tuple[int, int | None], ...] = ()
    """Slices of the sequence that hold only pictures: references, keyframes and poses. They may cover the video."""
    has_block_index: bool = True
    """Whether the model tells its attention which transformer block is running."""

    def keep(self, tokens: int, routes_references: bool = False) -> Ranges | None:
        """The tokens that are never skipped, or None if a sequence of this length does not fit."""
        unknown = tokens - self.video - (self.before or 0) - (self.after or 0)
        if unknown < 0 or (unknown and None not in (self.before, self.after)):
            return None
        start = unknown if self.before is None else self.before
        routed = [(start, start + self.video)]
        if routes_references:
            routed += [slice(*span).indices(tokens)[:2] for span in self.visual]
        bounds = [0, *(bound for span in merged(routed, tokens) for bound in span), tokens]
        return tuple((first, stop) for first, stop in zip(bounds[::2], bounds[1::2], strict=True) if first < stop)


def _wan(inputs: Inputs, before: int = 0, after: int | None = 0) -> Layout:
    image = [inputs.conditions["clip_fea"].shape[-2]] if inputs.has("clip_fea") else []
    return Layout(
        inputs.patches(*inputs.model.patch_size), before, after, frozenset([inputs.text, *image]), EVERY_TOKEN
    )


def _wan_with_references(inputs: Inputs) -> Layout:
    """`reference_latent` comes first. Every other kind of reference follows the video."""
    first = inputs.has("reference_latent") and (
        inputs.model.ref_conv or type(inputs.model).__name__.startswith("SCAIL")
    )
    return _wan(inputs, inputs.patches(2, 2, of=inputs.conditions["reference_latent"].shape) if first else 0, None)


def _video_last(inputs: Inputs, *patch: int) -> Layout:
    return Layout(inputs.patches(*patch), None, other_lengths=frozenset([inputs.text]), has_block_index=False)


def _hunyuan(inputs: Inputs) -> Layout:
    """Text, then a reference, then the latent, whose first frame may be given."""
    patch = inputs.model.patch_size
    latent = inputs.patches(*patch)
    given = latent // inputs.shapes[0][2] if inputs.has("guiding_frame_index") else 0
    reference = inputs.patches(*patch, of=inputs.conditions["ref_latent"].shape) if inputs.has("ref_latent") else 0
    return Layout(latent - given, None, 0, frozenset([inputs.text]), ((-latent - reference, None),))


def _h3(inputs: Inputs) -> Layout:
    """References lie between the text and the audio, each clip after its own sound. The model lists them."""
    payload = inputs.conditions.get("minimax_payload") or {}
    segments, tags = getattr(payload.get("layout"), "segments", ()), payload.get("text_token_tags")
    visual = []
    # A list that was made for another prompt would put audio among the pictures.
    if (0, inputs.text, "text") in segments:
        visual += [(start, stop) for start, stop, kind in segments if kind in H3_VISUAL_SEGMENTS]
    # The text encoder sees the references too, and puts thousands of their patches among the words.
    if tags is not None and tags.numel() == inputs.text:
        visual += _runs_of(H3_VISUAL_TAG, tags.flatten().tolist())
    return replace(_video_last(inputs, *inputs.model.patch_size), visual=tuple(visual))


def _runs_of(wanted: int, tags: list[int]) -> Iterator[tuple[int, int]]:
    start = 0
    for tag, run in itertools.groupby(tags):
        stop = start + len(list(run))
        if tag == wanted:
            yield start, stop
        start = stop


def _text_first(inputs: Inputs) -> Layout:
    size = inputs.model.patch_size
    after = None if inputs.has("ref_latents") else 0
    return Layout(inputs.patches(size, size), inputs.text, after, visual=((inputs.text, None),))


def _mochi(inputs: Inputs) -> Layout:
    size = inputs.model.patch_size
    return Layout(inputs.patches(size, size), after=None, has_block_index=False)


def _ltx(inputs: Inputs) -> Layout:
    """Guides are the latent's last frames. Audio is a sequence of its own."""
    guides = inputs.conditions["keyframe_idxs"].shape[2] if inputs.has("keyframe_idxs") else 0
    reference = inputs.conditions["ref_audio"]["tokens"].shape[1] if inputs.has("ref_audio") else 0
    others = frozenset([inputs.text, *(reference + shape[2] for shape in inputs.shapes[1:])])
    return Layout(inputs.patches() - guides, 0, None if guides else 0, others, EVERY_TOKEN, has_block_index=False)


LAYOUTS: dict[str, Callable[[Inputs], Layout]] = {
    **dict.fromkeys(("WanModel", "SCAILWanModel", "SCAIL2WanModel"), _wan_with_references),
    **dict.fromkeys(("WanModel_S2V", "HumoWanModel"), lambda x: _wan(x, after=None)),
    "HunyuanVideo": _hunyuan,
    "MiniMaxH3Model": _h3,
    "CogVideoXTransformer3DModel": lambda x: _video_last(x, x.model.patch_size_t or 1, *[x.model.patch_size] * 2),
    **dict.fromkeys(("Flux", "QwenImageTransformer2DModel"), _text_first),
    **dict.fromkeys(("LTXVModel", "LTXAVModel"), _ltx),
    "AsymmDiTJoint": _mochi,
}


def layout_of(inputs: Inputs) -> Layout | None:
    """Subclasses add tokens in ways of their own, so only the exact class counts, or a Wan that adds none."""
    names = [kind.__name__ for kind in type(inputs.model).__mro__]
    find = LAYOUTS.get(names[0], _wan if "WanModel" in names else None)
    try:
        return find(inputs) if find else None
    except (AttributeError, IndexError, KeyError, TypeError):
        # Another release of ComfyUI may describe the model otherwise. The patch then stays dense, and says so.
        return None


def layout_from_grid(options: dict[str, Any]) -> Layout | None:
    """For a Wan that is called outside ComfyUI's own sampling."""
    if "grid_sizes" not in options:
        return None
    return Layout(math.prod(options["grid_sizes"]), other_lengths=frozenset([WAN_TEXT_TOKENS]))
