"""The arguments of ComfyUI's attention functions, after q, k and v."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

QKV = tuple[Tensor, Tensor, Tensor]


class AttentionArgs:
    def __init__(
        self,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> None:
        self.heads = heads
        # A mask of three axes starts with the batch, not the heads.
        self.mask = mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask
        self.scale: float | None = kwargs.get("scale")
        self.options: dict[str, Any] = kwargs.get("transformer_options") or {}
        self.wants_exact = attn_precision == torch.float32 or kwargs.get("low_precision_attention") is False
        self.keywords = {
            "mask": mask,
            "attn_precision": attn_precision,
            "skip_reshape": skip_reshape,
            "skip_output_reshape": skip_output_reshape,
            **kwargs,
        }
        """All of them, to be passed on with a declined call."""

    def split_heads(self, q: Tensor, k: Tensor, v: Tensor) -> QKV:
        """With grouped queries, K and V have fewer heads of the same size."""
        if self.keywords["skip_reshape"]:
            return q, k, v
        sizes = -1, q.shape[-1] // self.heads
        # The method of the same name goes through Python first.
        return (
            torch.unflatten(q, -1, sizes).transpose(1, 2),
            torch.unflatten(k, -1, sizes).transpose(1, 2),
            torch.unflatten(v, -1, sizes).transpose(1, 2),
        )

    def merge_heads(self, out: Tensor) -> Tensor:
        return out if self.keywords["skip_output_reshape"] else out.transpose(1, 2).flatten(2)
