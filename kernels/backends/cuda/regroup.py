"""Launches csrc/regroup/."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...call import tokens
from ...call.blocks import BlockLayout
from ...call.spec import CallSpec, Inputs
from ...call.tokens import ceil_div
from ...cards import card_of
from ..base import Grouping
from ..eager.regroup import arrange, shared_grouping
from .config import (
    HISTOGRAM_BYTES,
    MAX_SPLIT_THREADS,
    MIN_SPLIT_THREADS,
    SEGMENT,
    SKETCH_BYTES,
    SKETCH_THREADS,
    SKETCH_TOKENS,
    RegroupConfig,
    split_smem_bytes,
)
from .jit import programs
from .params import RegroupParams, Tokens, View, head_sample_bytes
from .scratch import Scratch

SPLIT_THREAD_TOKENS = 16
"""The tokens of a run that each thread takes, until the CTA has `MAX_SPLIT_THREADS`."""
MIN_SHARED_RUN = 12_000
"""From this many tokens on, it pays to share a run among CTAs, which takes a second launch."""
MAX_PARTS = 16
"""The most CTAs that share a run."""


class Sample(NamedTuple):
    params: RegroupParams
    heads: Tensor
    """A HeadSample for each key head."""
    sides: tuple[tokens.Tokens, tokens.Tokens]
    """What `params` points to."""


class Regrouping:
    def __init__(self, spec: CallSpec, layout: BlockLayout, config: RegroupConfig, *, sketches: bool = True) -> None:
        """Without `sketches`, the caller makes them."""
        self._spec = spec
        self._layout = layout
        self._config = config
        self._module = programs.module(config, spec.device.index)
        self._multiprocessors = card_of(spec.device).multiprocessors
        self._fit_shape = config.fit_threads, config.kernels["fit_probes"]
        kernels = ["fit_probes", "sort_segments", *["sketch_tokens"] * sketches]
        if max(layout.queries.free_tokens, layout.keys.free_tokens) > SEGMENT:
            kernels.append("split_long_runs")
        self.programs: frozenset[Hashable] = frozenset((config, kernel) for kernel in kernels)

    def sample(self, inputs: Inputs, key_bias: Tensor | None, stream: int, will_sort: bool = True) -> Sample:
        """Finds each head's means and, if it will be sorted, its probes."""
        q, k, v = inputs[:3]
        sides = arrange(self._spec, self._layout, key_bias)
        key_heads = len(k) * k.shape[1]
        heads = k.new_empty(key_heads * head_sample_bytes(self._config.head_dim), dtype=torch.uint8)
        params = RegroupParams(
            View.of(q),
            View.of(k),
            View.of(v),
            *map(Tokens.of, sides),
            samples=heads.data_ptr(),
            batches=len(q),
            heads=q.shape[1],
            key_heads=k.shape[1],
            row_chunks=q.shape[3] // 8,
            sorts_keys=will_sort,
        )
        self._module.launch("fit_probes", params, stream, 2 * key_heads, *self._fit_shape)
        return Sample(params, heads, sides)

    def sort(self, sample: Sample, stream: int, sketches: Tensor | None = None) -> Grouping:
        params = sample.params
        if self._layout.shares_order:
            params.sorts_queries = True
            return shared_grouping(self._spec, self._sort(params, params.keys, params.key_heads, stream, sketches))
        key_order = self._sort(params, params.keys, params.key_heads, stream)
        params.sorts_keys = False
        params.sorts_queries = True
        return Grouping(self._sort(params, params.queries, params.heads, stream), key_order)

    def _sort(
        self, params: RegroupParams, side: Tokens, heads: int, stream: int, sketches: Tensor | None = None
    ) -> Tensor:
        launch, all_heads = self._module.launch, params.batches * heads
        order = torch.empty(params.batches, heads, side.count, dtype=torch.int32, device=self._spec.device)
        params.order = View.of(order)
        scratch = Scratch()
        scratch.reserve(order.numel() * 8, "binned")
        scratch.reserve(self._multiprocessors * HISTOGRAM_BYTES, "histograms")
        if sketches is None:
            scratch.reserve(order.numel() * SKETCH_BYTES, "sketches")
        else:
            params.sketches = sketches.data_ptr()
        _memory = scratch.allocate(params, order.device)
        if sketches is None:
            launch("sketch_tokens", params, stream, all_heads * ceil_div(side.count, SKETCH_TOKENS), SKETCH_THREADS)
        params.level = 0
        while SEGMENT << params.level < side.routed:
            self._split(params, all_heads << params.level, side.routed >> params.level, stream)
            params.level += 1
        launch("sort_segments", params, stream, all_heads * ceil_div(side.count, SEGMENT), 32)
        return order

    def _split(self, params: RegroupParams, runs: int, run_tokens: int, stream: int) -> None:
        threads = 32 * ceil_div(run_tokens, 32 * SPLIT_THREAD_TOKENS)
        threads = min(max(threads, MIN_SPLIT_THREADS), MAX_SPLIT_THREADS)
        params.parts = min(max(self._multiprocessors // runs, 1), MAX_PARTS) if run_tokens >= MIN_SHARED_RUN else 1
        shape = runs * params.parts, threads, split_smem_bytes(threads)
        for is_binned in range(min(params.parts, 2)):
            params.is_binned = is_binned
            self._module.launch("split_long_runs", params, stream, *shape)
