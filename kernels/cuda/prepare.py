"""Launches everything that comes before an attention kernel: regroup, measure, route, pack."""

from __future__ import annotations

import torch
from torch import Tensor

from ..blocks import ceil_div
from ..call import Call
from ..operands import key_bias
from . import linear, regroup, variants
from .job import Job, Pinned, Sequences, View, channels_bytes
from .variants import ROUTER_SHARED_BYTES

ROUTER_WARPS = 8


def units(sequences: Sequences, size: int, spare: int = 0) -> int:
    """As Sequences::units in csrc/job.cuh."""
    if sequences.starts:
        return int(sequences.tokens // size + sequences.count)
    return int(sequences.count * (ceil_div(sequences.tokens, size) + spare))


def prepare(call: Call, variant: variants.Attend, stream: int) -> tuple[Job, list[Tensor]]:
    """The job, but for its outputs, and the tensors to hold until its attention kernel has been launched."""
    tile_bytes, device = variant.tile_bytes, call.q.device
    job, held, kernels = _job(call, tile_bytes), [], variants.module(variant.tiles, device.index)
    batch, width = job.keys.count, call.width
    tiles, channels = job.key_heads * job.tile_slots, batch * job.key_heads * width
    query_blocks, tile_warps = ceil_div(job.queries.tokens, job.route_queries), call.tile_keys // 16

    def hold(tensor: Tensor) -> Tensor:
        held.append(tensor)
        return tensor

    def scratch(size: int) -> int:
        return hold(torch.empty(size, dtype=torch.uint8, device=device)).data_ptr()

    def launch(name: str, blocks: int, warps: int = tile_warps, shared_bytes: int = 0) -> None:
        kernels.launch(name, job, stream, blocks, 32 * warps, shared_bytes)

    if (bias := key_bias(call)) is not None:
        job.key_bias = View.of(hold(bias))
    # These come first, so that the tiles can take over their scratch space.
    if call.regroups:
        program = variants.module(variants.Regroup.beside(variant.tiles), device.index)
        grouping = regroup.group(call, job.key_bias, program, stream)
        views = (View() if x is None else View.of(hold(x)) for x in grouping)
        job.query_order, job.key_order, job.key_shares, job.summary_bias = views
    if call.linear:
        program = variants.module(variants.LinearKeys.beside(variant.tiles), device.index)
        job.linear, tensors = linear.sum_keys(call, program, stream)
        held += tensors
    if job.summary_tiles:
        shape = (batch, job.key_heads, call.key_tiles)
        job.k_summaries, job.v_summaries = (View.of(hold(call.k.new_empty(*shape, width))) for _ in range(2))
        if not call.regroups:
            job.summary_bias = View.of(hold(call.k.new_empty(shape, dtype=torch.float32)))
    job.channels = scratch(batch * job.key_heads * channels_bytes(width))
    # The statistics are spent before the first tile is packed, so they borrow the tiles' memory.
    job.tiles = job.statistics = scratch(tiles * tile_bytes)
    job.residues = scratch(tiles * width * 4)
    if call.is_routed:
        job.route_words = 1 + call.kept_tiles + call.summary_tiles * (1 + call.tile_keys // 32)
        job.routes = scratch(batch * job.heads * query_blocks * job.route_words * 4)

    launch("measure_tiles", tiles)
    launch("find_centres", channels // tile_warps)
    if call.block_mask is not None:
        job.mask_queries, job.mask_keys = call.block_size
        columns = ceil_div(job.keys.tokens, job.mask_keys)
        job.block_mask = View.of(hold(call.block_mask.bool().expand(-1, -1, -1, columns).contiguous()))
        launch("follow_block_mask", ceil_div(batch * job.heads * query_blocks, ROUTER_WARPS), ROUTER_WARPS)
    elif call.is_sparse:
        job.blocks_per_router = min(ROUTER_WARPS, ROUTER_SHARED_BYTES // (4 * call.key_tiles))
        routers = batch * job.heads * ceil_div(query_blocks, job.blocks_per_router)
        launch("choose_routes", routers, ROUTER_WARPS, job.blocks_per_router * call.key_tiles * 4)
    launch("pack_tiles", 2 * tiles)
    launch("find_offsets", channels // tile_warps)
    if job.summary_tiles:
        launch("pack_summaries", 2 * batch * job.key_heads * job.summary_tiles)
    return job, held


def _job(call: Call, tile_bytes: int) -> Job:
    batch, heads, queries, head_dim = call.q.shape
    key_heads, keys = call.k.shape[1:3]
    job = Job(View.of(call.q), View.of(call.k), View.of(call.v), scale=call.scale, causal=call.causal)
    if sequences := call.sequences:
        job.queries = Sequences(sequences.query_starts.data_ptr(), sequences.count, queries)
        job.keys = Sequences(sequences.key_starts.data_ptr(), sequences.count, keys)
    else:
        job.queries, job.keys = Sequences(None, batch, queries), Sequences(None, batch, keys)
    job.heads, job.key_heads, job.row_chunks = heads, key_heads, head_dim // 8
    job.summary_tiles, job.kept_tiles, job.route_queries = call.summary_tiles, call.kept_tiles, call.route_queries
    if call.keep and call.is_sparse:
        job.pinned_queries, job.pinned_keys = Pinned.of(call.query_blocks), Pinned.of(call.key_blocks)
    job.tile_slots, job.tile_bytes = units(job.keys, call.tile_keys, job.summary_tiles), tile_bytes
    return job
