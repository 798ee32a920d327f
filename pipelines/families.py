"""Where each of diffusers' models puts the video in the sequence that it attends over. A new model is a new row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..kernels.call.tokens import Ranges, ceil_div, merged

Arguments = dict[str, Any]
"""Of the model's `forward`, by name."""
TRAINING_TIMESTEPS = 1000
BLOCK_LISTS = ("blocks", "transformer_blocks", "single_transformer_blocks", "layers")
Z_IMAGE_TOKEN_MULTIPLE = 32
QWEN_TOKENS_PER_SLOT = 4
WAN_PIXELS_PER_TOKEN, WAN_FRAMES_PER_LATENT = 256, 4


@dataclass(frozen=True)
class Layout:
    """A sequence is the video and its references, with text before or after them. `after` may be unknown."""

    video: int
    before: int = 0
    after: int | None = 0
    among: Ranges = ()
    """The text and audio that lie within the video's span, and count towards it."""
    queries: int | None = None
    """Where a call's queries are not the whole sequence, but this many of the video's tokens."""

    @property
    def has_text(self) -> bool:
        return self.before != 0 or self.after != 0 or bool(self.among)

    def keep(self, tokens: int, references: Ranges) -> Ranges | None:
        """The tokens that are never skipped, or None if a sequence of this length does not fit."""
        end = self.before + self.video
        if tokens < end or self.after not in (None, tokens - end):
            return None
        kept = [(self.before + start, self.before + stop) for start, stop in (*self.among, *references)]
        return merged([(0, self.before), *kept, (end, tokens)], tokens)


def _patches(grid: Sequence[int], patch: Sequence[int]) -> int:
    return math.prod(size // step for size, step in zip(grid, patch, strict=True))


def _length(given: Arguments, *names: str) -> int:
    return sum(given[name].shape[1] for name in names if given.get(name) is not None)


def _wan(config: Any, given: Arguments) -> Layout:
    return Layout(_patches(given["hidden_states"].shape[2:], config.patch_size))


def _ltx(config: Any, given: Arguments) -> Layout:
    return Layout(_length(given, "hidden_states"))


def _hunyuan(config: Any, given: Arguments) -> Layout:
    video = _patches(given["hidden_states"].shape[2:], (config.patch_size_t, config.patch_size, config.patch_size))
    return Layout(video, after=_length(given, "encoder_hidden_states", "encoder_hidden_states_2", "image_embeds"))


def _text_first(config: Any, given: Arguments) -> Layout:
    return Layout(_length(given, "hidden_states"), before=_length(given, "encoder_hidden_states"))


def _cogvideox(config: Any, given: Arguments) -> Layout:
    _, frames, _, height, width = given["hidden_states"].shape
    video = _patches((frames, height, width), (config.patch_size_t or 1, config.patch_size, config.patch_size))
    return Layout(video, before=_length(given, "encoder_hidden_states"))


def _mochi(config: Any, given: Arguments) -> Layout:
    """Each sample is a call of its own, without its text's padding."""
    return Layout(_patches(given["hidden_states"].shape[2:], (1, config.patch_size, config.patch_size)), after=None)


def _z_image(config: Any, given: Arguments) -> Layout | None:
    """Each sample's text follows its own image. With references, the images come in lists and the order is another."""
    if not isinstance(given["x"][0], Tensor):
        return None
    patch = given["f_patch_size"], given["patch_size"], given["patch_size"]
    smallest = min(_patches(image.shape[1:], patch) for image in given["x"])
    return Layout(ceil_div(smallest, Z_IMAGE_TOKEN_MULTIPLE) * Z_IMAGE_TOKEN_MULTIPLE, after=None)


def _wan_animate_2(config: Any, given: Arguments) -> Layout:
    """Each frame is a call of its own, with its pose after the video. An earlier pass has only the poses."""
    if given["kv_cache_mode"] != "cached":
        return Layout(0, queries=0)
    frame = math.prod(given["origin_area"]) // WAN_PIXELS_PER_TOKEN
    return Layout((given["origin_len"] // WAN_FRAMES_PER_LATENT + 2) * frame, after=None, queries=frame)


def _pan2(config: Any, given: Arguments) -> Layout:
    return Layout(_wan(config, given).video, after=_length(given, "encoder_hidden_states"))


def _flux_3(config: Any, given: Arguments) -> Layout:
    images = _length(given, "hidden_states", "image_cond_hidden_states")
    return Layout(images, before=_length(given, "encoder_hidden_states"))


def _h3_rows(given: Arguments) -> Tensor:
    """Of the pictures in the sequence: the references, and then the video."""
    return given["video_indices"] if "video_indices" in given else given["image_indices"]


def _h3(config: Any, given: Arguments) -> Layout:
    is_other = torch.ones_like(given["token_tags"], dtype=torch.bool).index_fill(0, _h3_rows(given), False)
    return Layout(len(is_other), among=_runs(is_other))


def _qwen_image_21(config: Any, given: Arguments) -> Layout:
    """The references lie among the words, and the picture follows them all."""
    slots = given["img_mask"][0]
    is_text = ~slots.repeat_interleave(torch.where(slots, QWEN_TOKENS_PER_SLOT, 1))
    return Layout(len(is_text), among=_runs(is_text), queries=math.prod(given["img_shapes"][0][-1]))


def _runs(is_reference: Tensor) -> Ranges:
    """Of the tokens along the last axis that are references in any sample."""
    flags = is_reference.reshape(-1, is_reference.shape[-1]).any(0)
    bounds = torch.nn.functional.pad(flags, (1, 1)).diff().nonzero()[:, 0].tolist()
    return tuple(zip(bounds[::2], bounds[1::2], strict=True))


def _less_noisy_tokens(config: Any, given: Arguments) -> Ranges:
    """Where each token has a timestep of its own, the given frames have a lower one than the video."""
    timestep = given["timestep"]
    return _runs(timestep < timestep.amax(1, keepdim=True)) if timestep.ndim == 2 else ()


def _replaced_first_frame(config: Any, given: Arguments) -> Ranges:
    if config.image_condition_type != "token_replace":
        return ()
    return ((0, _patches(given["hidden_states"].shape[3:], (config.patch_size, config.patch_size))),)


def _other_images(config: Any, given: Arguments) -> Ranges:
    """A token's first coordinate numbers its image."""
    return _runs(given["img_ids"][..., 0] != 0)


def _later_images(config: Any, given: Arguments) -> Ranges:
    shapes = given["img_shapes"][0]
    first = shapes[0] if isinstance(shapes[0], Sequence) else shapes
    return ((math.prod(first), _length(given, "hidden_states")),)


def _after_the_image(config: Any, given: Arguments) -> Ranges:
    return ((_length(given, "hidden_states"), _flux_3(config, given).video),)


def _before_the_image(config: Any, given: Arguments) -> Ranges:
    layout = _qwen_image_21(config, given)
    return ((0, layout.video - (layout.queries or 0)),)


def _h3_references(config: Any, given: Arguments) -> Ranges:
    levels = given["timestep_indices"]
    return _runs(levels != levels[_h3_rows(given)[-1]])


def _h3_timestep(given: Arguments) -> Tensor:
    return (1 - given["timestep"][given["timestep_indices"][_h3_rows(given)[-1]]].float()) * TRAINING_TIMESTEPS


def _timestep(given: Arguments) -> Tensor:
    return given["timestep"]


def _scaled_timestep(given: Arguments) -> Tensor:
    return given["timestep"].float() * TRAINING_TIMESTEPS


def _reversed_timestep(given: Arguments) -> Tensor:
    return (1 - given["t"].float()) * TRAINING_TIMESTEPS


@dataclass(frozen=True)
class Family:
    layout: Callable[[Any, Arguments], Layout | None]
    attention: str
    """The name, in each transformer block, of the self-attention over the video."""
    references: Callable[[Any, Arguments], Ranges] = lambda config, given: ()
    """Counted from the video's first token."""
    timestep: Callable[[Arguments], Tensor] = _timestep
    """From 1,000 for pure noise down to 0."""
    masks_padded_queries: bool = False
    """Whether its mask is a key mask that also blanks the padding's own rows, which nothing reads."""
    side_blocks: str = ""
    """The name of blocks that prepare the pictures before the numbered ones."""


FAMILIES = {
    "WanTransformer3DModel": Family(_wan, "attn1", _less_noisy_tokens),
    "WanVACETransformer3DModel": Family(_wan, "attn1"),
    "WanAnimate2Transformer3DModel": Family(_wan_animate_2, "self_attn"),
    "HunyuanVideoTransformer3DModel": Family(_hunyuan, "attn", _replaced_first_frame),
    "HunyuanVideo15Transformer3DModel": Family(_hunyuan, "attn", masks_padded_queries=True),
    "LTXVideoTransformer3DModel": Family(_ltx, "attn1", _less_noisy_tokens),
    "LTX2VideoTransformer3DModel": Family(_ltx, "attn1", _less_noisy_tokens),
    "CogVideoXTransformer3DModel": Family(_cogvideox, "attn1"),
    "MochiTransformer3DModel": Family(_mochi, "attn1"),
    "FluxTransformer2DModel": Family(_text_first, "attn", _other_images, _scaled_timestep),
    "Flux2Transformer2DModel": Family(_text_first, "attn", _other_images, _scaled_timestep),
    "QwenImageTransformer2DModel": Family(_text_first, "attn", _later_images, _scaled_timestep),
    "ZImageTransformer2DModel": Family(_z_image, "attention", timestep=_reversed_timestep),
    "MiniMaxH3Transformer3DModel": Family(_h3, "attn", _h3_references, _h3_timestep),
    "MiniMaxH3ImageTransformer2DModel": Family(_h3, "attn", _h3_references, _h3_timestep),
    "QwenImage21Transformer2DModel": Family(_qwen_image_21, "attn", _before_the_image, _scaled_timestep),
    "Flux3Transformer2DModel": Family(_flux_3, "attn", _after_the_image, _scaled_timestep, side_blocks="mode_blocks"),
    "Krea2Transformer2DModel": Family(_text_first, "attn", timestep=_scaled_timestep),
    "PAN2Transformer3DModel": Family(_pan2, "attn"),
}


def family_of(model: Module) -> Family | None:
    """A subclass with a `forward` of its own may add tokens, and so may a copy of the class outside diffusers."""
    owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    return FAMILIES.get(owner.__name__) if is_from_diffusers(owner) else None


def uncompiled(model: Any) -> Any:
    """torch.compile wraps the model."""
    return getattr(model, "_orig_mod", model)


def is_from_diffusers(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("diffusers.")


def numbered_blocks(model: Any) -> Iterator[tuple[int, Module]]:
    """Double blocks first, then single ones. Each of VACE's has the number of the block that it feeds."""
    yield from enumerate(block for name in BLOCK_LISTS for block in getattr(model, name, ()))
    if hasattr(model, "vace_blocks"):
        yield from zip(model.config.vace_layers, model.vace_blocks, strict=True)
