"""One pass through a diffusion model: tells its self-attention over the video from its other calls, and numbers it."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any, NamedTuple

from torch import Tensor

from .layouts import Inputs, Layout, layout_from_grid, layout_of

CROSS_ATTENTION = "cross-attention is never sparse"
NOT_VIDEO = "text and audio are never sparse"
UNLOCATED = "this sequence may hold text, audio or reference tokens, which must not be skipped"
BLOCK_LISTS = ("blocks", "transformer_blocks", "double_blocks", "single_blocks")


class SelfAttention(NamedTuple):
    block: int
    """Counted through the whole model: double blocks first, then single ones."""
    blocks: int
    keep: tuple[tuple[int, int], ...]


class ModelPass:
    def __init__(self, layout: Layout | None = None, blocks: int = 0, text: int = 0) -> None:
        self._layout, self.blocks = layout, blocks
        self._text = text
        self._calls, self._latest_index = 0, None

    @classmethod
    def of(cls, model: Any, latent: Tensor, text: Tensor | None, conditions: dict[str, Any]) -> ModelPass:
        # torch.compile wraps the model.
        model = getattr(model, "_orig_mod", model)
        shapes = conditions.get("latent_shapes") or [latent.shape]
        inputs = Inputs(model, shapes, 0 if text is None else text.shape[-2], conditions)
        blocks = sum(len(x) for name in BLOCK_LISTS if isinstance(x := getattr(model, name, None), Sized))
        return cls(layout_of(inputs), blocks, inputs.text)

    def locate(self, queries: int, keys: int, options: dict[str, Any]) -> SelfAttention | str:
        """Or why the call must stay dense."""
        if queries != keys:
            return CROSS_ATTENTION
        if not (layout := self._layout or layout_from_grid(options)):
            return NOT_VIDEO if keys == self._text else UNLOCATED
        index, keep = options.get("block_index"), layout.keep(keys)
        # Where the video is as long as the text, only the order tells them apart: a block starts with self-attention.
        starts_block = self._layout is not None and index is not None and index != self._latest_index
        if keys in layout.other_lengths and not (starts_block and keep is not None):
            return NOT_VIDEO if keep is None else f"{CROSS_ATTENTION}, and this call could be one"
        if keep is None:
            return UNLOCATED
        blocks = self.blocks or options.get("total_blocks", 0)
        block = self._calls if index is None else index
        if options.get("block_type") == "single":
            block += blocks - options.get("total_blocks", blocks)
        self._calls, self._latest_index = self._calls + 1, index
        return SelfAttention(block, blocks, keep)
