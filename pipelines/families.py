"""Where each of diffusers' models puts the video in the sequence that it attends over. A new model is a new row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..kernels.call.tokens import Ranges, ceil_div, merged

Arguments = dict[str, Any]
"""Of the model's `forward`, by name."""
TRAINING_TIMESTEPS = 1000
BLOCK_LISTS = ("blocks", "transformer_blocks", "single_transformer_blocks", "layers")
Z_IMAGE_TOKEN_MULTIPLE = 32


@dataclass(frozen=True)
class Layout:
    """A sequence is the video and its references, with text before or after them. `after` may be unknown."""

    video: int
    before: int = 0
    after: int | None = 0

    @property
    def has_text(self) -> bool:
        return self.before != 0 or self.after != 0

    def keep(self, tokens: int, references: Ranges) -> Ranges | None:
        """The tokens that are never skipped, or None if a sequence of this length does not fit."""
        end = self.before + self.video
        if tokens < end or self.after not in (None, tokens - end):
            return None
        kept = [(self.before + start, self.before + stop) for start, stop in references]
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


def _runs(is_reference: Tensor) -> Ranges:
    """Of the tokens along the last axis that are references in any sample."""
    flags = is_reference.reshape(-1, is_reference.shape[-1]).any(0).tolist()
    return merged([(at, at + 1) for at, flag in enumerate(flags) if flag], len(flags))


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
    """On the scheduler's scale."""
    masks_padded_queries: bool = False
    """Whether its mask is a key mask that also blanks the padding's own rows, which nothing reads."""


FAMILIES = {
    "WanTransformer3DModel": Family(_wan, "attn1", _less_noisy_tokens),
    "WanVACETransformer3DModel": Family(_wan, "attn1"),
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
