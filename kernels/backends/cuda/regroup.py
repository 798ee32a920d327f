"""Launches csrc/regroup/."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from ...call.blocks import BlockLayout, Blocks, ceil_div
from ...call.spec import CallSpec, Inputs
from ..base import Grouping
from ..eager.regroup import PROBES, has_one_order
from .config import FIT_WARPS, LONG_SPLIT_THREADS, SHORT_SPLIT_THREADS, SKETCH_THREADS, SKETCH_TOKENS, RegroupConfig
from .jit import programs
from .params import Pinned, RegroupOperand, RegroupParams, View

LONG_RUN = 2048


class Regrouping:
    def __init__(self, spec: CallSpec, layout: BlockLayout, config: RegroupConfig) -> None:
        self._scale = spec.scale
        self._layout = layout
        self._module = programs.module(config, spec.device.index)
        self._shared_order = has_one_order(spec, layout)
        self._sketch_kernel = "sketch_shared" if self._shared_order else "sketch_separate"
        longest = max(layout.queries.tokens, layout.keys.tokens)
        heads = spec.q.shape[0] * (spec.q.shape[1] + spec.k.shape[1])
        self._sketch_ctas = heads * ceil_div(longest, SKETCH_TOKENS)
        self._splits = []
        for level in range((max(layout.queries.free_count, layout.keys.free_count) - 1).bit_length()):
            ctas = heads // (1 + self._shared_order) << level
            if longest >> level > LONG_RUN:
                self._splits.append(("split_long_runs", ctas, LONG_SPLIT_THREADS))
            else:
                self._splits.append(("split_short_runs", ctas, SHORT_SPLIT_THREADS))
        kernels = [self._sketch_kernel, *(split[0] for split in self._splits)]
        if layout.summary_tiles:
            kernels.append("fit_summaries")
        self.programs: frozenset[Hashable] = frozenset((config, kernel) for kernel in kernels)

    def run(self, inputs: Inputs, key_bias: View, stream: int) -> Grouping:
        q, k, layout = inputs.q, inputs.k, self._layout
        key_scratch = _scratch(k)
        query_scratch = key_scratch if self._shared_order else _scratch(q)
        operands = _operand(q, layout.queries, View(), *query_scratch), _operand(k, layout.keys, key_bias, *key_scratch)
        sizes = layout.keys.tokens, 1, layout.keys.tokens, layout.key_tiles
        floats = [k.new_empty(*k.shape[:2], size, dtype=torch.float32) for size in sizes]
        pointers = (x.data_ptr() for x in floats)
        params = RegroupParams(operands, *pointers, len(q), q.shape[3] // 8, 0, self._shared_order, self._scale)

        self._module.launch(self._sketch_kernel, params, stream, self._sketch_ctas, SKETCH_THREADS)
        for kernel, ctas, threads in self._splits:
            self._module.launch(kernel, params, stream, ctas, threads)
            params.level += 1
        orders = query_scratch[1][params.level % 2], key_scratch[1][params.level % 2]
        if not layout.summary_tiles:
            return Grouping(*orders)
        key_weights, summary_bias = floats[2:]
        self._module.launch("fit_summaries", params, stream, ceil_div(summary_bias.numel(), FIT_WARPS), 32 * FIT_WARPS)
        return Grouping(*orders, key_weights, summary_bias)


def _scratch(x: Tensor) -> tuple[Tensor, Tensor]:
    """Sketches and then bins; and the two orders."""
    size = x.shape[:3].numel() * (PROBES + 2)
    return x.new_empty(size, dtype=torch.uint8), x.new_empty(2, *x.shape[:3], dtype=torch.int32)


def _operand(x: Tensor, blocks: Blocks, bias: View, sketches: Tensor, orders: Tensor) -> RegroupOperand:
    return RegroupOperand(
        x=View.of(x),
        bias=bias,
        sketches=sketches.data_ptr(),
        orders=orders.data_ptr(),
        bins=sketches.data_ptr() + x.shape[:3].numel() * PROBES,
        pinned=Pinned.of(blocks),
        heads=x.shape[1],
        tokens=blocks.tokens,
        free_tokens=blocks.free_tokens,
        block_size=blocks.size,
    )
