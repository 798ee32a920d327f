"""The kernels' one argument, field for field as in csrc/job.cuh."""

from __future__ import annotations

import ctypes

from torch import Tensor

from ..call import TILE

CORE_BYTES = 128


def tile_bytes(head_dim: int) -> int:
    return TILE * (2 * head_dim + 8) + CORE_BYTES


def channels_bytes(head_dim: int) -> int:
    return head_dim * (2 + 3 * 4)


class View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((f"{axis}_bytes", ctypes.c_int64) for axis in ("batch", "head", "token")))

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        batch, head, token, _ = tensor.stride()
        return cls(tensor.data_ptr(), 2 * batch, 2 * head, 2 * token)


class Job(ctypes.Structure):
    _fields_ = (
        *((name, View) for name in ("q", "k", "v", "out", "k_summaries", "v_summaries")),
        *((name, ctypes.c_void_p) for name in ("statistics", "channels", "routes", "tiles", "residues")),
        *((name, ctypes.c_int) for name in ("batch", "heads", "key_heads", "queries", "keys")),
        *((name, ctypes.c_int) for name in ("key_tiles", "summary_tiles", "kept_tiles")),
        *((name, ctypes.c_int) for name in ("route_words", "blocks_per_router")),
        ("scale", ctypes.c_float),
    )
