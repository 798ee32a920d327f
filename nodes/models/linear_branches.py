"""The linear branches of a checkpoint that was trained with SLA, as they travel with its model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.call.linear_branch import FEATURE_MAPS, LinearBranch
from ...kernels.call.validate import check_choice

ATTACHMENT = "attention_patch_trained"
LOST = "attention_patch_lost_branches"
"""An attachment too: the warnings about branches that the model could not take."""
TRAINING = "attention_patch_training"
"""And another: the loader's `Training`, for a branch that a LoRA brings later."""
HEAD_DIM = 128
SPARSITY = 0.9
"""Checkpoints do not record it. Every published one was trained with this."""
LOWEST_SPARSITY = 0.85
"""TurboDiffusion also recommends this, as topk 0.15."""
KINDS = ("weight", "bias")
BLOCK_SIZES = {f"{queries}x{keys}": (queries, keys) for queries in (128, 64) for keys in (64, 128)}


class Training(NamedTuple):
    """What a branch's result depends on, beside its weights. The defaults are those of every published checkpoint."""

    sla_block_size: str = "128x64"
    sla_feature_map: str = "softmax"

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Training:
        """A file's metadata has them under these names."""
        found = cls(**{name: metadata[name] for name in cls._fields if name in metadata})
        check_choice("its sla_block_size", found.sla_block_size, tuple(BLOCK_SIZES))
        check_choice("its sla_feature_map", found.sla_feature_map, tuple(FEATURE_MAPS))
        return found


PUBLISHED = Training()


def layer_name(block: int) -> str:
    """TurboDiffusion's, under which we save a branch too."""
    return f"blocks.{block}.self_attn.attn_op.local_attn.proj_l"


def wan_blocks(model: Any) -> int:
    """How many branches a ModelPatcher's model can have. Only a Wan has any."""
    config = getattr(getattr(model.model, "model_config", None), "unet_config", {})
    return config.get("num_layers", 0) if config.get("image_model") == "wan2.1" else 0


class LinearBranches:
    """Not a module, so ComfyUI neither casts it to fp8 nor offloads it. It is 66 KB a block.

    A model's clones share one, so its values never change.
    """

    def __init__(self, file_name: str, weights: Tensor, biases: Tensor, training: Training = PUBLISHED) -> None:
        """Each starts with an axis of blocks."""
        self.file_name, self._stored = file_name, (weights, biases)
        self.training, self.block_size = training, BLOCK_SIZES[training.sla_block_size]
        self._on_device: dict[torch.device, list[LinearBranch]] = {}

    @classmethod
    def zeros(cls, file_name: str, blocks: int, training: Training) -> LinearBranches:
        """What a plain model counts as, because SLA's training starts from these."""
        return cls(file_name, torch.zeros(blocks, HEAD_DIM, HEAD_DIM), torch.zeros(blocks, HEAD_DIM), training)

    def is_zero(self) -> bool:
        return not any(x.any() for x in self._stored)

    def tensor(self, block: int, kind: str) -> Tensor:
        """A copy, in fp32 on the CPU."""
        return self._stored[KINDS.index(kind)][block].clone()

    def replacing(self, block: int, kind: str, x: Tensor) -> LinearBranches:
        stored, index = list(self._stored), KINDS.index(kind)
        stored[index] = stored[index].select_scatter(x, 0, block)
        return LinearBranches(self.file_name, stored[0], stored[1], self.training)

    def state_dict(self, prefix: str, suffixes: tuple[str, str]) -> dict[str, Tensor]:
        """`suffixes` end the keys of a weight and of a bias."""
        return {
            f"{prefix}{layer_name(block)}.{suffix}": self.tensor(block, kind)
            for block in range(len(self._stored[0]))
            for kind, suffix in zip(KINDS, suffixes, strict=True)
        }

    def branch(self, block: int, device: torch.device) -> LinearBranch:
        if device not in self._on_device:
            # ComfyUI samples in inference mode, whose tensors a later training run could not use.
            with torch.inference_mode(False):
                weights, biases = (x.to(device, copy=True) for x in self._stored)
                self._on_device[device] = [
                    LinearBranch(w, b, self.training.sla_feature_map) for w, b in zip(weights, biases, strict=True)
                ]
        return self._on_device[device][block]

    def leave_devices(self) -> None:
        self._on_device = {}
