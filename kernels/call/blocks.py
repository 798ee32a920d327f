"""How a call's queries and keys are cut into blocks, and how many of those sparse attention takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .spec import CallSpec

TILE = 128
"""Keys per tile, and queries per route, unless `block_size` needs half of that."""
SPARSE_BLOCK_SIZES = (TILE // 2, TILE)
MAX_SPARSE_TILES = 23_552
"""The router ranks one query block's key tiles in shared memory."""
MAX_PINNED_RANGES = 8
"""What a kernel's argument holds. Beyond that, the narrowest gaps between ranges are pinned too."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class Blocks:
    """One side: the queries or the keys."""

    tokens: int
    size: int
    pinned: tuple[tuple[int, int], ...] = ()
    """Ascending ranges of the blocks that hold tokens to keep. They are never skipped or regrouped."""

    @classmethod
    def keeping(cls, tokens: int, size: int, keep: Iterable[tuple[int, int]]) -> Blocks:
        ranges: list[tuple[int, int]] = []
        for start, stop in sorted(keep):
            if start < min(stop, tokens):
                first, end = start // size, ceil_div(min(stop, tokens), size)
                if ranges and first <= ranges[-1][1]:
                    first, end = ranges[-1][0], max(end, ranges.pop()[1])
                ranges.append((first, end))
        while len(ranges) > MAX_PINNED_RANGES:
            gap = min(range(len(ranges) - 1), key=lambda i: ranges[i + 1][0] - ranges[i][1])
            ranges[gap : gap + 2] = [(ranges[gap][0], ranges[gap + 1][1])]
        return cls(tokens, size, tuple(ranges))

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

    def free_positions(self, device: torch.device) -> Tensor:
        positions = torch.arange(self.free_tokens, device=device)
        for start, stop in self.pinned:
            positions += (positions >= start * self.size) * (stop - start) * self.size
        return positions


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

    @classmethod
    def dense(cls, spec: CallSpec) -> BlockLayout:
        """Skips nothing but what a block mask hides."""
        rows, columns = spec.block_size
        queries, keys = Blocks(spec.q.shape[2], rows), Blocks(spec.k.shape[2], columns)
        if spec.block_mask is None:
            return cls(queries, keys, TILE)
        return cls(queries, keys, math.gcd(rows, TILE), math.gcd(columns, TILE), is_routed=True)

    @classmethod
    def requested(cls, spec: CallSpec) -> BlockLayout:
        """Sparse if the mode is `sla` and it has blocks to choose."""
        if spec.mode != "sla":
            return cls.dense(spec)
        rows, columns = spec.block_size
        queries = Blocks.keeping(spec.q.shape[2], rows, spec.keep)
        keys = Blocks.keeping(spec.k.shape[2], columns, spec.keep)
        top_k = max(1, math.floor((1 - spec.sparsity) * keys.count + 1e-6))
        if not (spec.feature_map or (top_k < keys.free_count and queries.free_count > 0)):
            return cls.dense(spec)
        sizes = math.gcd(rows, TILE), math.gcd(columns, TILE)
        return cls(queries, keys, *sizes, True, top_k, spec.skipped == "summarize", spec.regroup)

    @property
    def is_sparse(self) -> bool:
        return self.top_k is not None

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
        queries = self.queries
        if not (self.is_sparse and queries.count and self.keys.count):
            return 1.0
        return (queries.pinned_count + queries.free_count * self.kept_tiles / self.keys.count) / queries.count
