"""What GPU kernels, ours and torch's, assume about a tensor's memory."""

from __future__ import annotations

import torch
from torch import Tensor


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if every row is contiguous and starts on 16 bytes, and otherwise a copy."""
    *outer, last = tensor.stride()
    size = tensor.element_size()
    if last == 1 and tensor.data_ptr() % 16 == 0 and not any(stride * size % 16 for stride in outer):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
