"""Lays several arrays out in one allocation, which costs the host less than one each."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from ...call.tokens import ceil_div

ALIGNMENT = 256


class Scratch:
    def __init__(self) -> None:
        self.size = 0
        self.offsets: dict[str, int] = {}

    def reserve(self, size: int, *fields: str) -> int:
        """Returns the array's offset. `allocate` points these fields to it."""
        start = self.size
        self.size += ceil_div(size, ALIGNMENT) * ALIGNMENT
        self.offsets.update(dict.fromkeys(fields, start))
        return start

    def allocate(self, params: ctypes.Structure, device: torch.device) -> Tensor:
        """The tensor must live until the last kernel that uses it has been launched."""
        memory = torch.empty(self.size, dtype=torch.uint8, device=device)
        start = memory.data_ptr()
        for field, offset in self.offsets.items():
            setattr(params, field, start + offset)
        return memory
