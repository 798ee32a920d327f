"""Each kernel's one argument, field for field as in csrc/, where the fields are explained."""

from __future__ import annotations

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

from torch import Tensor

from ...call.blocks import MAX_PINNED_RANGES, Blocks, ceil_div
from ...call.spec import CallSpec


def channel_stats_bytes(head_dim: int) -> int:
    return head_dim * (2 + 3 * 4) + 16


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
    def of(cls, spec: CallSpec, tokens: int) -> Sequences:
        """Each call sets `cu_seqlens`."""
        return cls(None, spec.sequences.batch if spec.sequences else spec.q.shape[0], tokens)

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
        *_fields(View, "q", "k", "v", "out", "lse", "key_bias", "block_mask"),
        *_fields(View, "k_summaries", "v_summaries", "summary_bias", "query_order", "key_order", "key_weights"),
        ("linear", LinearParams),
        *_fields(Pinned, "pinned_queries", "pinned_keys"),
        *_fields(Sequences, "queries", "keys"),
        *_fields(c_void_p, "tile_stats", "channel_stats", "block_lists", "tiles", "v_rounding_error"),
        *_fields(c_int, "heads", "key_heads", "row_chunks", "tile_slots", "tile_bytes", "summary_tiles", "kept_tiles"),
        *_fields(c_int, "query_block_size", "block_list_words", "query_blocks_per_cta", "mask_block_m", "mask_block_n"),
        ("causal", c_int),
        ("scale", c_float),
    )


class KvSumsParams(ctypes.Structure):
    _fields_ = (
        *_fields(View, "k", "v"),
        *_fields(c_void_p, "kv_sums", "k_sums"),
        *_fields(c_int, "heads", "tokens", "splits", "row_chunks", "feature_map", "channels"),
    )


class RegroupOperand(ctypes.Structure):
    _fields_ = (
        *_fields(View, "x", "bias"),
        *_fields(c_void_p, "sketches", "orders", "bins"),
        ("pinned", Pinned),
        *_fields(c_int, "heads", "tokens", "free_tokens", "block_size"),
    )


class RegroupParams(ctypes.Structure):
    _fields_ = (
        ("operands", RegroupOperand * 2),
        *_fields(c_void_p, "mean_scores", "sketch_scales", "key_weights", "summary_bias"),
        *_fields(c_int, "batches", "row_chunks", "level", "shared_order"),
        ("scale", c_float),
    )
