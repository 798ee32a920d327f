"""Launches attention on whole tiles: regrouping, statistics, block selection, quantisation and the kernel itself."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from ...call.blocks import BlockLayout
from ...call.operands import key_bias
from ...call.spec import CallSpec, Inputs
from ...call.tokens import ceil_div
from ...cards import card_of
from ..arithmetic import LEAST_SAMPLED_RANGE
from ..base import Grouping
from .config import SELECT_THREADS, SELECT_WARPS, AttentionConfig, KvSumsConfig, PrepareConfig, RegroupConfig
from .jit import programs
from .linear import KvSums
from .params import Params, Pinned, View, channel_stats_bytes
from .query_mask import pack_mask
from .regroup import Regrouping
from .scratch import Scratch

STATS_STRIDE = 7
MIN_SAMPLED_KEYS = 4096
"""From here on, the means and the channels' scales may come from one key in so many. Each tile also has a scale."""
STATS_KERNELS = ("kv_tile_stats", "kv_channel_stats")


class Launch(NamedTuple):
    kernel: str
    ctas: int
    threads: int
    smem_bytes: int = 0


class AttentionKernel:
    """The kernel that attends to whole tiles. The device must be current."""

    def __init__(self, spec: CallSpec, params: Params, config: AttentionConfig) -> None:
        self.programs: frozenset[Hashable] = frozenset([(config, "attention_fwd")])
        self.work_tiles = params.heads * params.queries.num_blocks(spec, config.block_m)
        self._module = programs.module(config, spec.device.index)
        ctas = self.work_tiles
        # A persistent CTA loads its next tiles early, but uneven work is better left to the card to share out.
        has_lists = spec.block_mask or config.query_mask or params.pinned_queries.num_blocks
        is_uneven = spec.causal or spec.sequences or has_lists
        if config.tiles.wgmma and not is_uneven:
            ctas = min(ctas, card_of(spec.device).multiprocessors * config.ctas_per_sm)
        self._shape = ctas, config.threads, config.smem_bytes

    def launch(self, params: Params, stream: int) -> None:
        self._module.launch("attention_fwd", params, stream, *self._shape)


class PackedTiles(NamedTuple):
    kernel: AttentionKernel
    params: Params
    """Complete but for the outputs."""
    tensors: list[Tensor]
    """All that `params` points to, but Q. They must live until the attention kernel has been launched."""
    grouping: Grouping | None
    heads: None = None
    order: None = None

    def attend(self, out: Tensor, lse: Tensor | None, stream: int) -> None:
        self.params.set_outputs(out, lse)
        self.kernel.launch(self.params, stream)


class TileLauncher:
    """All that follows from a spec. The device must be current."""

    def __init__(self, spec: CallSpec, layout: BlockLayout, config: AttentionConfig) -> None:
        self._spec = spec
        self._layout = layout
        self._has_query_mask = config.query_mask
        self._module = programs.module(config.tiles, spec.device.index)
        self._template = Params.of(spec, layout.tile_keys, config.tile_bytes, layout.summary_tiles)
        self._template.kept_tiles = layout.kept_tiles
        self._template.query_block_size = layout.route_queries
        self._template.pinned_queries = Pinned.of(layout.queries)
        self._template.pinned_keys = Pinned.of(layout.keys)
        self._scratch = Scratch()
        self._scratch_views: list[str] = []
        self._lay_out_scratch()
        is_plain = not (spec.mask or spec.sequences or layout.is_sparse or layout.regroups)
        is_long = self._template.keys.tokens >= MIN_SAMPLED_KEYS
        self._least_sampled_range = LEAST_SAMPLED_RANGE.get(config.tiles.pv) if is_plain and is_long else None
        self._launches = self._list_launches(config.tiles)
        self._regrouping = Regrouping(spec, layout, RegroupConfig.matching(config.tiles)) if layout.regroups else None
        self._kv_sums = KvSums(spec, KvSumsConfig.matching(config.tiles)) if spec.feature_map else None
        self._attention = AttentionKernel(spec, self._template, config)
        self.work_tiles = self._attention.work_tiles
        self.scratch_bytes = self._scratch.size

        self.programs: frozenset[Hashable] = frozenset((config.tiles, launch.kernel) for launch in self._launches)
        if config.query_mask:
            self.programs |= {(config.tiles, "pack_mask")}
        for stage in (self._regrouping, self._kv_sums, self._attention):
            if stage:
                self.programs |= stage.programs

    def pack(self, inputs: Inputs, stream: int) -> PackedTiles:
        params = Params.from_buffer_copy(self._template)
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
        bias = None
        if self._has_query_mask:
            assert inputs.mask is not None
            packed = pack_mask(self._module, self._spec, inputs.mask, self._layout.tile_keys, stream)
            params.block_mask, params.mask_tiles, params.key_bias = map(held, packed)
        elif (bias := key_bias(inputs)) is not None:
            params.key_bias = held(bias)
        if inputs.block_mask is not None:
            columns = self._layout.keys.count
            params.block_mask = held(inputs.block_mask.bool().expand(-1, -1, -1, columns).contiguous())
        # These come first, so that the tiles can take over their scratch space.
        grouping = None
        if self._regrouping:
            sample = self._regrouping.sample(inputs, bias, stream)
            grouping = self._regrouping.sort(sample, stream)
            params.query_order = held(grouping.query_order)
            params.key_order = held(grouping.key_order)
        if self._kv_sums:
            params.linear, means = self._kv_sums.run(inputs, stream)
            tensors.append(means)

        tensors.append(self._scratch.allocate(params, inputs.q.device))
        for name in self._scratch_views:
            getattr(params, name).data += tensors[-1].data_ptr()
        for_stats = self._for_stats(params)
        for kernel, ctas, threads, smem_bytes in self._launches:
            self._module.launch(
                kernel, for_stats if kernel in STATS_KERNELS else params, stream, ctas, threads, smem_bytes
            )
        return PackedTiles(self._attention, params, tensors, grouping)

    def _for_stats(self, params: Params) -> Params:
        if not self._least_sampled_range:
            return params
        sample = Params.from_buffer_copy(params)
        sample.k.token_bytes *= STATS_STRIDE
        sample.v.token_bytes *= STATS_STRIDE
        sample.keys.tokens //= STATS_STRIDE
        sample.tile_slots = sample.keys.num_blocks(self._spec, self._layout.tile_keys)
        sample.least_range = self._least_sampled_range
        return sample

    def _lay_out_scratch(self) -> None:
        params, layout, scratch = self._template, self._layout, self._scratch
        head_dim = self._spec.padded_head_dim
        key_heads = params.keys.count * params.key_heads
        tiles = params.key_heads * params.tile_slots
        # The statistics are spent before the first tile is packed, so they borrow the tiles' memory.
        scratch.reserve(tiles * params.tile_bytes, "tiles", "tile_stats")
        scratch.reserve(key_heads * channel_stats_bytes(head_dim), "channel_stats")
        scratch.reserve(tiles * head_dim * 4, "v_rounding_error")
        if layout.is_routed:
            params.block_list_words = 1 + layout.kept_tiles + layout.summary_tiles * (1 + layout.tile_keys // 32)
            params.block_list_words += self._has_query_mask
            scratch.reserve(_query_blocks(params) * params.block_list_words * 4, "block_lists")
        if not layout.summary_tiles:
            return
        for name, row_bytes in {"k_summaries": 2 * head_dim, "v_summaries": 2 * head_dim, "summary_bias": 4}.items():
            # Until the scratch space exists, a view holds its offset in it.
            head_bytes = layout.key_tiles * row_bytes
            start = scratch.reserve(key_heads * head_bytes)
            setattr(params, name, View(start, params.key_heads * head_bytes, head_bytes, row_bytes))
            self._scratch_views.append(name)

    def _list_launches(self, config: PrepareConfig) -> list[Launch]:
        params, layout, threads = self._template, self._layout, config.threads
        key_heads = params.keys.count * params.key_heads
        tiles = params.key_heads * params.tile_slots
        warp_per_channel = key_heads * self._spec.padded_head_dim * 32 // threads
        launches = [Launch("kv_tile_stats", params.key_heads * self._for_stats(params).tile_slots, threads)]
        launches.append(Launch("kv_channel_stats", warp_per_channel, threads))
        if self._spec.block_mask or self._has_query_mask:
            of_tiles = layout.route_queries, layout.tile_keys
            params.mask_block_m, params.mask_block_n = of_tiles if self._has_query_mask else self._spec.block_size
            ctas = ceil_div(_query_blocks(params), SELECT_WARPS)
            launches.append(Launch("select_masked_blocks", ctas, SELECT_THREADS))
        elif layout.is_sparse:
            ranking_bytes = 4 * layout.key_tiles
            params.query_blocks_per_cta = per_cta = min(SELECT_WARPS, config.select_smem_bytes // ranking_bytes)
            ctas = params.keys.count * params.heads * ceil_div(layout.queries.count, per_cta)
            launches.append(Launch("select_topk_blocks", ctas, SELECT_THREADS, per_cta * ranking_bytes))
        launches.append(Launch("quantise_kv", 2 * tiles, threads))
        launches.append(Launch("compute_v_offsets", warp_per_channel, threads))
        if layout.summary_tiles:
            launches.append(Launch("quantise_summaries", 2 * key_heads * layout.summary_tiles, threads))
        return launches


def _query_blocks(params: Params) -> int:
    return int(params.queries.count * params.heads * ceil_div(params.queries.tokens, params.query_block_size))
