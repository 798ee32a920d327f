"""Estimates whether a kernel beats exact attention. Fitted to `python -m benchmarks.kernels --suite crossover`."""

from __future__ import annotations

import itertools

import torch

from .call import TILE, Call, ceil_div
from .cards import Card

LAUNCH_MICROSECONDS = 220
"""The host's time for one call, under which a faster device gains nothing."""
PREPARED_BYTES_PER_ELEMENT = 9.5
TILES_PER_BLOCK_OVERHEAD = 2.5
MARGIN = 1.03


def beats_dense(call: Call, card: Card, backend: str, speed: float) -> bool:
    """`speed` is the kernel's entry in the table of cards."""
    # No fused exact kernel takes these.
    captured_lengths = call.sequences is not None and call.sequences.bounds is None
    if call.block_mask is not None or (call.causal and call.mask is not None) or captured_lengths:
        return True
    batch, heads, queries, head_dim = call.q.shape
    architecture, multiprocessors = card.architecture, card.multiprocessors
    key_tiles = _key_tiles_per_query(call)

    def microseconds(rows: int, tiles: float, width: int) -> float:
        waves = ceil_div(batch * heads * ceil_div(queries, rows), multiprocessors)
        # The softmax costs the same at any width, and about as much as 64 channels.
        return waves * tiles * 4 * rows * TILE * (width + 64) * 2 / 3 / (architecture.dense_tflops * 1e6)

    dense = microseconds(TILE, key_tiles, head_dim) * (3 if call.q.dtype == torch.float32 else 1)
    if call.sequences:
        dense += call.sequences.count * LAUNCH_MICROSECONDS / 4
    tiles = call.kept_tiles + 2 * call.summary_tiles if call.is_sparse else key_tiles
    rows = TILE if backend == "triton" or call.is_routed else 192
    bytes_per_microsecond = architecture.gigabytes_per_second * multiprocessors * 1e3
    prepared = call.k.numel() * PREPARED_BYTES_PER_ELEMENT + 3 * call.q.numel() * call.is_sparse
    ours = (
        20 + prepared / bytes_per_microsecond + microseconds(rows, tiles + TILES_PER_BLOCK_OVERHEAD, call.width) / speed
    )
    return max(ours, LAUNCH_MICROSECONDS) * MARGIN < dense


def _key_tiles_per_query(call: Call) -> float:
    tiles: float = call.key_tiles
    if call.sequences and call.sequences.bounds:
        queries, keys = ([stop - start for start, stop in itertools.pairwise(x)] for x in call.sequences.bounds)
        tiles = sum(q * ceil_div(k, TILE) for q, k in zip(queries, keys, strict=True)) / call.q.shape[2]
    elif call.causal:
        tiles = min(tiles, call.q.shape[2] / TILE)
    return tiles / 2 if call.causal else tiles
