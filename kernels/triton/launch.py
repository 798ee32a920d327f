"""Prepares a call for the Triton kernels and launches them. Nothing here waits for the device."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..blocks import ceil_div
from ..call import TILE, Call
from ..errors import KernelError
from ..operands import key_bias
from ..routing import top_blocks

HALF_TILE = TILE // 2


@contextlib.contextmanager
def launching(device: torch.device) -> Iterator[None]:
    try:
        # Triton's interpreter, which runs on the CPU, has no device to select.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            yield
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # A missing C compiler, Python.h or ptxas each raise something else.
        raise KernelError(f"Triton failed with {type(error).__name__}: {str(error)[-500:]}") from error


def attend(call: Call) -> tuple[Tensor, Tensor | None]:
    with launching(call.q.device):
        return _attend(call)


def _attend(call: Call) -> tuple[Tensor, Tensor | None]:
    from . import forward

    q, k, v, width, sequences = call.q, call.k, call.v, call.width, call.sequences
    batch, heads, key_heads = sequences.count if sequences else len(q), q.shape[1], k.shape[1]
    query_starts, key_starts = (sequences.query_starts, sequences.key_starts) if sequences else (None, None)
    longest_query, longest_key = _longest(call)
    rows, size = call.route_queries if call.is_routed else TILE, call.tile_keys
    blocks, tiles, halves = ceil_div(longest_query, rows), ceil_div(longest_key, size), ceil_div(longest_key, HALF_TILE)
    bias = key_bias(call)
    biased = _strided(bias)[:3] if bias is not None else (None, 0, 0)
    shared = (q.shape[3] // 8, width)

    def floats(*shape: int) -> Tensor:
        return q.new_empty(shape, dtype=torch.float32)

    def sum_tiles(x: Tensor, count: int, size: int, *masks: Any) -> tuple[Tensor, Tensor, Tensor]:
        shape = (batch, x.shape[1], count)
        results = floats(*shape, width), floats(*shape, 1), floats(*shape)
        forward.sum_tiles[(results[2].numel(),)](*_strided(x), *masks, *results, *x.shape[1:3], count, size, *shared)
        return results

    k_sums, counts, weights = sum_tiles(k, tiles, size, *biased, key_starts)
    centres = (k_sums.sum(2, keepdim=True) / counts.sum(2, keepdim=True).clamp(min=1 / size)).to(k.dtype)
    k8, steps = k.new_empty(*k.shape[:3], width, dtype=torch.int8), floats(batch, key_heads, halves)
    packed = (centres, *_strided(k8)[:3], steps)
    forward.quantise_keys[(steps.numel(),)](*_strided(k), *biased, key_starts, *packed, *k.shape[1:3], halves, *shared)

    routes: tuple[Tensor | None, ...] = (None, None)
    summaries: tuple[Tensor | None, ...] = (None,) * 4
    if call.block_mask is not None:
        routes = _routes(call.block_mask, call.block_size, rows, (batch, heads, blocks, halves))
    elif call.is_sparse:
        k_means = k_sums / counts.clamp(min=1 / size)
        kept = top_blocks(call, sum_tiles(q, blocks, rows, None, 0, 0, None)[0], k_means, counts[..., 0] == 0)
        routes = _routes(kept, call.block_size, rows, (batch, heads, blocks, halves))
        if call.summary_tiles:
            if call.summaries:
                k_means, v_means = (pad(x, (0, width - x.shape[3])) for x in call.summaries[:2])
            else:
                v_means = sum_tiles(v, tiles, size, *biased, None)[0] / counts.clamp(min=1 / size)
            octaves = call.summaries[2] if call.summaries else weights.log2()
            parts = kept.view(torch.int8), (k_means - centres).to(k.dtype), v_means.to(v.dtype), octaves
            summaries = tuple(x.contiguous() for x in parts)

    out, lse = call.new_output(), call.new_lse() if call.return_lse else None
    tensors = (*_strided(q), *_strided(v), *_strided(out), *(_strided(lse)[:2] if lse is not None else (None, 0)))
    sizes = (heads, key_heads, q.shape[2], k.shape[2], blocks, halves, tiles, shared[0])
    constants = (call.scale, torch.finfo(q.dtype).max, call.causal, rows, width)
    options = {"num_warps": rows // 16, "num_stages": 3}
    forward.attend[(batch * heads * blocks,)](
        *tensors, *biased, query_starts, key_starts, *packed, *routes, *summaries, *sizes, *constants, **options
    )
    return out, lse


def _strided(x: Tensor) -> tuple[Any, ...]:
    """An axis of size 1 is broadcast, which also makes sequences that lie end to end one batch."""
    return x, *(x.stride(axis) * (x.shape[axis] > 1) for axis in range(3))


def _longest(call: Call) -> list[int]:
    if call.sequences and call.sequences.bounds:
        return [max(stop - start for start, stop in itertools.pairwise(starts)) for starts in call.sequences.bounds]
    return [call.q.shape[2], call.k.shape[2]]


def _routes(
    mask: Tensor, block_size: tuple[int, int], queries: int, shape: tuple[int, int, int, int]
) -> tuple[Tensor, Tensor]:
    """Each query block's half tiles, the visible ones first, and how many those are."""
    rows = (torch.arange(shape[2], device=mask.device) * queries // block_size[0]).clamp(max=mask.shape[2] - 1)
    columns = (torch.arange(shape[3], device=mask.device) * HALF_TILE // block_size[1]).clamp(max=mask.shape[3] - 1)
    visible = (mask[:, :, rows][..., columns] != 0).to(torch.int8)
    order = visible.argsort(dim=3, descending=True, stable=True).int()
    return order.expand(shape).contiguous(), visible.sum(3, dtype=torch.int32).expand(shape[:3]).contiguous()
