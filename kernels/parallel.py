"""Attention over a sequence that is split between processes, for lengths that no one card holds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from . import parallel_heads, parallel_ring
from .call.spec import Inputs
from .call.validate import Options, check_choice, validate
from .errors import KernelError

SPLITS = ("auto", "tokens", "heads")
RING_SETTINGS = ("mode", "scale", "causal", "strict")
SETTINGS = (*RING_SETTINGS, "return_lse", "block_size", "sparsity", "skipped", "regroup", "max_error")


class _Call(NamedTuple):
    """What a rank tells the others of its call."""

    queries: int
    keys: int
    heads: int
    key_format: tuple[Any, ...]
    """All about k and v but their length."""
    mask_shape: tuple[int, ...] | None
    is_mask_additive: bool
    settings: dict[str, Any]
    """Keywords of `attention()`, as checked: plain values, which can be sent and compared."""
    split: str


def attention_sequence_parallel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: distributed.ProcessGroup | None = None,
    mode: str = "auto",
    layout: str = "HND",
    scale: float | None = None,
    causal: bool = False,
    return_lse: bool = False,
    strict: bool = False,
    split: str = "auto",
    mask: Tensor | None = None,
    block_size: Sequence[int] = (128, 128),
    sparsity: float = 0.8,
    skipped: str = "summarize",
    regroup: bool = True,
    keep: Iterable[Sequence[int]] = (),
    max_error: float | None = None,
) -> Any:
    """Every rank passes its own run of the tokens, in rank order, and gets the output for its own queries.

    Runs may differ in length, or be empty. With `split` "tokens", K and V go round a ring, so a rank holds two other
    ranks' at most. With "heads", each rank attends to all the tokens for a share of the heads, which "sla" and `mask`
    need. "auto" takes "heads" for those, and otherwise "tokens".

    `mask` covers this rank's keys, or all the keys, and is the same for every query. `keep` counts through the whole
    sequence. The other arguments are those of `attention()`.
    """
    options = Options(
        mode, layout, scale, causal, sparsity, skipped, regroup, return_lse, strict, block_size, keep, max_error
    )
    # NCCL gathers objects, and sends and receives, on the current device. An index of -1 leaves that as it is.
    with torch.cuda.device(q.device if isinstance(q, Tensor) and q.is_cuda else -1):
        return _attend(q, k, v, mask, options, split, group)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    split: str,
    group: distributed.ProcessGroup | None,
) -> Any:
    own: _Call | str
    try:
        inputs, own = _describe(q, k, v, mask, options, split)
    except (TypeError, ValueError) as error:
        own = str(error)
    calls = _gather(own, ValueError, group)
    _check_agreement(calls)

    rank = distributed.get_rank(group)
    queries, keys = [call.queries for call in calls], [call.keys for call in calls]
    settings = calls[rank].settings
    if _splits_heads(calls):
        inputs = inputs._replace(mask=_own_mask(inputs, calls, rank))
        shares = parallel_heads.Shares(group, queries, keys, inputs)
        whole = shares.scatter(inputs)
        out, lse = shares.collect(*_on_every_rank(lambda: parallel_heads.attend(whole, settings), calls, group))
    else:
        settings = {name: settings[name] for name in RING_SETTINGS}
        out, lse = _on_every_rank(lambda: parallel_ring.attend(inputs, keys, group, **settings), calls, group)
    # As `attention()` gives it, whichever way the parts came.
    out = inputs.new_output().copy_(out)
    out = out.transpose(1, 2) if options.layout == "NHD" else out
    return (out, lse) if options.return_lse else out


def _describe(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, split: str
) -> tuple[Inputs, _Call]:
    """Checks all that can be checked without the other ranks."""
    check_choice("split", split, SPLITS)
    spec, inputs = validate(q, k, v, options._replace(keep=()))
    batch, key_heads, keys, head_dim = spec.k.shape
    if mask is not None:
        inputs = inputs._replace(mask=_key_mask(inputs, mask))
    if spec.needs_gradients or (mask is not None and mask.requires_grad and torch.is_grad_enabled()):
        raise ValueError("q, k and v must not need gradients, which would not cross between ranks, and nor must mask")
    if spec.causal and spec.q.shape[2] != keys:
        raise ValueError("causal needs as many queries as keys on every rank")
    if split == "tokens" and (spec.mode == "sla" or mask is not None):
        raise ValueError("split must be heads or auto for mode sla and for a mask")
    try:
        keep = tuple((operator.index(start), operator.index(stop)) for start, stop in options.keep)
    except (TypeError, ValueError):
        raise TypeError(f"keep must list (start, stop) pairs of integers; got {options.keep!r}") from None
    return inputs, _Call(
        queries=spec.q.shape[2],
        keys=keys,
        heads=spec.q.shape[1],
        key_format=(batch, key_heads, head_dim, spec.v.shape[3], k.dtype, v.dtype, options.layout),
        mask_shape=None if inputs.mask is None else tuple(inputs.mask.shape),
        is_mask_additive=mask is not None and mask.is_floating_point(),
        settings={name: getattr(spec, name) for name in SETTINGS} | {"keep": keep},
        split=split,
    )


def _key_mask(inputs: Inputs, mask: Tensor) -> Tensor:
    """With four axes. Its length is checked once the other ranks' are known."""
    batch, key_heads, _, head_dim = inputs.k.shape
    length = mask.shape[-1] if isinstance(mask, Tensor) and mask.ndim else 1
    keys = inputs.k.new_empty(()).expand(batch, key_heads, length, head_dim)
    checked = validate(inputs.q, keys, keys, Options(), mask)[1].mask
    assert checked is not None
    if checked.shape[2] != 1 and checked.shape[3]:
        raise ValueError("mask must be the same for every query, as (batch or 1, heads or 1, 1, keys)")
    return checked


def _gather(own: Any, error_type: type[Exception], group: distributed.ProcessGroup | None) -> list[Any]:
    """Every rank's `own`. A string is one rank's error, and raises on all, or the others would wait for ever."""
    every: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(every, own, group)
    for rank, other in enumerate(every):
        if isinstance(other, str):
            raise error_type(f"{other} (on rank {rank})")
    return every


def _splits_heads(calls: Sequence[_Call]) -> bool:
    return any(call.split == "heads" or call.settings["mode"] == "sla" or call.mask_shape for call in calls)


def _check_agreement(calls: Sequence[_Call]) -> None:
    first, all_keys, splits_heads = calls[0], sum(call.keys for call in calls), _splits_heads(calls)
    for rank, call in enumerate(calls):
        if call.key_format != first.key_format:
            formats = f"{call.key_format}, {first.key_format}"
            raise ValueError(f"k and v on rank {rank} differ from rank 0's in more than length: {formats}")
        if call.mask_shape and call.mask_shape[3] not in (1, call.keys, all_keys):
            raise ValueError(
                f"mask covers {call.mask_shape[3]} keys, not the rank's {call.keys} or all {all_keys} (on rank {rank})"
            )
        if not splits_heads:
            continue
        # A rank then computes some heads of every other rank's output.
        if call.split == "tokens":
            raise ValueError(f"split is tokens on rank {rank}, but another rank's call needs heads")
        if call.heads != first.heads:
            raise ValueError(f"q has {call.heads} heads on rank {rank}, but {first.heads} on rank 0")
        for name, value in call.settings.items():
            if value != first.settings[name]:
                raise ValueError(f"{name} is {value!r} on rank {rank}, but {first.settings[name]!r} on rank 0")


def _own_mask(inputs: Inputs, calls: Sequence[_Call], rank: int) -> Tensor | None:
    """Of this rank's keys, in the one shape and type that can hold every rank's. A rank without one hides nothing."""
    shapes = [call.mask_shape for call in calls if call.mask_shape]
    if not shapes:
        return None
    start, keys = sum(call.keys for call in calls[:rank]), calls[rank].keys
    mask = inputs.mask
    if mask is None or not keys:
        mask = inputs.k.new_ones((1, 1, 1, 1), dtype=torch.bool)
    elif mask.shape[3] not in (1, keys):
        mask = mask[..., start : start + keys]
    if any(call.is_mask_additive for call in calls):
        mask = mask.float() if mask.is_floating_point() else mask.float().log()
    batch, heads = (max(shape[axis] for shape in shapes) for axis in (0, 1))
    return mask.expand(batch, heads, 1, keys)


def _on_every_rank(step: Callable[[], Any], calls: Sequence[_Call], group: distributed.ProcessGroup | None) -> Any:
    """With `strict`, a kernel may be missing on some ranks only: on another card, or where there is any work at all."""
    if not any(call.settings["strict"] for call in calls):
        return step()
    result = failure = None
    try:
        result = step()
    except KernelError as error:
        failure = str(error)
    _gather(failure, KernelError, group)
    return result
