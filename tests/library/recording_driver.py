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
from attention_patch.kernels.backends.cuda import backend, head_groups, linear
from attention_patch.kernels.backends.cuda.jit import driver, programs
from attention_patch.kernels.backends.cuda.params import KvSumsParams, Params, RegroupParams, View
from attention_patch.kernels.call.blocks import ceil_div
from attention_patch.kernels.cards import Card
from attention_patch.kernels.planner import machine

CARD = Card("Recorded", 90, 12)
"""So few multiprocessors that a small call has more work than they take at once."""
STREAM = 77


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
        self._storages = []
        self._is_on_device = False
        monkeypatch.setattr(programs, "module", self._module)
        monkeypatch.setattr(driver, "on_device", self._on_device)
        monkeypatch.setattr(driver, "current_stream", lambda _: STREAM)
        monkeypatch.setattr(machine, "nvrtc_version", lambda: (13, 0))
        monkeypatch.setattr(machine, "triton_version", lambda: None)
        for module in (backend, head_groups, linear, machine, dispatch):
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
        live = [(start, start + size) for ref, start, size in self._storages if not ref.expired()]
        spans = _spans(launch)
        for name, (start, stop) in spans.items():
            assert any(low <= start < stop <= high for low, high in live), f"{launch.kernel}: {name} is in no tensor"
        # This also shows a tensor that was freed early, and whose memory another has taken.
        for (first, a), (second, b) in itertools.combinations(spans.items(), 2):
            is_apart = a[1] <= b[0] or b[1] <= a[0]
            assert is_apart or _may_share(launch.params, first, second), f"{launch.kernel}: {first} overlaps {second}"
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
        elif name == "operands":
            found |= pointers(value[0], "queries.") | pointers(value[1], "keys.")
    return found


def _spans(launch):
    """The addresses that the kernel may reach through each pointer."""
    sizes_of = {Params: _attention_sizes, RegroupParams: _regroup_sizes, KvSumsParams: _kv_sums_sizes}
    sizes = sizes_of[type(launch.params)](launch.params, launch)
    spans = {}
    for name, pointer in pointers(launch.params).items():
        # They may be gone by then: the attention kernel reads only the packed tiles.
        if launch.kernel == "attention_fwd" and name in ("k", "v"):
            continue
        if isinstance(pointer, View):
            *counts, row_bytes = sizes[name]
            strides = pointer.batch_bytes, pointer.head_bytes, pointer.token_bytes
            size = row_bytes + sum((count - 1) * stride for count, stride in zip(counts, strides, strict=True))
            spans[name] = pointer.data, pointer.data + size
            if name in ("q", "k", "v", "out", "queries.x", "keys.x"):
                assert not any(x % 16 for x in (pointer.data, *strides)), f"{name} has rows that are not aligned"
        else:
            spans[name] = pointer, pointer + sizes[name]
    return spans


def _may_share(params, first, second):
    if isinstance(params, RegroupParams):
        return params.shared_order and (first.removeprefix("queries.") == second.removeprefix("keys."))
    interleaved_inputs = {first, second} <= {"q", "k", "v"}
    return interleaved_inputs or (first, second) in (("tile_stats", "tiles"), ("query_order", "key_order"))


def _attention_sizes(params, launch):
    """Bytes for an address; and for a view, its batch, heads, rows and the bytes of a row."""
    config = launch.config.tiles if launch.kernel == "attention_fwd" else launch.config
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
    query_blocks = batch * params.heads * ceil_div(params.queries.tokens, params.query_block_size)
    list_words = 1 + params.kept_tiles + params.summary_tiles * (1 + config.block_n // 32)
    assert params.block_list_words == (list_words if params.block_lists else 0)
    return {
        **dict.fromkeys(("q", "out"), (*queries, row_bytes)),
        **dict.fromkeys(("k", "v"), (*keys, row_bytes)),
        **dict.fromkeys(("lse", "query_order"), (*queries, 4)),
        **dict.fromkeys(("key_bias", "key_order", "key_weights"), (*keys, 4)),
        **dict.fromkeys(("k_summaries", "v_summaries"), (*summaries, 2 * head_dim)),
        **dict.fromkeys(("queries.cu_seqlens", "keys.cu_seqlens"), 4 * (batch + 1)),
        "summary_bias": (*summaries, 4),
        "block_mask": (batch, params.heads, mask_rows, mask_columns),
        "linear.means": (batch, params.key_heads, head_dim, 2 * head_dim),
        "linear.k_sums": (batch, params.key_heads, head_dim, 4),
        "linear.bias": 4 * head_dim,
        "tile_stats": tiles * 5 * head_dim * 4,
        "channel_stats": batch * params.key_heads * (14 * head_dim + 16),
        "block_lists": query_blocks * list_words * 4,
        "tiles": tiles * params.tile_bytes,
        "v_rounding_error": tiles * head_dim * 4,
    }


def _regroup_sizes(params, _launch):
    keys = params.operands[1]
    key_heads = params.batches * keys.heads
    sizes = {
        **dict.fromkeys(("mean_scores", "key_weights"), 4 * key_heads * keys.tokens),
        "sketch_scales": 4 * key_heads,
        "summary_bias": 4 * key_heads * ceil_div(keys.tokens, keys.block_size),
    }
    for name, operand in zip(("queries", "keys"), params.operands, strict=True):
        rows = params.batches, operand.heads, operand.tokens
        tokens = params.batches * operand.heads * operand.tokens
        sizes[f"{name}.x"] = *rows, 16 * params.row_chunks
        sizes[f"{name}.bias"] = *rows, 4
        sizes[f"{name}.sketches"] = 64 * tokens
        sizes[f"{name}.orders"] = 2 * 4 * tokens
        sizes[f"{name}.bins"] = 2 * tokens
    return sizes


def _kv_sums_sizes(params, launch):
    ctas, config = launch.ctas, launch.config
    rows = ctas // (params.heads * params.splits), params.heads, params.tokens, 16 * params.row_chunks
    return {"k": rows, "v": rows, "kv_sums": 4 * ctas * config.head_dim**2, "k_sums": 4 * ctas * config.head_dim}
