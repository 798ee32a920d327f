"""Launches all that comes before an attention kernel: regrouping, statistics, block selection and quantisation."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...call.blocks import BlockLayout, ceil_div
from ...call.operands import key_bias
from ...call.spec import CallSpec, Inputs
from ..base import Grouping
from .config import SELECT_SMEM_BYTES, SELECT_THREADS, SELECT_WARPS, AttentionConfig, KvSumsConfig, RegroupConfig
from .jit import programs
from .linear import KvSums
from .params import Params, Pinned, Sequences, View, channel_stats_bytes
from .regroup import Regrouping

ALIGNMENT = 256


class Launch(NamedTuple):
    kernel: str
    ctas: int
    threads: int
    smem_bytes: int = 0


class Packed(NamedTuple):
    params: Params
    """Complete but for the outputs."""
    tensors: list[Tensor]
    """All that `params` points to, but Q. They must live until the attention kernel has been launched."""
    grouping: Grouping | None


class Preparation:
    """All that follows from a spec. The device must be current."""

    def __init__(self, spec: CallSpec, layout: BlockLayout, config: AttentionConfig) -> None:
        self._spec = spec
        self._layout = layout
        self._module = programs.module(config.tiles, spec.device.index)
        self.template = _params_without_tensors(spec, layout, config.tile_bytes)
        self._scratch_bytes = 0
        self._pointer_offsets: dict[str, int] = {}
        self._scratch_views: list[str] = []
        self._lay_out_scratch()
        self._launches = self._list_launches(config.tiles.threads)
        self._regrouping = Regrouping(spec, layout, RegroupConfig.matching(config.tiles)) if layout.regroups else None
        self._kv_sums = KvSums(spec, KvSumsConfig.matching(config.tiles)) if spec.feature_map else None

        self.programs: frozenset[Hashable] = frozenset((config.tiles, launch.kernel) for launch in self._launches)
        for stage in (self._regrouping, self._kv_sums):
            if stage:
                self.programs |= stage.programs

    def run(self, inputs: Inputs, stream: int) -> Packed:
        params = Params.from_buffer_copy(self.template)
        params.q = View.of(inputs.q)
        params.k = View.of(inputs.k)
        params.v = View.of(inputs.v)
        tensors: list[Tensor] = []

        def held(tensor: Tensor) -> View:
            tensors.append(tensor)
            return View.of(tensor)

        if inputs.cu_seqlens:
            params.queries.cu_seqlens = inputs.cu_seqlens[0].data_ptr()
            params.keys.cu_seqlens = inputs.cu_seqlens[1].data_ptr()
            tensors += inputs.cu_seqlens
        if (bias := key_bias(inputs)) is not None:
            params.key_bias = held(bias)
        if inputs.block_mask is not None:
            columns = self._layout.keys.count
            params.block_mask = held(inputs.block_mask.bool().expand(-1, -1, -1, columns).contiguous())
        # These come first, so that the tiles can take over their scratch space.
        grouping = None
        if self._regrouping:
            grouping = self._regrouping.run(inputs, params.key_bias, stream)
            views = (View() if x is None else held(x) for x in grouping)
            params.query_order, params.key_order, params.key_weights, params.summary_bias = views
        if self._kv_sums:
            params.linear, sums = self._kv_sums.run(inputs, stream)
            tensors += sums

        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=inputs.q.device)
        tensors.append(scratch)
        start = scratch.data_ptr()
        for name, offset in self._pointer_offsets.items():
            setattr(params, name, start + offset)
        for name in self._scratch_views:
            getattr(params, name).data += start
        for kernel, ctas, threads, smem_bytes in self._launches:
            self._module.launch(kernel, params, stream, ctas, threads, smem_bytes)
        return Packed(params, tensors, grouping)

    def _reserve(self, size: int) -> int:
        start = self._scratch_bytes
        self._scratch_bytes += ceil_div(size, ALIGNMENT) * ALIGNMENT
        return start

    def _lay_out_scratch(self) -> None:
        params, layout, offsets = self.template, self._layout, self._pointer_offsets
        head_dim = self._spec.padded_head_dim
        key_heads = params.keys.count * params.key_heads
        tiles = params.key_heads * params.tile_slots
        offsets["tiles"] = self._reserve(tiles * params.tile_bytes)
        # The statistics are spent before the first tile is packed, so they borrow the tiles' memory.
        offsets["tile_stats"] = offsets["tiles"]
        offsets["channel_stats"] = self._reserve(key_heads * channel_stats_bytes(head_dim))
        offsets["v_rounding_error"] = self._reserve(tiles * head_dim * 4)
        if layout.is_routed:
            params.block_list_words = 1 + layout.kept_tiles + layout.summary_tiles * (1 + layout.tile_keys // 32)
            offsets["block_lists"] = self._reserve(_query_blocks(params) * params.block_list_words * 4)
        if not layout.summary_tiles:
            return
        row_bytes = {"k_summaries": 2 * head_dim, "v_summaries": 2 * head_dim}
        if not layout.regroups:
            row_bytes["summary_bias"] = 4
        for name, size in row_bytes.items():
            # Until the scratch space exists, a view holds its offset in it.
            head_bytes = layout.key_tiles * size
            start = self._reserve(key_heads * head_bytes)
            setattr(params, name, View(start, params.key_heads * head_bytes, head_bytes, size))
            self._scratch_views.append(name)

    def _list_launches(self, threads: int) -> list[Launch]:
        params, layout = self.template, self._layout
        key_heads = params.keys.count * params.key_heads
        tiles = params.key_heads * params.tile_slots
        warp_per_channel = key_heads * self._spec.padded_head_dim * 32 // threads
        launches = [Launch("kv_tile_stats", tiles, threads), Launch("kv_channel_stats", warp_per_channel, threads)]
        if self._spec.block_mask:
            params.mask_block_m, params.mask_block_n = self._spec.block_size
            ctas = ceil_div(_query_blocks(params), SELECT_WARPS)
            launches.append(Launch("select_masked_blocks", ctas, SELECT_THREADS))
        elif layout.is_sparse:
            ranking_bytes = 4 * layout.key_tiles
            params.query_blocks_per_cta = per_cta = min(SELECT_WARPS, SELECT_SMEM_BYTES // ranking_bytes)
            ctas = params.keys.count * params.heads * ceil_div(layout.queries.count, per_cta)
            launches.append(Launch("select_topk_blocks", ctas, SELECT_THREADS, per_cta * ranking_bytes))
        launches.append(Launch("quantise_kv", 2 * tiles, threads))
        launches.append(Launch("compute_v_offsets", warp_per_channel, threads))
        if layout.summary_tiles:
            launches.append(Launch("quantise_summaries", 2 * key_heads * layout.summary_tiles, threads))
        return launches


def _query_blocks(params: Params) -> int:
    return int(params.queries.count * params.heads * ceil_div(params.queries.tokens, params.query_block_size))


def _params_without_tensors(spec: CallSpec, layout: BlockLayout, tile_bytes: int) -> Params:
    _, heads, queries, head_dim = spec.q.shape
    _, key_heads, keys, _ = spec.k.shape
    params = Params(
        queries=Sequences.of(spec, queries),
        keys=Sequences.of(spec, keys),
        heads=heads,
        key_heads=key_heads,
        row_chunks=ceil_div(head_dim, 8),
        tile_bytes=tile_bytes,
        summary_tiles=layout.summary_tiles,
        kept_tiles=layout.kept_tiles,
        query_block_size=layout.route_queries,
        pinned_queries=Pinned.of(layout.queries),
        pinned_keys=Pinned.of(layout.keys),
        causal=spec.causal,
        scale=spec.scale,
    )
    params.tile_slots = params.keys.num_blocks(spec, layout.tile_keys, layout.summary_tiles)
    return params
