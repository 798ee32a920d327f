"""Launches csrc/regroup.cu."""

from __future__ import annotations

import torch
from torch import Tensor

from ..blocks import Blocks, ceil_div
from ..call import Call
from ..regroup import PROBES
from .driver import Module
from .job import Pinned, RegroupJob, Side, View

SKETCH_THREADS, SKETCH_TOKENS = 256, 1024
LONG_RUN = 2048


def orders(call: Call, key_bias: View, kernels: Module, stream: int) -> tuple[Tensor, Tensor]:
    """The token at each position, as (batch, heads, tokens), for the queries and for the keys."""
    held = []

    def side(x: Tensor, blocks: Blocks, bias: View) -> tuple[Side, Tensor]:
        tokens = x.shape[:3].numel()
        # Sketches first, and then bins.
        held.append(scratch := x.new_empty(tokens * (PROBES + 2), dtype=torch.uint8))
        both = x.new_empty(2, *x.shape[:3], dtype=torch.int32)
        addresses = scratch.data_ptr(), both.data_ptr(), scratch.data_ptr() + tokens * PROBES
        sizes = x.shape[1], blocks.tokens, blocks.free_tokens, blocks.size
        return Side(View.of(x), bias, *addresses, Pinned.of(blocks), *sizes), both

    queries, query_orders = side(call.q, call.query_blocks, View())
    keys, key_orders = side(call.k, call.key_blocks, key_bias)
    job = RegroupJob((queries, keys), len(call.q), call.q.shape[3] // 8)
    heads, longest = len(call.q) * (queries.heads + keys.heads), max(queries.tokens, keys.tokens)
    kernels.launch("sketch_tokens", job, stream, heads * ceil_div(longest, SKETCH_TOKENS), SKETCH_THREADS)
    levels = (max(call.query_blocks.free_count, call.key_blocks.free_count) - 1).bit_length()
    for job.level in range(levels):
        name, threads = ("split_long_runs", 1024) if longest >> job.level > LONG_RUN else ("split_short_runs", 128)
        kernels.launch(name, job, stream, heads << job.level, threads)
    return query_orders[levels % 2], key_orders[levels % 2]
