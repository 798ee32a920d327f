"""Checks a call's arguments. Raises TypeError or ValueError, starting with the name of the one that is wrong."""

from __future__ import annotations

import itertools
import math
import numbers
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .blocks import TILE
from .linear_branch import LinearBranch
from .spec import MODES, SKIPPED, CallSpec, Inputs, Sequences, TensorSpec, needs_gradients
from .tokens import ceil_div

LAYOUTS = ("HND", "NHD")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_KNOWN_SPECS = 512
_PLAIN_TYPES = frozenset((str, bool, int, float, type(None), tuple, torch.dtype))
_known_specs: dict[Hashable, CallSpec] = {}


class Options(NamedTuple):
    """A call's arguments that are not tensors, as they were given."""

    mode: str = "auto"
    layout: str = "HND"
    scale: float | None = None
    causal: bool = False
    sparsity: float = 0.8
    skipped: str = "summarize"
    regroup: bool = True
    return_lse: bool = False
    strict: bool = False
    block_size: Sequence[int] = (TILE, TILE)
    keep: Iterable[Sequence[int]] = ()
    max_error: float | None = None
    feature_map: str | None = None
    unquantised: torch.dtype | None = None
    frees_keys: bool = False
    keeps_queries: bool = True


class PlainOptions(Options):
    """From a caller whose values are immutable and always of the same types, which a repeated call need not look at."""

    __slots__ = ()


def validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    order: Tensor | None = None,
    share: float | None = None,
    head_shares: Tensor | None = None,
) -> tuple[CallSpec, Inputs]:
    """The checks take the host longer than a small call takes the card, so a call like an earlier one skips them."""
    key = _key(q, k, v, options) if mask is None and block_mask is None else None
    if spec := _known_specs.get(key):
        return spec, Inputs(*_heads_first(q, k, v, options.layout), order=order, share=share, head_shares=head_shares)
    spec, inputs = _check(q, k, v, options, mask, block_mask)
    if key:
        if len(_known_specs) >= MAX_KNOWN_SPECS:
            _known_specs.clear()
        _known_specs[key] = spec
    return spec, inputs._replace(order=order, share=share, head_shares=head_shares)


def validate_trained(
    q: Tensor, k: Tensor, v: Tensor, linear: LinearBranch, options: Options, mask: Tensor | None = None
) -> tuple[CallSpec, Inputs]:
    """SLA as it is trained: plain top-k, and the linear branch."""
    options = options._replace(
        mode="sla", skipped="drop", regroup=False, feature_map=linear.feature_map, max_error=None
    )
    spec, inputs = validate(q, k, v, options, mask)
    for name, tensor in (("q", q), ("v", v)):
        if tensor.shape[3] != linear.bias.shape[0]:
            raise ValueError(f"{name} has head_dim {tensor.shape[3]}, but proj_l takes {len(linear.bias)}")
    _check_tensor("proj_l", linear.weight, q)
    if mask is not None:
        raise ValueError("mask cannot be used with a trained linear branch, which attends to every key")
    return spec, inputs._replace(linear=linear)


def validate_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, options: Options
) -> tuple[CallSpec, Inputs]:
    _check_tensors(q, k, v, dimensions=3)
    spec, inputs = validate(q[None], k[None], v[None], options._replace(layout="NHD"))
    query_starts, query_bounds = _starts("cu_seqlens_q", cu_seqlens_q, q)
    key_starts, key_bounds = _starts("cu_seqlens_k", cu_seqlens_k, k)
    if len(key_starts) != len(query_starts):
        raise ValueError(f"cu_seqlens_k has {len(key_starts)} entries, but cu_seqlens_q has {len(query_starts)}")
    bounds = (tuple(query_bounds), tuple(key_bounds)) if query_bounds and key_bounds else None
    sequences = Sequences(len(query_starts) - 1, bounds)
    return replace(spec, sequences=sequences), inputs._replace(cu_seqlens=(query_starts, key_starts))


def _key(q: Any, k: Any, v: Any, options: Options) -> tuple[Any, ...] | None:
    """All that the checks read, or None for a call that is not plain enough to tell cheaply."""
    if not (type(q) is type(k) is type(v) is Tensor):
        return None
    if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
        return None
    types = () if type(options) is PlainOptions else _plain_types(options)
    if types is None or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
        return None
    geometry = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride()
    return geometry, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device, options, types


def _plain_types(options: Options) -> tuple[type, ...] | None:
    """True equals 1 and 128.0 equals 128, but the checks tell them apart."""
    block_size, keep = options.block_size, options.keep
    if type(block_size) is not tuple or type(keep) is not tuple:
        return None
    values = options + block_size
    for span in keep:
        values += span if type(span) is tuple else (span,)
    types = tuple(map(type, values))
    return types if _PLAIN_TYPES.issuperset(types) else None


def _heads_first(q: Tensor, k: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    return (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)) if layout == "NHD" else (q, k, v)


def _check(
    q: Tensor, k: Tensor, v: Tensor, options: Options, mask: Tensor | None, block_mask: Tensor | None
) -> tuple[CallSpec, Inputs]:
    check_choice("mode", options.mode, MODES)
    check_choice("layout", options.layout, LAYOUTS)
    check_choice("skipped", options.skipped, SKIPPED)
    _check_tensors(q, k, v)
    q, k, v = _heads_first(q, k, v, options.layout)
    _check_shapes(q, k, v, options.layout)
    batch, heads, queries, head_dim = q.shape
    keys = k.shape[2]
    rows, columns = _block_size(options.block_size)
    if mask is not None:
        mask = _mask("mask", mask, q, (batch, heads, queries, keys))
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise TypeError(f"mask must be boolean or floating point, not {mask.dtype}")
    if block_mask is not None:
        blocks = (batch, heads, ceil_div(queries, rows), ceil_div(keys, columns))
        block_mask = _mask("block_mask", block_mask, q, blocks)
        if block_mask.is_floating_point():
            raise TypeError(f"block_mask must be boolean or integer, not {block_mask.dtype}")
    spec = CallSpec(
        device=q.device,
        q=TensorSpec.of(q),
        k=TensorSpec.of(k),
        v=TensorSpec.of(v),
        mask=None if mask is None else TensorSpec.of(mask),
        block_mask=None if block_mask is None else TensorSpec.of(block_mask),
        mode=options.mode,
        scale=max(head_dim, 1) ** -0.5 if options.scale is None else _finite("scale", options.scale),
        causal=bool(options.causal),
        block_size=(rows, columns),
        sparsity=check_sparsity(options.sparsity),
        skipped=options.skipped,
        regroup=bool(options.regroup),
        keep=_keep(options.keep, keys),
        return_lse=bool(options.return_lse),
        strict=bool(options.strict),
        needs_gradients=needs_gradients(q, k, v, mask),
        feature_map=options.feature_map,
        unquantised=options.unquantised,
        frees_keys=options.frees_keys,
        max_error=check_max_error(options.max_error),
        keeps_queries=options.keeps_queries,
    )
    return spec, Inputs(q, k, v, mask, block_mask)


def _starts(name: str, starts: Tensor, tokens: Tensor) -> tuple[Tensor, list[int] | None]:
    if not isinstance(starts, Tensor) or starts.dtype not in (torch.int32, torch.int64) or starts.ndim != 1:
        raise TypeError(f"{name} must be a one-dimensional tensor of int32 or int64")
    bounds = None if starts.is_cuda and torch.cuda.is_current_stream_capturing() else starts.tolist()
    if bounds is not None:
        if bounds[:1] != [0] or bounds[-1] != len(tokens):
            raise ValueError(
                f"{name} must run from 0 to the {len(tokens)} tokens; its ends are {bounds[:1] + bounds[-1:]}"
            )
        if any(start > stop for start, stop in itertools.pairwise(bounds)):
            raise ValueError(f"{name} must never decrease: it holds where each sequence starts, not its length")
    return starts.to(tokens.device, torch.int32).contiguous(), bounds


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_sparsity(sparsity: float) -> float:
    if not 0 <= _finite("sparsity", sparsity) < 1:
        raise ValueError(f"sparsity is the share of key blocks skipped, at least 0 and under 1; got {sparsity}")
    return float(sparsity)


def check_max_error(max_error: float | None) -> float | None:
    """0 is off, as on the node."""
    if max_error is not None and _finite("max_error", max_error) < 0:
        raise ValueError(f"max_error is a bound on the relative error, and cannot be negative; got {max_error}")
    return float(max_error) if max_error else None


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


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, dimensions: int = 4) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_tensor(name, tensor, q)
        if tensor.ndim != dimensions:
            raise ValueError(f"{name} must have {dimensions} dimensions; its shape is {tuple(tensor.shape)}")
        if tensor.dtype not in DTYPES:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be float16, bfloat16, float32 or float64")
        # Some models apply their rotary embedding in fp32 and leave V as it was.
        narrow_v = name == "v" and q.dtype == torch.float32 and v.element_size() == 2
        if tensor.dtype != q.dtype and not narrow_v:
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
    # An expanded axis goes back to size 1, which shows a key-padding mask for what it is.
    mask = mask.reshape(padded)
    return mask if mask.requires_grad else mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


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
