"""Everything that comes before an attention kernel: regroup, measure, route, pack."""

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
ALIGNMENT = 256


def units(sequences: Sequences, size: int, spare: int = 0) -> int:
    """As Sequences::units in csrc/job.cuh."""
    if sequences.starts:
        return int(sequences.tokens // size + sequences.count)
    return int(sequences.count * (ceil_div(sequences.tokens, size) + spare))


class Preparation:
    """All that follows from a call's shapes and settings. It serves every call that differs only in q, k and v."""

    def __init__(self, call: Call, variant: variants.Attend) -> None:
        self.job, self._tiles, self._scratch_bytes = _job(call, variant.tile_bytes), variant.tiles, 0
        self._kernels = variants.module(variant.tiles, call.q.device.index)
        self._offsets: dict[str, int] = {}
        self._lay_out_scratch(call)
        self._launches = self._list_launches(call)

    def _reserve(self, size: int) -> int:
        start = self._scratch_bytes
        self._scratch_bytes += ceil_div(size, ALIGNMENT) * ALIGNMENT
        return start

    def _lay_out_scratch(self, call: Call) -> None:
        job, offsets, width = self.job, self._offsets, call.width
        key_heads, tiles = job.keys.count * job.key_heads, job.key_heads * job.tile_slots
        # The statistics are spent before the first tile is packed, so they borrow the tiles' memory.
        offsets["tiles"] = offsets["statistics"] = self._reserve(tiles * job.tile_bytes)
        offsets["channels"] = self._reserve(key_heads * channels_bytes(width))
        offsets["residues"] = self._reserve(tiles * width * 4)
        if call.is_routed:
            job.route_words = 1 + call.kept_tiles + call.summary_tiles * (1 + call.tile_keys // 32)
            offsets["routes"] = self._reserve(_query_blocks(job) * job.route_words * 4)
        # Until the scratch space exists, these views hold their offsets in it.
        self._views = ["k_summaries", "v_summaries", "summary_bias"][: 3 - call.regroups] if job.summary_tiles else []
        for name in self._views:
            head_bytes = call.key_tiles * (row_bytes := 4 if name == "summary_bias" else 2 * width)
            start = self._reserve(key_heads * head_bytes)
            setattr(job, name, View(start, job.key_heads * head_bytes, head_bytes, row_bytes))

    def _list_launches(self, call: Call) -> list[tuple[str, int, int, int]]:
        """Each kernel's name, blocks, threads and shared memory."""
        job, threads = self.job, 2 * call.tile_keys
        tiles, key_heads = job.key_heads * job.tile_slots, job.keys.count * job.key_heads
        by_channel = (key_heads * call.width * 32 // threads, threads, 0)
        launches = [("measure_tiles", tiles, threads, 0), ("find_centres", *by_channel)]
        if call.block_mask is not None:
            job.mask_queries, job.mask_keys = call.block_size
            launches.append(("follow_block_mask", ceil_div(_query_blocks(job), ROUTER_WARPS), 32 * ROUTER_WARPS, 0))
        elif call.is_sparse:
            job.blocks_per_router = min(ROUTER_WARPS, ROUTER_SHARED_BYTES // (4 * call.key_tiles))
            routers = job.keys.count * job.heads * ceil_div(call.query_blocks.count, job.blocks_per_router)
            launches.append(("choose_routes", routers, 32 * ROUTER_WARPS, job.blocks_per_router * call.key_tiles * 4))
        launches += [("pack_tiles", 2 * tiles, threads, 0), ("find_offsets", *by_channel)]
        if job.summary_tiles:
            launches.append(("pack_summaries", 2 * key_heads * job.summary_tiles, threads, 0))
        return launches

    def run(self, call: Call, stream: int) -> tuple[Job, list[Tensor]]:
        """The job, but for its outputs, and the tensors to hold until its attention kernel has been launched."""
        job, held, device = Job.from_buffer_copy(self.job), [], call.q.device
        job.q.data, job.k.data, job.v.data = call.q.data_ptr(), call.k.data_ptr(), call.v.data_ptr()

        def view(tensor: Tensor) -> View:
            held.append(tensor)
            return View.of(tensor)

        if (bias := key_bias(call)) is not None:
            job.key_bias = view(bias)
        if call.block_mask is not None:
            columns = ceil_div(job.keys.tokens, job.mask_keys)
            job.block_mask = view(call.block_mask.bool().expand(-1, -1, -1, columns).contiguous())
        # These come first, so that the tiles can take over their scratch space.
        if call.regroups:
            program = variants.module(variants.Regroup.beside(self._tiles), device.index)
            views = (View() if x is None else view(x) for x in regroup.group(call, job.key_bias, program, stream))
            job.query_order, job.key_order, job.key_shares, job.summary_bias = views
        if call.linear:
            program = variants.module(variants.LinearKeys.beside(self._tiles), device.index)
            job.linear, tensors = linear.sum_keys(call, program, stream)
            held += tensors

        held.append(torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device))
        start = held[-1].data_ptr()
        for name, offset in self._offsets.items():
            setattr(job, name, start + offset)
        for name in self._views:
            getattr(job, name).data += start
        for name, blocks, threads, shared_bytes in self._launches:
            self._kernels.launch(name, job, stream, blocks, threads, shared_bytes)
        return job, held


def _query_blocks(job: Job) -> int:
    return int(job.queries.count * job.heads * ceil_div(job.queries.tokens, job.route_queries))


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
