"""A call, in the one form that every back end takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .blocks import Blocks, ceil_div
from .errors import KernelError
from .linear import LinearBranch

MODES = ("auto", "dense", "sage2", "sage2++", "int8", "sla")
SKIPPED = ("summarize", "drop")
TILE = 128
"""Keys per tile, and queries per route, unless `block_size` needs half of that."""
SPARSE_BLOCK_SIZES = (TILE // 2, TILE)


@dataclass(frozen=True)
class Sequences:
    """Sequences of different lengths that lie end to end along the tokens of a batch of one."""

    query_starts: Tensor
    key_starts: Tensor
    """Both int32, on q's device, with one entry more than there are sequences."""
    bounds: tuple[list[int], list[int]] | None
    """The same on the host. None while a CUDA graph is captured, when they cannot be read."""

    @property
    def count(self) -> int:
        return len(self.query_starts) - 1


@dataclass(frozen=True)
class Call:
    """A checked call. Its tensors are (batch, heads, tokens, head_dim) views, and its masks have four axes."""

    q: Tensor
    k: Tensor
    v: Tensor
    mode: str
    scale: float
    causal: bool
    mask: Tensor | None
    block_mask: Tensor | None
    block_size: tuple[int, int]
    sparsity: float
    skipped: str
    regroup: bool
    keep: tuple[tuple[int, int], ...]
    return_lse: bool
    strict: bool
    sequences: Sequences | None = None
    linear: LinearBranch | None = None
    """Added to the output, on every path."""
    summaries: tuple[Tensor, Tensor, Tensor] | None = None
    """Each key block's key, value and bias in octaves, where those are not its plain means and size."""

    @property
    def insists(self) -> bool:
        """Whether only the named mode's kernel will do. `auto` names none."""
        return self.strict and self.mode != "auto"

    @property
    def needs_gradients(self) -> bool:
        return needs_gradients(self.q, self.k, self.v, self.mask)

    @functools.cached_property
    def is_sparse(self) -> bool:
        """Whether sla has blocks to choose."""
        if self.mode != "sla":
            return False
        keys = self.key_blocks
        return self.linear is not None or (self._top_k < keys.free_count and self.query_blocks.free_count > 0)

    @functools.cached_property
    def query_blocks(self) -> Blocks:
        return Blocks.keeping(self.q.shape[2], self.block_size[0], self.keep)

    @functools.cached_property
    def key_blocks(self) -> Blocks:
        return Blocks.keeping(self.k.shape[2], self.block_size[1], self.keep)

    @property
    def _top_k(self) -> int:
        return max(1, math.floor((1 - self.sparsity) * self.key_blocks.count + 1e-6))

    @property
    def regroups(self) -> bool:
        return self.regroup and self.is_sparse

    @property
    def exact_share(self) -> float:
        """The share of pairs of blocks that sla computes exactly."""
        if not self.is_sparse or self.is_empty:
            return 1.0
        queries = self.query_blocks
        return (queries.pinned_count + queries.free_count * self.kept_tiles / self.key_blocks.count) / queries.count

    @property
    def is_routed(self) -> bool:
        """Whether each block of queries has its own list of key tiles."""
        return self.is_sparse or self.block_mask is not None

    @property
    def is_masked(self) -> bool:
        """Whether, routes apart, some query does not see some key."""
        return self.causal or self.mask is not None or self.sequences is not None

    @functools.cached_property
    def width(self) -> int:
        """The head_dim that the kernels pad to."""
        return 64 if self.q.shape[3] <= 64 else 128

    @property
    def is_empty(self) -> bool:
        return 0 in (self.q.numel(), self.k.numel(), self.v.numel())

    @property
    def route_queries(self) -> int:
        """The queries that share a route."""
        return math.gcd(self.block_size[0], TILE)

    @functools.cached_property
    def tile_keys(self) -> int:
        return math.gcd(self.block_size[1], TILE) if self.is_routed else TILE

    @functools.cached_property
    def key_tiles(self) -> int:
        return ceil_div(self.k.shape[2], self.tile_keys)

    @functools.cached_property
    def kept_tiles(self) -> int:
        """The key tiles that each free query block attends to exactly, the pinned ones included."""
        if not self.is_sparse:
            return self.key_tiles
        return min(self._top_k + self.key_blocks.pinned_count, self.key_blocks.count)

    @functools.cached_property
    def summary_tiles(self) -> int:
        """The tiles of summaries, in which each key tile is one token."""
        summarize = self.skipped == "summarize" and self.is_sparse
        return ceil_div(self.key_tiles, self.tile_keys) if summarize else 0

    def with_tensors(self, q: Tensor, k: Tensor, v: Tensor) -> Call:
        """For tensors of the same shapes. Unlike `replace`, it keeps what has been worked out from those."""
        same = object.__new__(Call)
        vars(same).update(vars(self), q=q, k=k, v=v)
        return same

    def new_output(self) -> Tensor:
        return new_output(self.q, self.v)

    def new_lse(self) -> Tensor:
        return self.q.new_empty(self.q.shape[:3], dtype=torch.float32)

    def each_sequence(self) -> Iterator[tuple[slice, Call]]:
        """Each of `sequences` as a call of its own, with its rows of the output."""
        if self.sequences is None or self.sequences.bounds is None:
            raise KernelError("while a CUDA graph is captured, only a quantised kernel can follow cu_seqlens")
        for queries, keys in zip(*map(itertools.pairwise, self.sequences.bounds), strict=True):
            rows, columns = slice(*queries), slice(*keys)
            q, k, v = self.q[:, :, rows], self.k[:, :, columns], self.v[:, :, columns]
            yield rows, replace(self, q=q, k=k, v=v, sequences=None)


def new_output(q: Tensor, v: Tensor) -> Tensor:
    """Uninitialised, with heads and tokens in the same order in memory as q's."""
    batch, heads, queries, _ = q.shape
    if q.stride(1) < q.stride(2):
        return q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2)
    return q.new_empty(batch, heads, queries, v.shape[3])


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
