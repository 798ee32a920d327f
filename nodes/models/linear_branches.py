"""The linear branches of a checkpoint that was trained with SLA, as they travel with its model."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.call.linear_branch import LinearBranch

ATTACHMENT = "attention_patch_trained"
BLOCK_SIZE = (128, 64)
SPARSITY = 0.9
"""Checkpoints do not record these two. Every published one was trained with them."""


class LinearBranches:
    """Not a module, so ComfyUI neither casts it to fp8 nor offloads it. It is 66 KB a block."""

    def __init__(self, file_name: str, weights: Tensor, biases: Tensor) -> None:
        """Each starts with an axis of blocks."""
        self.file_name, self._stored = file_name, (weights, biases)
        self._on_device: dict[torch.device, list[LinearBranch]] = {}

    def branch(self, block: int, device: torch.device) -> LinearBranch:
        if device not in self._on_device:
            # ComfyUI samples in inference mode, whose tensors a later training run could not use.
            with torch.inference_mode(False):
                weights, biases = (x.to(device, copy=True) for x in self._stored)
                self._on_device[device] = list(map(LinearBranch, weights, biases))
        return self._on_device[device][block]

    def leave_devices(self) -> None:
        self._on_device = {}
