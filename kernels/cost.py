"""Estimates whether a kernel beats exact attention. Fitted to `python -m benchmarks.kernels --suite crossover`."""

from __future__ import annotations

import itertools

import torch

from .blocks import ceil_div
from .call import TILE, Call
from .cards import Card
from .exact import fits_sdpa

LAUNCH_MICROSECONDS = 220
"""The host's time for one call, under which a faster device gains nothing."""
PREPARED_BYTES_PER_ELEMENT = 9.5
TILES_PER_BLOCK_OVERHEAD = 2.5
HALF_TILE_COST = 0.65
"""Of a whole tile's."""
LEVEL_MICROSECONDS = 15
REGROUPED_BYTES_PER_LEVEL = 100
MARGIN = 1.03


def beats_dense(call: Call, card: Card, backend: str, speed: float) -> bool:
    """`speed` is the kernel's entry in the table of cards."""
    captured_lengths = call.sequences is not None and call.sequences.bounds is None
    if captured_lengths or not fits_sdpa(call):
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
    tiles = call.exact_share * call.key_tiles + 2 * call.summary_tiles if call.is_sparse else key_tiles
    tiles = tiles * (1 if call.tile_keys == TILE else HALF_TILE_COST) + TILES_PER_BLOCK_OVERHEAD
    rows = TILE if backend == "triton" or call.is_routed else 192
    prepared = call.k.numel() * PREPARED_BYTES_PER_ELEMENT + 3 * call.q.numel() * call.is_sparse
    levels = call.key_tiles.bit_length() if call.regroups else 0
    if levels:
        # In torch, as the Triton back end does it, regrouping moves about twenty times as many bytes.
        per_token = 3 * head_dim + levels * REGROUPED_BYTES_PER_LEVEL * (20 if backend == "triton" else 1)
        prepared += (call.q.numel() + call.k.numel()) / head_dim * per_token
    bytes_per_microsecond = architecture.gigabytes_per_second * multiprocessors * 1e3
    ours = 20 + levels * LEVEL_MICROSECONDS + prepared / bytes_per_microsecond
    ours += microseconds(rows, tiles, call.width) / speed
    return max(ours, LAUNCH_MICROSECONDS * (1.5 if levels else 1)) * MARGIN < dense


def _key_tiles_per_query(call: Call) -> float:
    tiles: float = call.key_tiles
    if call.sequences and call.sequences.bounds:
        queries, keys = ([stop - start for start, stop in itertools.pairwise(x)] for x in call.sequences.bounds)
        tiles = sum(q * ceil_div(k, TILE) for q, k in zip(queries, keys, strict=True)) / call.q.shape[2]
    elif call.causal:
        tiles = min(tiles, call.q.shape[2] / TILE)
    return tiles / 2 if call.causal else tiles
