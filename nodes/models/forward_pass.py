"""One pass through a diffusion model: tells its self-attention over the video from its other calls, and numbers it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ...kernels.call.tokens import Ranges
from .blocks import following, transformer_blocks, uncompiled
from .layouts import Inputs, Layout, layout_from_grid, layout_of

CROSS_ATTENTION = "cross-attention is never sparse"
NOT_VIDEO = "text and audio are never sparse"
UNLOCATED = "this sequence may hold text, audio or reference tokens, which must not be skipped"


class SelfAttention(NamedTuple):
    block: int
    """Counted through the whole model: double blocks first, then single ones."""
    blocks: int
    keep: Ranges
    call: int = 0
    """Within the block. Some nodes save memory by calling attention for a few heads at a time."""


class ModelPass:
    def __init__(self, layout: Layout | None = None, blocks: int = 0, text: int = 0) -> None:
        self._layout, self.blocks = layout, blocks
        self._text = text
        self._modules: Sequence[Module] = ()
        self._entered: int | None = None
        self._latest_index: int | None = None
        self._calls: dict[int, int] = {}
        """By block."""
        self._keeps: dict[int, Ranges | None] = {}
        """By length, for the pass's own layout."""

    @classmethod
    def of(cls, model: Any, latent: Tensor, text: Tensor | None, conditions: dict[str, Any]) -> ModelPass:
        model = uncompiled(model)
        shapes = conditions.get("latent_shapes") or [latent.shape]
        inputs = Inputs(model, shapes, 0 if text is None else text.shape[-2], conditions)
        modules = transformer_blocks(model)
        model_pass = cls(layout_of(inputs), len(modules), inputs.text)
        model_pass._modules = modules
        return model_pass

    def following_blocks(self) -> contextlib.AbstractContextManager[None]:
        """For the time of the pass, where the model does not say which block is running."""
        if self._layout and self._layout.has_block_index:
            return contextlib.nullcontext()
        return following(self._modules, self._enter)

    def block(self, options: dict[str, Any]) -> int | None:
        """The one that is running, if that is known."""
        index = options.get("block_index")
        if index is None:
            return self._entered
        if options.get("block_type") == "single" and self.blocks:
            return index + self.blocks - options.get("total_blocks", self.blocks)
        return index

    def locate(
        self, queries: int, keys: int, options: dict[str, Any], routes_references: bool = False
    ) -> SelfAttention | str:
        """Or why the call must stay dense."""
        if queries != keys:
            return CROSS_ATTENTION
        if not (layout := self._layout or layout_from_grid(options)):
            return NOT_VIDEO if keys == self._text else UNLOCATED
        if layout is not self._layout or keys not in self._keeps:
            self._keeps[keys] = layout.keep(keys, routes_references)
        index, keep = options.get("block_index"), self._keeps[keys]
        # Where the video is as long as the text, only the order tells them apart: a block starts with self-attention.
        starts_block = self._layout is not None and index is not None and index != self._latest_index
        if keys in layout.other_lengths and not (starts_block and keep is not None):
            return NOT_VIDEO if keep is None else f"{CROSS_ATTENTION}, and this call could be one"
        if keep is None:
            return UNLOCATED
        if (block := self.block(options)) is None:
            # A node that runs the blocks' layers by itself leaves only the calls to count.
            block = len(self._calls)
        call = self._calls.get(block, 0)
        self._calls[block] = call + 1
        self._latest_index = index
        return SelfAttention(block, self.blocks or options.get("total_blocks", 0), keep, call)

    def _enter(self, block: int) -> None:
        self._entered = block
