"""Checks a call's arguments and describes it in one form for every back end."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

MODES = ("auto", "dense", "sage2", "sage2++", "int8", "sla")
LAYOUTS = ("HND", "NHD")
SKIPPED = ("summarize", "drop")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
TILE = 128
"""Keys per tile, and queries per route."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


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

    @property
    def is_empty(self) -> bool:
        return 0 in (self.q.numel(), self.k.numel(), self.v.numel())

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.k.shape[2], TILE)

    @property
    def kept_tiles(self) -> int:
        """The key tiles that each query block attends to exactly."""
        if self.mode != "sla":
            return self.key_tiles
        return max(1, math.floor((1 - self.sparsity) * self.key_tiles + 1e-6))

    @property
    def summary_tiles(self) -> int:
        """The tiles of summaries, in which each key tile is one token."""
        summarize = self.skipped == "summarize" and self.kept_tiles < self.key_tiles
        return ceil_div(self.key_tiles, TILE) if summarize else 0

    def new_output(self) -> Tensor:
        """Uninitialised, with heads and tokens in the same order in memory as q's."""
        batch, heads, queries, _ = self.q.shape
        if self.q.stride(1) < self.q.stride(2):
            return self.q.new_empty(batch, queries, heads, self.v.shape[3]).transpose(1, 2)
        return self.q.new_empty(batch, heads, queries, self.v.shape[3])


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mode: str = "auto",
    layout: str = "HND",
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: Sequence[int] = (TILE, TILE),
    sparsity: float = 0.8,
    skipped: str = "summarize",
    regroup: bool = True,
    keep: Iterable[Sequence[int]] = (),
    return_lse: bool = False,
    strict: bool = False,
) -> Call:
    """Takes `attention()`'s arguments. Raises TypeError or ValueError, naming the one that is wrong."""
    check_choice("mode", mode, MODES)
    check_choice("layout", layout, LAYOUTS)
    check_choice("skipped", skipped, SKIPPED)
    _check_tensors(q, k, v)
    if layout == "NHD":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    _check_shapes(q, k, v, layout)
    batch, heads, queries, head_dim = q.shape
    keys = k.shape[2]
    rows, columns = _block_size(block_size)
    if mask is not None:
        mask = _mask("mask", mask, q, (batch, heads, queries, keys))
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise TypeError(f"mask must be boolean or floating point, not {mask.dtype}")
    if block_mask is not None:
        blocks = (batch, heads, ceil_div(queries, rows), ceil_div(keys, columns))
        block_mask = _mask("block_mask", block_mask, q, blocks)
        if block_mask.is_floating_point():
            raise TypeError(f"block_mask must be boolean or integer, not {block_mask.dtype}")
    return Call(
        q,
        k,
        v,
        mode=mode,
        scale=max(head_dim, 1) ** -0.5 if scale is None else _finite("scale", scale),
        causal=bool(causal),
        mask=mask,
        block_mask=block_mask,
        block_size=(rows, columns),
        sparsity=check_sparsity(sparsity),
        skipped=skipped,
        regroup=bool(regroup),
        keep=_keep(keep, keys),
        return_lse=bool(return_lse),
        strict=bool(strict),
    )


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_sparsity(sparsity: float) -> float:
    if not 0 <= _finite("sparsity", sparsity) < 1:
        raise ValueError(f"sparsity is the share of key blocks skipped, at least 0 and under 1; got {sparsity}")
    return float(sparsity)


def _finite(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite; got {value}")
    return float(value)


def _check_tensor(name: str, tensor: Tensor, q: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on device {tensor.device}, but q is on {q.device}")


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_tensor(name, tensor, q)
        if tensor.ndim != 4:
            raise ValueError(f"{name} must have 4 dimensions; its shape is {tuple(tensor.shape)}")
        if tensor.dtype not in DTYPES:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be float16, bfloat16, float32 or float64")
        if tensor.dtype != q.dtype:
            raise ValueError(f"{name} has dtype {tensor.dtype}, but q has {q.dtype}")


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    axes = ("batch size", "head count", "token count", "head_dim")
    for name, tensor, other_name, other, shared in (("k", k, "q", q, (0, 3)), ("v", v, "k", k, (0, 1, 2))):
        for axis in shared:
            if tensor.shape[axis] != other.shape[axis]:
                raise ValueError(
                    f"{name} has {axes[axis]} {tensor.shape[axis]}, but {other_name} has {other.shape[axis]}"
                    f" (shapes read as layout {layout})"
                )
    heads, key_heads = q.shape[1], k.shape[1]
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(
            f"k has head count {key_heads}, which does not divide q's {heads} (shapes read as layout {layout})"
        )


def _mask(name: str, mask: Tensor, q: Tensor, shape: tuple[int, ...]) -> Tensor:
    _check_tensor(name, mask, q)
    padded = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if mask.ndim > 4 or any(size not in (1, full) for size, full in zip(padded, shape, strict=True)):
        raise ValueError(f"{name} has shape {tuple(mask.shape)}, which does not broadcast to {shape}")
    return mask.reshape(padded)


def _block_size(block_size: Sequence[int]) -> tuple[int, int]:
    try:
        rows, columns = map(operator.index, block_size)
    except (TypeError, ValueError):
        raise TypeError(f"block_size must be two integers, queries and keys; got {block_size!r}") from None
    if min(rows, columns) < 1:
        raise ValueError(f"block_size must be positive; got {block_size!r}")
    return rows, columns


def _keep(keep: Iterable[Sequence[int]], keys: int) -> tuple[tuple[int, int], ...]:
    try:
        ranges = tuple((operator.index(start), operator.index(stop)) for start, stop in keep)
    except (TypeError, ValueError):
        raise TypeError(f"keep must list (start, stop) pairs of integers; got {keep!r}") from None
    for start, stop in ranges:
        if not 0 <= start <= stop <= keys:
            raise ValueError(f"keep has the range ({start}, {stop}), which is not within the {keys} keys")
    return ranges
