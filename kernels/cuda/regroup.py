"""Launches csrc/regroup.cu."""

from __future__ import annotations

import torch
from torch import Tensor

from ..blocks import Blocks, ceil_div
from ..call import Call
from ..regroup import PROBES, Grouping, has_one_order
from .driver import Module
from .job import Pinned, RegroupJob, Side, View

SKETCH_THREADS, SKETCH_TOKENS = 256, 1024
LONG_RUN = 2048
WEIGH_WARPS = 4


def group(call: Call, key_bias: View, kernels: Module, stream: int) -> Grouping:
    one_order, batch = has_one_order(call), len(call.q)

    def scratch(x: Tensor) -> tuple[Tensor, Tensor]:
        """Sketches and then bins; and the two orders."""
        size = x.shape[:3].numel() * (PROBES + 2)
        return x.new_empty(size, dtype=torch.uint8), x.new_empty(2, *x.shape[:3], dtype=torch.int32)

    def side(x: Tensor, blocks: Blocks, bias: View, sketches: Tensor, orders: Tensor) -> Side:
        addresses = sketches.data_ptr(), orders.data_ptr(), sketches.data_ptr() + x.shape[:3].numel() * PROBES
        sizes = x.shape[1], blocks.tokens, blocks.free_tokens, blocks.size
        return Side(View.of(x), bias, *addresses, Pinned.of(blocks), *sizes)

    of_keys = scratch(call.k)
    of_queries = of_keys if one_order else scratch(call.q)
    queries, keys = (
        side(call.q, call.query_blocks, View(), *of_queries),
        side(call.k, call.key_blocks, key_bias, *of_keys),
    )
    sizes = keys.tokens, 1, keys.tokens, call.key_tiles
    floats = [call.k.new_empty(batch, keys.heads, size, dtype=torch.float32) for size in sizes]
    job = RegroupJob(
        (queries, keys), *(x.data_ptr() for x in floats), batch, call.q.shape[3] // 8, 0, one_order, call.scale
    )

    heads, longest = batch * (queries.heads + keys.heads), max(queries.tokens, keys.tokens)
    kernels.launch(
        "sketch_halves" if one_order else "sketch_wholes",
        job,
        stream,
        heads * ceil_div(longest, SKETCH_TOKENS),
        SKETCH_THREADS,
    )
    levels = (max(call.query_blocks.free_count, call.key_blocks.free_count) - 1).bit_length()
    for level in range(levels):
        name, threads = ("split_long_runs", 1024) if longest >> level > LONG_RUN else ("split_short_runs", 128)
        kernels.launch(name, job, stream, heads // (1 + one_order) << level, threads)
        job.level += 1
    orders = of_queries[1][levels % 2], of_keys[1][levels % 2]
    if not call.summary_tiles:
        return Grouping(*orders)
    kernels.launch("weigh_tiles", job, stream, ceil_div(floats[3].numel(), WEIGH_WARPS), 32 * WEIGH_WARPS)
    return Grouping(*orders, *floats[2:])
