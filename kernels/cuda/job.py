"""Each kernel's one argument, field for field as in csrc/."""

from __future__ import annotations

import ctypes

from torch import Tensor

from ..blocks import MAX_PINNED_RANGES, Blocks


def channels_bytes(head_dim: int) -> int:
    return head_dim * (2 + 3 * 4) + 16


class View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((f"{axis}_bytes", ctypes.c_int64) for axis in ("batch", "head", "token")))

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        """An axis of size 1 is broadcast, which also makes sequences that lie end to end one batch."""
        size, shape, stride = tensor.element_size(), tensor.shape, tensor.stride()
        batch, head, token = stride[0] * (shape[0] > 1), stride[1] * (shape[1] > 1), stride[2] * (shape[2] > 1)
        return cls(tensor.data_ptr(), size * batch, size * head, size * token)


class Sequences(ctypes.Structure):
    _fields_ = (("starts", ctypes.c_void_p), ("count", ctypes.c_int), ("tokens", ctypes.c_int))


class Pinned(ctypes.Structure):
    _fields_ = (("ranges", ctypes.c_int), ("total", ctypes.c_int), ("range", ctypes.c_int * 2 * MAX_PINNED_RANGES))

    @classmethod
    def of(cls, blocks: Blocks) -> Pinned:
        return cls(len(blocks.pinned), blocks.pinned_count, blocks.pinned)


class Linear(ctypes.Structure):
    _fields_ = (
        *((name, View) for name in ("means", "totals")),
        ("bias", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("feature_map", "channels")),
    )


class LinearJob(ctypes.Structure):
    _fields_ = (
        *((name, View) for name in ("k", "v")),
        *((name, ctypes.c_void_p) for name in ("sums", "totals")),
        *((name, ctypes.c_int) for name in ("heads", "tokens", "slices", "row_chunks", "feature_map", "channels")),
    )


class Side(ctypes.Structure):
    _fields_ = (
        *((name, View) for name in ("x", "bias")),
        *((name, ctypes.c_void_p) for name in ("sketches", "orders", "bins")),
        ("pinned", Pinned),
        *((name, ctypes.c_int) for name in ("heads", "tokens", "free_tokens", "block_size")),
    )


class RegroupJob(ctypes.Structure):
    _fields_ = (
        ("sides", Side * 2),
        *((name, ctypes.c_void_p) for name in ("leans", "steps", "shares", "summary_bias")),
        *((name, ctypes.c_int) for name in ("batches", "row_chunks", "level", "one_order")),
        ("scale", ctypes.c_float),
    )


class Job(ctypes.Structure):
    _fields_ = (
        *((name, View) for name in ("q", "k", "v", "out", "lse", "key_bias", "block_mask")),
        *(
            (name, View)
            for name in ("k_summaries", "v_summaries", "summary_bias", "query_order", "key_order", "key_shares")
        ),
        ("linear", Linear),
        *((name, Pinned) for name in ("pinned_queries", "pinned_keys")),
        *((name, Sequences) for name in ("queries", "keys")),
        *((name, ctypes.c_void_p) for name in ("statistics", "channels", "routes", "tiles", "residues")),
        *((name, ctypes.c_int) for name in ("heads", "key_heads", "row_chunks")),
        *(
            (name, ctypes.c_int)
            for name in ("tile_slots", "tile_bytes", "summary_tiles", "kept_tiles", "route_queries")
        ),
        *((name, ctypes.c_int) for name in ("route_words", "blocks_per_router", "mask_queries", "mask_keys")),
        ("causal", ctypes.c_int),
        ("scale", ctypes.c_float),
    )
