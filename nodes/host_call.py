"""The arguments of ComfyUI's attention functions, after q, k and v."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class HostCall:
    heads: int
    keywords: dict[str, Any]
    """All of them, to be passed on with a declined call."""

    @classmethod
    def of(
        cls,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> HostCall:
        layout = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
        return cls(heads, {"mask": mask, "attn_precision": attn_precision, **layout, **kwargs})

    @property
    def options(self) -> dict[str, Any]:
        return self.keywords.get("transformer_options") or {}

    @property
    def mask(self) -> Tensor | None:
        """One of three axes starts with the batch, not the heads."""
        mask = self.keywords["mask"]
        return mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask

    @property
    def wants_exact(self) -> bool:
        return self.keywords["attn_precision"] == torch.float32 or self.keywords.get("low_precision_attention") is False

    def split_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With grouped queries, K and V have fewer heads of the same size."""
        if not self.keywords["skip_reshape"]:
            head_dim = q.shape[-1] // self.heads
            q, k, v = (x.unflatten(-1, (x.shape[-1] // head_dim, head_dim)).transpose(1, 2) for x in (q, k, v))
        return q, k, v

    def merge_heads(self, out: Tensor) -> Tensor:
        return out if self.keywords["skip_output_reshape"] else out.transpose(1, 2).flatten(2)
