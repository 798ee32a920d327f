"""Tells the self-attention over the video from the other calls of one pass through a model, and numbers it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from ...kernels.call.tokens import Ranges
from ...runtime.model_pass import (
    CROSS_ATTENTION,
    MAYBE_CROSS_ATTENTION,
    NOT_MAIN,
    NOT_VIDEO,
    UNLOCATED,
    Place,
    SelfAttention,
)
from .blocks import transformer_blocks, uncompiled
from .layouts import Inputs, Layout, layout_from_grid, layout_of


class Locator:
    def __init__(self, layout: Layout | None = None, blocks: int = 0, text: int = 0) -> None:
        self._layout, self.blocks = layout, blocks
        self._text = text
        self.modules: Sequence[Module] = ()
        self.entered: int | None = None
        """The latest block that the pass entered."""
        self._latest_block: int | None = None
        self._calls: dict[int, int] = {}
        """By block."""
        self._keeps: dict[tuple[int, int], Ranges | None] = {}
        """By the counts of queries and keys, for the pass's own layout."""
        self._seen: set[tuple[int, int]] = set()
        """The blocks and lengths of the calls that were located."""

    @classmethod
    def of(
        cls, model: Any, latent: Tensor, text: Tensor | None, conditions: dict[str, Any], latent_format: Any = None
    ) -> Locator:
        model = uncompiled(model)
        shapes = conditions.get("latent_shapes") or [latent.shape]
        inputs = Inputs(model, shapes, 0 if text is None else text.shape[-2], conditions, latent_format)
        modules = transformer_blocks(model)
        locator = cls(layout_of(inputs), len(modules), inputs.text)
        locator.modules = modules
        return locator

    @property
    def masks_need_precision(self) -> bool:
        """Whether a masked call that asks for full precision means it."""
        return not self._layout or self._layout.masks_need_precision

    def block(self, options: dict[str, Any]) -> int | None:
        """The one that is running, if that is known."""
        index = options.get("block_index")
        if index is None:
            return self.entered
        if options.get("block_type") == "single" and self.blocks:
            return index + self.blocks - options.get("total_blocks", self.blocks)
        return index

    def locate(self, queries: int, keys: int, options: dict[str, Any], routes_references: bool = False) -> Place:
        if not (layout := self._layout or layout_from_grid(options)):
            return CROSS_ATTENTION if queries != keys else NOT_VIDEO if keys == self._text else UNLOCATED
        if layout is not self._layout or (queries, keys) not in self._keeps:
            self._keeps[queries, keys] = layout.keep_in_call(queries, keys, routes_references)
        if (keep := self._keeps[queries, keys]) is None:
            return _why_not_located(layout, queries, keys)
        block = self.block(options)
        may_be_other = layout.is_inferred or keys in layout.other_lengths or queries in layout.other_lengths
        if may_be_other and (why := self._doubt(layout, queries, keys, block)):
            return why
        if block is None:
            # A node that runs the blocks' layers by itself leaves only the calls to count.
            block = len(self._calls)
        call = self._calls.get(block, 0)
        self._calls[block] = call + 1
        self._latest_block = block
        if layout.is_inferred:
            self._seen.add((block, keys))
        return SelfAttention(block, keep, call)

    def _doubt(self, layout: Layout, queries: int, keys: int, block: int | None) -> str | None:
        """Why a call with the lengths of self-attention over the video may be something else."""
        if layout.is_inferred:
            # Such a model may pad its text to any length, and may refine it before the first block.
            if block is None:
                return UNLOCATED
            if (block, keys) in self._seen:
                return MAYBE_CROSS_ATTENTION
        if keys not in layout.other_lengths and queries not in layout.other_lengths:
            return None
        # Where the video is as long as the text, only the order tells them apart: a block starts with self-attention.
        starts_block = layout is self._layout and block not in (None, self._latest_block)
        return None if starts_block and layout.starts_with_video and queries == keys else MAYBE_CROSS_ATTENTION


def _why_not_located(layout: Layout, queries: int, keys: int) -> str:
    if keys in layout.other_lengths:
        return NOT_VIDEO if queries == keys else CROSS_ATTENTION
    if keys in layout.side_lengths:
        return NOT_MAIN
    if queries == keys:
        return UNLOCATED
    # The rest of a sequence whose video has a call of its own.
    is_rest = layout.keep_in_call(keys - queries, keys) is not None and queries not in layout.other_lengths
    return NOT_MAIN if is_rest else CROSS_ATTENTION
