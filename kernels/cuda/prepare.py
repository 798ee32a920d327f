"""Launches everything that comes before an attention kernel: measure, route, pack."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import TILE, Call, ceil_div
from ..memory import with_aligned_rows
from .driver import Module
from .job import Job, View, channels_bytes, tile_bytes
from .variants import ROUTER_SHARED_BYTES

THREADS = 256
WARPS = THREADS // 32


def prepare(call: Call, kernels: Module, stream: int) -> tuple[Job, list[Tensor]]:
    """The job, but for its output, and the tensors to hold until its attention kernel has been launched."""
    q, k, v = held = [with_aligned_rows(x) for x in (call.q, call.k, call.v)]
    batch, heads, queries, head_dim = q.shape
    key_heads, keys = k.shape[1:3]
    slots, key_tiles = batch * key_heads, call.key_tiles
    job = Job(View.of(q), View.of(k), View.of(v), scale=call.scale)
    job.batch, job.heads, job.key_heads, job.queries, job.keys = batch, heads, key_heads, queries, keys
    job.key_tiles, job.summary_tiles, job.kept_tiles = key_tiles, call.summary_tiles, call.kept_tiles

    def scratch(size: int) -> int:
        held.append(torch.empty(size, dtype=torch.uint8, device=q.device))
        return held[-1].data_ptr()

    def launch(name: str, blocks: int, shared_bytes: int = 0) -> None:
        kernels.launch(name, job, stream, blocks, THREADS, shared_bytes)

    if job.summary_tiles:
        held += (k.new_empty(batch, key_heads, key_tiles, head_dim) for _ in range(2))
        job.k_summaries, job.v_summaries = map(View.of, held[-2:])
    job.channels = scratch(slots * channels_bytes(head_dim))
    job.tiles = scratch(slots * (key_tiles + job.summary_tiles) * tile_bytes(head_dim))
    # The statistics are spent before the first tile is packed, so they borrow the tiles' memory.
    job.statistics = job.tiles
    job.residues = scratch(slots * head_dim * key_tiles * 4)

    launch("measure_tiles", slots * key_tiles)
    launch("find_centres", slots * head_dim // WARPS)
    if job.kept_tiles < key_tiles:
        query_blocks = ceil_div(queries, TILE)
        # Whole tiles of summaries, because the attention kernel reads a route as their mask.
        job.route_words = ceil_div(key_tiles, TILE) * TILE // 32
        job.routes = scratch(batch * heads * query_blocks * job.route_words * 4)
        job.blocks_per_router = min(WARPS, ROUTER_SHARED_BYTES // (4 * key_tiles))
        routers = batch * heads * ceil_div(query_blocks, job.blocks_per_router)
        launch("choose_routes", routers, job.blocks_per_router * key_tiles * 4)
    launch("pack_tiles", 2 * slots * key_tiles)
    launch("find_offsets", slots * head_dim // WARPS)
    if job.summary_tiles:
        launch("pack_summaries", 2 * slots * job.summary_tiles)
    return job, held
