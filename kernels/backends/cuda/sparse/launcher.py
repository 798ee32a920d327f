"""Launches sparse attention on gathered units. With `max_error` the device decides which launches have any work."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ....call.blocks import BlockLayout
from ....call.operands import key_bias
from ....call.spec import CallSpec, Inputs
from ....call.tokens import ceil_div
from ....call.units import EXACT_ROWS, LOOSE_BOUND, QUERY_BLOCK, rounds
from ....cards import card_of
from ...base import Grouping
from ...eager.regroup import shared_grouping
from ..config import SELECT_THREADS, SELECT_WARPS, AttentionConfig, PrepareConfig, RegroupConfig
from ..jit import programs
from ..params import MergeParams, Params, SparseParams, View
from ..regroup import Regrouping
from ..tiles import AttentionKernel
from .config import (
    LOUD_QUERIES,
    MEASURE_THREADS,
    MERGE_THREADS,
    PACK_THREADS,
    RANK_BLOCKS,
    RANK_THREADS,
    SCALE_THREADS,
    SparseAttentionConfig,
    SparsePrepareConfig,
)
from .lists import decode_lists, decode_loud_tokens
from .sizes import SparseScratch, params_without_tensors

MIN_TRIAL_STRIDE = 3
"""With fewer blocks than that leaves out, a trial would cost about what it saves."""
HEAD_STATE = ("error", "share", "difficulty", "skips_sparse", "skips_dense", "is_crowded")
SKIPS_DENSE, IS_CROWDED = map(HEAD_STATE.index, ("skips_dense", "is_crowded"))


class Pass(enum.IntEnum):
    SAMPLE = 0
    TRIAL = 1
    FULL = 2
    DENSE = 3


class SparseLauncher:
    """The device must be current."""

    def __init__(self, spec: CallSpec, layout: BlockLayout, tiles: PrepareConfig, exact_rows: int) -> None:
        """`exact_rows` is that of the whole call, of which `spec` may be a few heads."""
        assert layout.units
        self.units = layout.units
        self._spec = spec
        self._shares_order = layout.shares_order
        self.head_dim = tiles.head_dim
        self._heads = spec.q.shape[0] * spec.q.shape[1]
        self._key_heads = spec.k.shape[0] * spec.k.shape[1]
        self._template = params_without_tensors(spec, layout, tiles, exact_rows)
        self._scratch = SparseScratch(self._template, self.units, tiles.head_dim)
        self.scratch_bytes = self._scratch.peak_bytes
        self.work_tiles = self._heads * layout.queries.count

        prepare = SparsePrepareConfig(tiles)
        self._exact_smem_bytes = prepare.exact_smem_bytes
        self._module = programs.module(prepare, spec.device.index)
        self._regrouping = Regrouping(spec, layout, RegroupConfig.matching(tiles), sketches=not self._shares_order)
        attention = SparseAttentionConfig.choose(tiles, QUERY_BLOCK, spec.is_masked)
        self._attention = programs.module(attention, spec.device.index)
        self._attention_shape = attention.threads, attention.smem_bytes
        self._persistent_ctas = card_of(spec.device).multiprocessors if tiles.wgmma else None
        own = [(attention, "sparse_fwd"), *((prepare, kernel) for kernel in prepare.kernels)]
        self.programs: frozenset[Hashable] = self._regrouping.programs.union(own)
        self._dense = None
        if spec.max_error:
            self._dense = AttentionKernel(
                spec, self._template.base, AttentionConfig.choose(tiles, None, spec.is_masked)
            )
            self.programs |= self._dense.programs

    def pack(self, inputs: Inputs, stream: int) -> PackedUnits:
        device, scratch = self._spec.device, self._scratch
        params = SparseParams.from_buffer_copy(self._template)
        params.share = self.units.share_for(inputs.share)
        if inputs.head_shares is not None:
            params.head_shares = View.of(inputs.head_shares)
        base = params.base
        bias = key_bias(inputs)
        can_reuse = self._shares_order and bias is None
        given_order = inputs.order if can_reuse else None
        sample = self._regrouping.sample(inputs, bias, stream, will_sort=given_order is None)
        base.q, base.k, base.v = sample.params.q, sample.params.k, sample.params.v
        base.key_bias = View() if bias is None else View.of(bias)
        params.queries = sample.params.queries
        params.samples = sample.heads.data_ptr()
        states = torch.empty(*self._spec.q.shape[:2], len(HEAD_STATE), dtype=torch.float32, device=device)
        params.states = states.data_ptr()
        statistics = scratch.statistics.allocate(params, device)
        channel_stats = scratch.channel_stats.allocate(base, device)
        loud_tokens = scratch.loud_tokens.allocate(params, device)
        will_sketch = self._shares_order and given_order is None
        sketches = scratch.sketches.allocate(params, device) if will_sketch else None
        self._measure_inputs(params, stream)

        if given_order is None:
            grouping = self._regrouping.sort(sample, stream, sketches)
            sketches = params.sketches = None
        else:
            grouping = shared_grouping(self._spec, given_order)
        base.query_order = View.of(grouping.query_order)
        base.key_order = View.of(grouping.key_order)

        tiles = scratch.tiles.allocate(base, device)
        self._module.launch("pack_nodes", params, stream, self._key_heads * self.units.nodes, PACK_THREADS)
        routes = scratch.routes.allocate(params, device)
        ctas = self._heads * ceil_div(self.units.routed_blocks, RANK_BLOCKS)
        self._module.launch("rank_units", params, stream, ctas, RANK_THREADS)
        self._attend_sample_rows(params, stream)
        ctas = ceil_div(self.units.queries, EXACT_ROWS)
        self._module.launch("attend_crowded_heads", params, stream, ctas, 2 * EXACT_ROWS, self._exact_smem_bytes)
        held = statistics, channel_stats, tiles, sample.sides, bias
        order = grouping.key_order if can_reuse else None
        return PackedUnits(self, params, grouping, routes, loud_tokens, states, order, held)

    def attend(self, params: SparseParams, stream: int) -> None:
        if not self._dense:
            self._run_pass(params, Pass.FULL, self.work_tiles, stream)
            return
        may_miss = params.max_error < LOOSE_BOUND and not params.head_shares.data
        if may_miss and params.trial_stride >= MIN_TRIAL_STRIDE:
            self._run_pass(
                params, Pass.TRIAL, self._heads * ceil_div(params.routed_blocks, params.trial_stride), stream
            )
        for rounds_left in reversed(range(rounds(self._spec.max_error))):
            params.is_last_round = rounds_left == 0
            self._run_pass(params, Pass.FULL, self.work_tiles, stream)

        # The dense kernel takes the queries as they lie, and the same tiles of keys.
        dense = Params.from_buffer_copy(params.base)
        dense.query_order = View()
        state_bytes = 4 * len(HEAD_STATE)
        dense.skipped_heads = View(params.states + 4 * SKIPS_DENSE, dense.heads * state_bytes, state_bytes, 0)
        self._dense.launch(dense, stream)
        params.phase = Pass.DENSE
        self._finish_pass(params, stream)

    def _measure_inputs(self, params: SparseParams, stream: int) -> None:
        _parts = self._scratch.exact_parts.allocate(params, self._spec.device)
        rows = self._heads * params.num_exact_rows
        ctas = rows // EXACT_ROWS * params.exact_splits
        self._module.launch("attend_exact_rows", params, stream, ctas, 2 * EXACT_ROWS, self._exact_smem_bytes)
        self._merge(MergeParams(params.partial_rows, params.exact_rows, rows, params.exact_splits), stream)
        self._module.launch("choose_scales", params, stream, self._key_heads, SCALE_THREADS)

    def _attend_sample_rows(self, params: SparseParams, stream: int) -> None:
        _parts = self._scratch.sample_parts.allocate(params, self._spec.device)
        params.phase = Pass.SAMPLE
        blocks = self._heads * ceil_div(self.units.sample_rows, QUERY_BLOCK)
        self._launch_attention(params, blocks * params.sample_splits, stream)
        rows = self._heads * self.units.sample_rows
        self._merge(MergeParams(params.partial_rows, params.sample_rows, rows, params.sample_splits), stream)

    def _merge(self, params: MergeParams, stream: int) -> None:
        self._module.launch("merge_splits", params, stream, ceil_div(params.rows, MERGE_THREADS // 32), MERGE_THREADS)

    def _run_pass(self, params: SparseParams, phase: Pass, work_tiles: int, stream: int) -> None:
        params.phase = phase
        ctas = ceil_div(self._heads * params.routed_blocks, SELECT_WARPS)
        self._module.launch("select_units", params, stream, ctas, SELECT_THREADS)
        self._launch_attention(params, work_tiles, stream)
        self._finish_pass(params, stream)

    def _finish_pass(self, params: SparseParams, stream: int) -> None:
        # A trial is judged by its sample rows alone.
        if params.phase != Pass.TRIAL:
            ctas = self._heads * ceil_div(self.units.queries, LOUD_QUERIES)
            self._module.launch("add_loud_tokens", params, stream, ctas, 2 * EXACT_ROWS)
        self._module.launch("measure_error", params, stream, self._heads, MEASURE_THREADS)

    def _launch_attention(self, params: SparseParams, work_tiles: int, stream: int) -> None:
        ctas = min(work_tiles, self._persistent_ctas or work_tiles)
        self._attention.launch("sparse_fwd", params, stream, ctas, *self._attention_shape)
        params.launch += 1


class PackedUnits(NamedTuple):
    launcher: SparseLauncher
    params: SparseParams
    orders: Grouping
    routes: Tensor
    """It starts with the unit lists."""
    loud_tokens: Tensor
    states: Tensor
    order: Tensor | None
    held: object
    """The other tensors that `params` points to, but Q."""

    @property
    def heads(self) -> Tensor:
        return self.states[..., :3]

    @property
    def grouping(self) -> Grouping:
        units = self.launcher.units
        shape = (*self.states.shape[:2], units.routed_blocks, self.params.list_words)
        lists = self.routes.view(torch.int32)[: torch.Size(shape).numel()].view(shape)
        # A head that went to the dense kernel straight from its trial has lists for only a few blocks.
        is_sparse = (self.states[..., SKIPS_DENSE] > self.states[..., IS_CROWDED])[..., None, None]
        exact, opened = decode_lists(lists.where(is_sparse, 0), units)
        is_loud = decode_loud_tokens(self.loud_tokens, self.orders.key_order.shape, self.launcher.head_dim)
        return Grouping(*self.orders[:2], exact | ~is_sparse, opened, is_loud)

    def attend(self, out: Tensor, lse: Tensor | None, stream: int) -> None:
        # The heads that have loud tokens need it in any case.
        lse = out.new_empty(out.shape[:3], dtype=torch.float32) if lse is None else lse
        self.params.base.set_outputs(out, lse)
        self.launcher.attend(self.params, stream)
