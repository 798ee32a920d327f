"""A call, in the one form that every back end takes: a `CallSpec` that describes it, and the `Inputs` that it reads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import KernelError
from .linear_branch import LinearBranch

MODES = ("auto", "dense", "sage2", "sage2++", "int8", "sla")
SKIPPED = ("summarize", "drop")


class Inputs(NamedTuple):
    """All that may differ between two calls of one spec. Tensors are (batch, heads, tokens, head_dim) views."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    block_mask: Tensor | None = None
    """Both masks have four axes."""
    cu_seqlens: tuple[Tensor, Tensor] | None = None
    """Of the queries and of the keys: int32, on q's device."""
    linear: LinearBranch | None = None
    """Added to the output, on every path."""
    summaries: tuple[Tensor, Tensor, Tensor] | None = None
    """Each key block's key, value and log2 bias, where those are not its plain means and size."""
    order: Tensor | None = None
    """`Output.order` of an earlier call with the same shapes and `keep`, to use again. Any such order is valid."""
    share: float | None = None
    """Of the routed units, those to take exactly. The spec's `sparsity` then sets only its ceiling."""
    head_shares: Tensor | None = None
    """(batch, heads, 1) in fp32: a share for each head, in place of `share`. These may exceed the ceiling."""

    @property
    def has_share(self) -> bool:
        return self.share is not None or self.head_shares is not None

    def new_output(self) -> Tensor:
        return new_output(self.q, self.v)

    def new_lse(self) -> Tensor:
        return self.q.new_empty(self.q.shape[:3], dtype=torch.float32)


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_aligned_rows: bool
    """Whether every row is contiguous and starts on 16 bytes."""

    @classmethod
    def of(cls, tensor: Tensor) -> TensorSpec:
        return cls(tuple(tensor.shape), tensor.dtype, has_aligned_rows(tensor))


class Sequences(NamedTuple):
    """Sequences of different lengths that lie end to end along the tokens of a batch of one."""

    batch: int
    bounds: tuple[tuple[int, ...], tuple[int, ...]] | None
    """`cu_seqlens` on the host. None while a CUDA graph is captured, when they cannot be read."""


@dataclass(frozen=True)
class CallSpec:
    """All that decides what a call runs on. It is hashable and holds no tensor, so it is the key of every cache."""

    device: torch.device
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None
    block_mask: TensorSpec | None
    mode: str
    scale: float
    causal: bool
    block_size: tuple[int, int]
    sparsity: float
    skipped: str
    regroup: bool
    keep: tuple[tuple[int, int], ...]
    return_lse: bool
    strict: bool
    needs_gradients: bool
    sequences: Sequences | None = None
    feature_map: str | None = None
    """Of the trained linear branch, if the call has one."""
    unquantised: torch.dtype | None = None
    """For a call with a linear branch that must not be quantised: the type that a card computes it in."""
    frees_keys: bool = False
    """Whether the caller lets go of K and V between `prepare` and `attend`."""
    max_error: float | None = None
    keeps_queries: bool = True
    """False where the queries are not the first of the keys' tokens, so that `keep` says nothing about them."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.q, self.k, self.mode, self.sparsity, self.keep, self.sequences))

    @property
    def requires_named_kernel(self) -> bool:
        """Whether only the named mode's kernel will do. `auto` names none."""
        return self.strict and self.mode != "auto"

    @property
    def is_masked(self) -> bool:
        """Whether, routes apart, some query does not see some key."""
        return self.causal or self.mask is not None or self.sequences is not None

    @property
    def query_keep(self) -> tuple[tuple[int, int], ...]:
        """The queries that attend to every key. As many queries as keys are the same tokens, and share one order."""
        return self.keep if self.keeps_queries or self.q.shape[2] == self.k.shape[2] else ()

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.q.shape, *self.k.shape, *self.v.shape)

    @property
    def padded_head_dim(self) -> int:
        head_dim = self.q.shape[3]
        return 64 if head_dim <= 64 else 128 if head_dim <= 128 else 256

    def describing(self, inputs: Inputs) -> CallSpec:
        """The same settings, for other tensors."""
        mask, block_mask = (None if x is None else TensorSpec.of(x) for x in (inputs.mask, inputs.block_mask))
        q, k, v = map(TensorSpec.of, inputs[:3])
        return replace(self, q=q, k=k, v=v, mask=mask, block_mask=block_mask)


def each_sequence(spec: CallSpec, inputs: Inputs) -> Iterator[tuple[slice, CallSpec, Inputs]]:
    """Each of `spec.sequences` as a call of its own, with its rows of the output."""
    if spec.sequences is None or spec.sequences.bounds is None:
        raise KernelError("while a CUDA graph is captured, only a quantised kernel can follow cu_seqlens")
    single = replace(spec, sequences=None)
    for queries, keys in zip(*map(itertools.pairwise, spec.sequences.bounds), strict=True):
        rows, columns = slice(*queries), slice(*keys)
        own = Inputs(inputs.q[:, :, rows], inputs.k[:, :, columns], inputs.v[:, :, columns])
        yield rows, single.describing(own), own


def new_output(q: Tensor, v: Tensor) -> Tensor:
    """Uninitialised, with heads and tokens in the same order in memory as q's."""
    batch, heads, queries, _ = q.shape
    if q.stride(1) < q.stride(2):
        return q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2)
    return q.new_empty(batch, heads, queries, v.shape[3])


def has_aligned_rows(tensor: Tensor) -> bool:
    *outer, last = tensor.stride()
    size = tensor.element_size()
    return last == 1 and tensor.data_ptr() % 16 == 0 and not any(stride * size % 16 for stride in outer)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
