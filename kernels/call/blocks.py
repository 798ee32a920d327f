"""How a call's queries and keys are cut into blocks, and how many of those sparse attention takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .spec import CallSpec
from .tokens import Ranges, ceil_div, merged, routed_tokens
from .units import NODE, QUERY_BLOCK, UnitLayout, least_share

TILE = 128
"""Keys per tile, and queries per route, unless `block_size` needs half of that."""
SPARSE_BLOCK_SIZES = (TILE // 2, TILE)
MAX_SPARSE_TILES = 23_552
"""The router ranks one query block's key tiles in shared memory."""
MAX_PINNED_RANGES = 8
"""What a kernel's argument holds. Beyond that, the narrowest gaps between ranges are pinned too."""


@dataclass(frozen=True)
class Blocks:
    """One side: the queries or the keys."""

    tokens: int
    size: int
    pinned: tuple[tuple[int, int], ...] = ()
    """Ascending ranges of the blocks that hold tokens to keep. They are never skipped."""

    @classmethod
    def keeping(cls, tokens: int, size: int, keep: Iterable[tuple[int, int]]) -> Blocks:
        spans = ((start // size, ceil_div(stop, size)) for start, stop in merged(keep, tokens))
        ranges = list(merged(spans, tokens))
        while len(ranges) > MAX_PINNED_RANGES:
            gap = min(range(len(ranges) - 1), key=lambda i: ranges[i + 1][0] - ranges[i][1])
            ranges[gap : gap + 2] = [(ranges[gap][0], ranges[gap + 1][1])]
        return cls(tokens, size, tuple(ranges))

    @classmethod
    def regrouped(cls, tokens: int, size: int, keep: Ranges, multiple: int) -> Blocks:
        """Regrouping moves the tokens to keep to the end."""
        return cls.keeping(tokens, size, [(routed_tokens(tokens, keep, multiple), tokens)])

    @property
    def count(self) -> int:
        return ceil_div(self.tokens, self.size)

    @functools.cached_property
    def pinned_count(self) -> int:
        return sum(stop - start for start, stop in self.pinned)

    @property
    def free_count(self) -> int:
        return self.count - self.pinned_count

    @property
    def free_tokens(self) -> int:
        return self.tokens - sum(min(stop * self.size, self.tokens) - start * self.size for start, stop in self.pinned)

    def is_pinned(self, device: torch.device) -> Tensor:
        flags = torch.zeros(self.count, dtype=torch.bool, device=device)
        for start, stop in self.pinned:
            flags[start:stop] = True
        return flags


@dataclass(frozen=True)
class BlockLayout:
    """The blocks that will run. A route is one query block's list of key tiles."""

    queries: Blocks
    keys: Blocks
    route_queries: int
    """The queries that share a route."""
    tile_keys: int = TILE
    is_routed: bool = False
    top_k: int | None = None
    """The free key blocks that each free query block takes, where `sla` chooses them."""
    summarizes: bool = False
    regroups: bool = False
    units: UnitLayout | None = None
    """Where tiles are gathered from units of keys. There is then no `top_k`."""

    @classmethod
    def dense(cls, spec: CallSpec) -> BlockLayout:
        """Skips nothing but what a block mask hides."""
        rows, columns = spec.block_size
        queries, keys = Blocks(spec.q.shape[2], rows), Blocks(spec.k.shape[2], columns)
        if spec.block_mask is None:
            return cls(queries, keys, TILE)
        return cls(queries, keys, math.gcd(rows, TILE), math.gcd(columns, TILE), is_routed=True)

    @classmethod
    def requested(cls, spec: CallSpec, gathers_units: bool = False) -> BlockLayout:
        """Sparse if the mode is `sla` and it has blocks to choose."""
        if spec.mode != "sla":
            return cls.dense(spec)
        if gathers_units and spec.regroup and spec.skipped == "summarize":
            return cls._of_units(spec)
        sides = zip((spec.q.shape[2], spec.k.shape[2]), spec.block_size, (spec.query_keep, spec.keep), strict=True)
        if spec.regroup:
            queries, keys = (Blocks.regrouped(*side, max(spec.block_size)) for side in sides)
        else:
            queries, keys = (Blocks.keeping(*side) for side in sides)
        top_k = max(1, math.floor((1 - spec.sparsity) * keys.count + 1e-6))
        if not (spec.feature_map or (top_k < keys.free_count and queries.free_count > 0)):
            return cls.dense(spec)
        sizes = math.gcd(queries.size, TILE), math.gcd(keys.size, TILE)
        return cls(queries, keys, *sizes, True, top_k, spec.skipped == "summarize", spec.regroup)

    @classmethod
    def _of_units(cls, spec: CallSpec) -> BlockLayout:
        queries = Blocks.regrouped(spec.q.shape[2], TILE, spec.query_keep, NODE)
        keys = Blocks.regrouped(spec.k.shape[2], TILE, spec.keep, NODE)
        share = max(1 - spec.sparsity, least_share(keys.free_tokens))
        if share >= 1 or not queries.free_tokens:
            return cls.dense(spec)
        units = UnitLayout(queries.tokens, keys.tokens, queries.free_tokens, keys.free_tokens, share)
        return cls(queries, keys, QUERY_BLOCK, is_routed=True, regroups=True, units=units)

    @property
    def is_sparse(self) -> bool:
        return self.top_k is not None or self.units is not None

    @property
    def shares_order(self) -> bool:
        """Self-attention has one order for queries and keys, which keeps each token beside its own key."""
        return self.regroups and self.queries.tokens == self.keys.tokens

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.keys.tokens, self.tile_keys)

    @property
    def kept_tiles(self) -> int:
        """The key tiles that each free query block attends to exactly, the pinned ones included."""
        if self.top_k is None:
            return self.key_tiles
        return min(self.top_k + self.keys.pinned_count, self.keys.count)

    @property
    def summary_tiles(self) -> int:
        """The tiles of summaries, in which each key tile is one token."""
        return ceil_div(self.key_tiles, self.tile_keys) if self.summarizes else 0

    @property
    def exact_share(self) -> float:
        """The share of pairs of blocks that is computed exactly."""
        if self.units:
            return self.units.exact_share(self.units.share)
        queries = self.queries
        if not (self.is_sparse and queries.count and self.keys.count):
            return 1.0
        return (queries.pinned_count + queries.free_count * self.kept_tiles / self.keys.count) / queries.count
