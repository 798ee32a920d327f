"""Each kernel's one argument, field for field as in csrc/, where the fields are explained."""

from __future__ import annotations

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

from torch import Tensor

from ...call import tokens
from ...call.blocks import MAX_PINNED_RANGES, Blocks
from ...call.spec import CallSpec
from ...call.tokens import ceil_div
from ...call.units import MAX_LOUD_TOKENS
from ..eager.regroup import PROBES


def channel_stats_bytes(head_dim: int) -> int:
    return head_dim * (2 + 3 * 4) + 16


def head_sample_bytes(head_dim: int) -> int:
    return (3 * PROBES + 3) * 2 * head_dim + 8 * PROBES + 48


def attention_row_bytes(head_dim: int) -> int:
    return 4 * head_dim + 16


def value_range_bytes(head_dim: int) -> int:
    return 8 * head_dim


def loud_tokens_bytes(head_dim: int) -> int:
    return 16 + 2 * MAX_LOUD_TOKENS * (8 + 4 * head_dim)


def _fields(kind: type, *names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names)


class View(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "batch_bytes", "head_bytes", "token_bytes"))

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        """An axis of size 1 is broadcast, which also makes sequences that lie end to end one batch."""
        size, shape, stride = tensor.element_size(), tensor.shape, tensor.stride()
        batch, head, token = stride[0] * (shape[0] > 1), stride[1] * (shape[1] > 1), stride[2] * (shape[2] > 1)
        return cls(tensor.data_ptr(), size * batch, size * head, size * token)


class Sequences(ctypes.Structure):
    _fields_ = (("cu_seqlens", c_void_p), *_fields(c_int, "count", "tokens"))

    @classmethod
    def of(cls, spec: CallSpec, length: int) -> Sequences:
        """Each call sets `cu_seqlens`."""
        return cls(None, spec.sequences.batch if spec.sequences else spec.q.shape[0], length)

    def num_blocks(self, spec: CallSpec, size: int, spare: int = 0) -> int:
        if spec.sequences:
            return int(self.tokens // size + self.count)
        return int(self.count * (ceil_div(self.tokens, size) + spare))


class Pinned(ctypes.Structure):
    _fields_ = (*_fields(c_int, "num_ranges", "num_blocks"), ("range", c_int * 2 * MAX_PINNED_RANGES))

    @classmethod
    def of(cls, blocks: Blocks) -> Pinned:
        return cls(len(blocks.pinned), blocks.pinned_count, blocks.pinned)


class LinearParams(ctypes.Structure):
    _fields_ = (*_fields(View, "means", "k_sums"), ("bias", c_void_p), *_fields(c_int, "feature_map", "channels"))


class Params(ctypes.Structure):
    _fields_ = (
        *_fields(View, "q", "k", "v", "out", "lse", "key_bias", "block_mask", "mask_tiles"),
        *_fields(View, "k_summaries", "v_summaries", "summary_bias", "query_order", "key_order", "skipped_heads"),
        ("linear", LinearParams),
        *_fields(Pinned, "pinned_queries", "pinned_keys"),
        *_fields(Sequences, "queries", "keys"),
        *_fields(c_void_p, "tile_stats", "channel_stats", "block_lists", "tiles", "v_rounding_error"),
        *_fields(c_int, "heads", "key_heads", "row_chunks", "tile_slots", "tile_bytes", "summary_tiles", "kept_tiles"),
        *_fields(c_int, "query_block_size", "block_list_words", "query_blocks_per_cta", "mask_block_m", "mask_block_n"),
        ("causal", c_int),
        *_fields(c_float, "scale", "least_range"),
    )

    @classmethod
    def of(cls, spec: CallSpec, tile_keys: int, tile_bytes: int, spare_tiles: int) -> Params:
        """Its sizes. Each call sets its tensors."""
        _, heads, queries, head_dim = spec.q.shape
        _, key_heads, keys, _ = spec.k.shape
        params = cls(
            queries=Sequences.of(spec, queries),
            keys=Sequences.of(spec, keys),
            heads=heads,
            key_heads=key_heads,
            row_chunks=ceil_div(head_dim, 8),
            tile_bytes=tile_bytes,
            summary_tiles=spare_tiles,
            causal=spec.causal,
            scale=spec.scale,
        )
        params.tile_slots = params.keys.num_blocks(spec, tile_keys, spare_tiles)
        return params

    def set_outputs(self, out: Tensor, lse: Tensor | None) -> None:
        self.out = View.of(out)
        if lse is not None:
            self.lse = View.of(lse)


class MaskParams(ctypes.Structure):
    _fields_ = (
        ("mask", View),
        ("key_bytes", c_int64),
        *_fields(View, "row_shifts", "tile_kinds", "mask_tiles", "key_bias"),
        *_fields(c_int, "type", "heads", "heads_per_key_head", "queries", "keys", "causal"),
    )


class KvSumsParams(ctypes.Structure):
    _fields_ = (
        *_fields(View, "k", "v"),
        *_fields(c_void_p, "weight", "bias", "kv_sums", "k_sums", "means", "k_totals", "padded_bias"),
        *_fields(c_int, "heads", "tokens", "splits", "row_chunks", "feature_map", "channels"),
    )


class Tokens(ctypes.Structure):
    _fields_ = (*_fields(View, "order", "visible"), *_fields(c_int, "count", "routed"))

    @classmethod
    def of(cls, side: tokens.Tokens) -> Tokens:
        order, visible = (View() if x is None else View.of(x) for x in (side.order, side.visible))
        return cls(order, visible, side.total, side.routed)


class RegroupParams(ctypes.Structure):
    _fields_ = (
        *_fields(View, "q", "k", "v"),
        *_fields(Tokens, "queries", "keys"),
        ("order", View),
        *_fields(c_void_p, "samples", "sketches", "binned", "histograms"),
        *_fields(c_int, "batches", "heads", "key_heads", "row_chunks"),
        *_fields(c_int, "sorts_queries", "sorts_keys", "level", "parts", "is_binned"),
    )


class SparseParams(ctypes.Structure):
    _fields_ = (
        ("base", Params),
        ("queries", Tokens),
        ("head_shares", View),
        *_fields(c_void_p, "samples", "partial_rows", "exact_rows", "sample_rows", "ranges", "loudness"),
        *_fields(c_void_p, "sketches", "odd_rows"),
        *_fields(c_void_p, "loud_tokens", "unit_factors", "unit_merits", "node_merits", "merit_histograms", "lists"),
        *_fields(c_void_p, "sample_errors", "states", "work_counters"),
        *_fields(c_int, "nodes", "routed_nodes", "routed_blocks", "sampled_groups"),
        *_fields(c_int, "num_exact_rows", "exact_splits", "exact_split_keys"),
        *_fields(c_int, "sample_splits", "sample_split_tiles", "max_block_units", "most_loud_tokens", "list_words"),
        *_fields(c_int, "trial_stride", "shared_order", "phase", "launch", "is_last_round", "returns_lse"),
        *_fields(c_float, "share", "max_error"),
    )


class MergeParams(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "partial_rows", "merged_rows"), *_fields(c_int, "rows", "splits"))
