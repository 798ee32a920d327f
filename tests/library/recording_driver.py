"""Stands in for the CUDA driver and the card, so that the launchers run on CPU tensors.

It checks each launch's pointers against the sizes that csrc/ documents, worked out here a second time.
"""

import contextlib
import ctypes
import itertools
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from attention_patch.kernels import dispatch
from attention_patch.kernels.backends.cuda import backend, head_groups, linear, regroup, tiles
from attention_patch.kernels.backends.cuda.jit import driver, programs
from attention_patch.kernels.backends.cuda.params import (
    KvSumsParams,
    MaskParams,
    MergeParams,
    Params,
    RegroupParams,
    SparseParams,
    View,
)
from attention_patch.kernels.backends.cuda.sparse import launcher, sizes
from attention_patch.kernels.call.tokens import ceil_div
from attention_patch.kernels.cards import Card
from attention_patch.kernels.planner import machine

CARD = Card("Recorded", 90, 12)
"""So few multiprocessors that a small call has more work than they take at once."""
STREAM = 77
SAMPLE_PASS = 0


class Launch(NamedTuple):
    config: Any
    kernel: str
    ctas: int
    threads: int
    smem_bytes: int
    params: ctypes.Structure


class RecordingDriver(TorchFunctionMode):
    """While it is entered, it knows every tensor that torch makes."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.launches = []
        self.peak_bytes = 0
        self._storages = []
        self._is_on_device = False
        monkeypatch.setattr(programs, "module", self._module)
        monkeypatch.setattr(driver, "on_device", self._on_device)
        monkeypatch.setattr(driver, "current_stream", lambda _: STREAM)
        monkeypatch.setattr(machine, "nvrtc_version", lambda: (13, 0))
        monkeypatch.setattr(machine, "triton_version", lambda: None)
        for module in (backend, head_groups, launcher, linear, regroup, sizes, tiles, machine, dispatch):
            monkeypatch.setattr(module, "card_of", lambda _: CARD)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self._storages.append((StorageWeakRef(storage), storage.data_ptr(), storage.nbytes()))
        return result

    @property
    def grids(self):
        return [(launch.kernel, launch.ctas, launch.threads) for launch in self.launches]

    @property
    def programs(self):
        return {(launch.config, launch.kernel) for launch in self.launches}

    def of(self, *kernels):
        return [launch for launch in self.launches if launch.kernel in kernels]

    @contextlib.contextmanager
    def _on_device(self, _index):
        before, self._is_on_device = self._is_on_device, True
        try:
            yield
        finally:
            self._is_on_device = before

    def _module(self, config, _index):
        assert self._is_on_device
        return _Module(self, config)

    def record(self, launch, stream):
        assert self._is_on_device and stream == STREAM
        assert launch.ctas > 0 and launch.smem_bytes <= launch.config.kernels[launch.kernel]
        live = {(start, start + size) for ref, start, size in self._storages if not ref.expired()}
        self.peak_bytes = max(self.peak_bytes, sum(stop - start for start, stop in live))
        spans = _spans(launch)
        for name, (start, stop) in spans.items():
            assert any(low <= start < stop <= high for low, high in live), f"{launch.kernel}: {name} is in no tensor"
        # This also shows a tensor that was freed early, and whose memory another has taken.
        for (first, a), (second, b) in itertools.combinations(spans.items(), 2):
            is_apart = a[1] <= b[0] or b[1] <= a[0]
            assert is_apart or _may_share(first, second), f"{launch.kernel}: {first} overlaps {second}"
        self.launches.append(launch)


class _Module:
    def __init__(self, recorder, config):
        self._recorder = recorder
        self._config = config

    def launch(self, kernel, params, stream, ctas, threads, smem_bytes=0):
        copy = type(params).from_buffer_copy(params)
        self._recorder.record(Launch(self._config, kernel, ctas, threads, smem_bytes, copy), stream)


def pointers(struct, prefix=""):
    """Each address or view that is set, by the path of its field."""
    found = {}
    for name, kind in struct._fields_:
        value = getattr(struct, name)
        if kind is ctypes.c_void_p or kind is View:
            if value.data if kind is View else value:
                found[prefix + name] = value
        elif isinstance(value, ctypes.Structure):
            found |= pointers(value, f"{prefix}{name}.")
    return found


def _spans(launch):
    """The addresses that the kernel may reach through each pointer."""
    sizes = SIZES[type(launch.params)](launch.params, launch)
    spans = {}
    for name, pointer in pointers(launch.params).items():
        field = name.removeprefix("base.")
        if field in _spent(launch):
            continue
        if isinstance(pointer, View):
            *counts, row_bytes = sizes[field]
            strides = pointer.batch_bytes, pointer.head_bytes, pointer.token_bytes
            size = row_bytes + sum((count - 1) * stride for count, stride in zip(counts, strides, strict=True))
            spans[field] = pointer.data, pointer.data + size
            if field in ("q", "k", "v", "out"):
                assert not any(x % 16 for x in (pointer.data, *strides)), f"{name} has rows that are not aligned"
        else:
            spans[field] = pointer, pointer + sizes[field]
    return spans


def _spent(launch):
    """What the kernel does not read, and may be gone by then."""
    if launch.kernel == "attention_fwd":
        return {"k", "v"} | ({"key_order"} if launch.params.skipped_heads.data else set())
    after_packing = ("sparse_fwd", "select_units", "add_loud_tokens", "measure_error")
    if launch.kernel in after_packing and launch.params.phase != SAMPLE_PASS:
        return {"k", "v", "samples", "partial_rows", "loudness"}
    if launch.kernel in ("pack_nodes", "rank_units", "attend_crowded_heads"):
        return {"partial_rows", "loudness"}
    return {"choose_scales": {"partial_rows"}, "sparse_fwd": {"loudness"}}.get(launch.kernel, set())


def _may_share(first, second):
    shared_by_self_attention = first.removeprefix("queries.") == second.removeprefix("keys.")
    interleaved_inputs = {first, second} <= {"q", "k", "v"}
    reused = (first, second) in (("tile_stats", "tiles"), ("query_order", "key_order"))
    return shared_by_self_attention or interleaved_inputs or reused


def _attention_sizes(params, launch):
    """Bytes for an address; and for a view, its batch, heads, rows and the bytes of a row."""
    config = getattr(launch.config, "tiles", launch.config)
    batch, head_dim, row_bytes = params.queries.count, config.head_dim, 16 * params.row_chunks
    queries, keys = (batch, params.heads, params.queries.tokens), (batch, params.key_heads, params.keys.tokens)
    key_tiles = ceil_div(params.keys.tokens, config.block_n)
    summaries = batch, params.key_heads, key_tiles
    slots = batch * (key_tiles + params.summary_tiles)
    if params.keys.cu_seqlens:
        slots = params.keys.tokens // config.block_n + batch
    assert params.tile_slots == slots
    tiles = params.key_heads * slots
    mask_rows = ceil_div(params.queries.tokens, params.mask_block_m or 1)
    mask_columns = ceil_div(params.keys.tokens, params.mask_block_n or 1)
    query_blocks = batch * params.heads * ceil_div(params.queries.tokens, params.query_block_size or 128)
    list_words = 1 + params.kept_tiles + params.summary_tiles * (1 + config.block_n // 32)
    list_words += bool(params.mask_tiles.data)
    assert params.block_list_words == (list_words if params.block_lists else 0)
    return {
        **dict.fromkeys(("q", "out"), (*queries, row_bytes)),
        **dict.fromkeys(("k", "v"), (*keys, row_bytes)),
        **dict.fromkeys(("lse", "query_order"), (*queries, 4)),
        **dict.fromkeys(("key_bias", "key_order"), (*keys, 4)),
        **dict.fromkeys(("k_summaries", "v_summaries"), (*summaries, 2 * head_dim)),
        **dict.fromkeys(("queries.cu_seqlens", "keys.cu_seqlens"), 4 * (batch + 1)),
        "summary_bias": (*summaries, 4),
        "skipped_heads": (batch, params.heads, 1, 4),
        "block_mask": (batch, params.heads, mask_rows, mask_columns),
        "mask_tiles": (batch, params.heads, mask_rows, mask_columns * 128 * config.block_n * 2),
        "linear.means": (batch, params.key_heads, head_dim, 2 * head_dim),
        "linear.k_sums": (batch, params.key_heads, head_dim, 4),
        "linear.bias": 4 * head_dim,
        "tile_stats": tiles * 5 * head_dim * 4,
        "channel_stats": batch * params.key_heads * (14 * head_dim + 16),
        "block_lists": query_blocks * list_words * 4,
        "tiles": tiles * params.tile_bytes,
        "v_rounding_error": tiles * head_dim * 4,
    }


def _row_bytes(launch):
    """Of an AttentionRow."""
    return 4 * getattr(launch.config, "tiles", launch.config).head_dim + 16


def _head_sample_bytes(head_dim):
    projection = 17 * 2 * head_dim + 80
    return 2 * projection + 17 * 2 * head_dim + 16


def _sparse_sizes(params, launch):
    base, head_dim = params.base, launch.config.tiles.head_dim
    batch = base.queries.count
    heads, key_heads = batch * base.heads, batch * base.key_heads
    blocks, groups = heads * params.routed_blocks, heads * params.routed_blocks * 2
    assert params.nodes == ceil_div(base.keys.tokens, 256)
    assert base.tile_slots * 8 >= batch * (17 * params.nodes + ceil_div(params.nodes, 16))
    assert (params.exact_splits - 1) * params.exact_split_keys < base.keys.tokens
    assert params.exact_splits * params.exact_split_keys >= base.keys.tokens
    assert params.sample_splits * params.sample_split_tiles * 128 >= base.keys.tokens
    # A block takes at most a tile more than its limit, and then pads its list to whole tiles.
    pinned_units = max(0, ceil_div(base.keys.tokens, 16) - 16 * params.routed_nodes)
    others = pinned_units + params.routed_nodes + ceil_div(params.routed_nodes, 16)
    assert params.list_words >= 2 + ceil_div(params.max_block_units + 8 + others, 8) * 8
    assert base.tile_slots * base.tile_bytes * base.key_heads >= heads * base.queries.tokens * (2 * head_dim + 4)
    exact_rows, sample_rows = heads * params.num_exact_rows, heads * (params.sampled_groups + 32)
    parts = (
        exact_rows * params.exact_splits if launch.kernel == "attend_exact_rows" else sample_rows * params.sample_splits
    )
    return _attention_sizes(base, launch) | {
        "queries.order": (batch, base.heads, base.queries.tokens, 4),
        "queries.visible": (batch, base.heads, 1, 4),
        "samples": key_heads * _head_sample_bytes(head_dim),
        "partial_rows": parts * _row_bytes(launch),
        "exact_rows": exact_rows * _row_bytes(launch),
        "sample_rows": sample_rows * _row_bytes(launch),
        "ranges": key_heads * params.exact_splits * 8 * head_dim,
        "loudness": key_heads * base.keys.tokens * 4,
        "loud_tokens": key_heads * (16 + 64 * (8 + 4 * head_dim)),
        "unit_factors": key_heads * params.nodes * 16 * 4,
        "unit_merits": blocks * params.routed_nodes * 16,
        "node_merits": blocks * params.routed_nodes,
        "merit_histograms": heads * 2 * 128 * 4,
        "lists": blocks * params.list_words * 4,
        "sample_errors": groups * 8,
        "head_shares": (batch, base.heads, 1, 4),
        "states": heads * 24,
        "sketches": key_heads * base.keys.tokens * 32,
        "odd_rows": heads * 32 * 8,
        "work_counters": 4 * (params.launch + 1),
    }


def _mask_sizes(params, launch):
    m_blocks, tiles = ceil_div(params.queries, 128), ceil_div(params.keys, launch.config.block_n)
    heads = launch.ctas // (params.heads * m_blocks * tiles), params.heads
    return {
        "mask": (*heads, params.queries, params.keys * params.key_bytes),
        "row_shifts": (*heads, params.queries, 4),
        "tile_kinds": (*heads, m_blocks, tiles),
        "mask_tiles": (*heads, m_blocks, tiles * 128 * launch.config.block_n * 2),
        "key_bias": (heads[0], params.heads // params.heads_per_key_head, params.keys, 4),
    }


def _merge_sizes(params, launch):
    merged = params.rows * _row_bytes(launch)
    return {"merged_rows": merged, "partial_rows": merged * params.splits}


def _regroup_sizes(params, launch):
    queries = params.batches, params.heads, params.queries.count
    keys = params.batches, params.key_heads, params.keys.count
    _, heads, count = ordered = keys if params.sorts_keys else queries
    tokens = params.batches * heads * count
    return {
        "q": (*queries, 16 * params.row_chunks),
        **dict.fromkeys(("k", "v"), (*keys, 16 * params.row_chunks)),
        "queries.order": (*queries, 4),
        "keys.order": (*keys, 4),
        "queries.visible": (*queries[:2], 1, 4),
        "keys.visible": (*keys[:2], 1, 4),
        "order": (*ordered, 4),
        "samples": params.batches * params.key_heads * _head_sample_bytes(launch.config.head_dim),
        "sketches": 32 * tokens,
        "binned": 8 * tokens,
        "histograms": 1024 * (launch.ctas if params.parts > 1 and launch.kernel == "split_long_runs" else 1),
    }


def _kv_sums_sizes(params, launch):
    head_dim = launch.config.head_dim
    heads = launch.ctas // (params.splits if launch.kernel == "linear_kv_sums" else head_dim // 8)
    return {
        **dict.fromkeys(("k", "v"), (heads // params.heads, params.heads, params.tokens, 16 * params.row_chunks)),
        "weight": 4 * params.channels**2,
        "bias": 4 * params.channels,
        "kv_sums": 4 * heads * params.splits * head_dim**2,
        "k_sums": 4 * heads * params.splits * head_dim,
        "means": 2 * heads * head_dim**2,
        "k_totals": 4 * heads * head_dim,
        "padded_bias": 4 * head_dim,
    }


SIZES = {
    Params: _attention_sizes,
    SparseParams: _sparse_sizes,
    MaskParams: _mask_sizes,
    MergeParams: _merge_sizes,
    RegroupParams: _regroup_sizes,
    KvSumsParams: _kv_sums_sizes,
}
