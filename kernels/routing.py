"""Top-k routing in torch, for every back end but the CUDA kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from .call import Call


def block_means(x: Tensor, size: int) -> Tensor:
    whole, wide = x.shape[2] // size * size, torch.promote_types(x.dtype, torch.float32)
    means = x[:, :, :whole].unflatten(2, (whole // size, size)).mean(3, dtype=wide)
    return torch.cat([means, x[:, :, whole:].mean(2, True, dtype=wide)], 2) if whole < x.shape[2] else means


def top_blocks(
    call: Call, q_means: Tensor, k_means: Tensor, hidden: Tensor | None = None, first_block: int = 0
) -> Tensor:
    """Whether each query block takes each key block: (batch, heads, query blocks, key blocks).

    `hidden` marks the key blocks that are wholly masked. Among equal scores the earlier blocks win.
    """
    # fp64 is out of reach of autocast and TF32, and these are few. MPS has none.
    wide = torch.float32 if q_means.device.type == "mps" else torch.float64
    grouped = q_means.to(wide).reshape(*k_means.shape[:2], -1, k_means.shape[3])
    scores = (grouped @ k_means.to(wide).mT).float()
    scores = -scores if call.scale < 0 else scores
    if hidden is not None:
        scores = scores.masked_fill(hidden[:, :, None], -torch.inf)
    if call.keep:
        scores = scores.masked_fill(call.key_blocks.is_pinned(scores.device), torch.inf)
    best = scores.argsort(dim=3, descending=True, stable=True)[..., : call.kept_tiles]
    kept = torch.zeros_like(scores, dtype=torch.bool).scatter(3, best, True).view(*q_means.shape[:3], -1)
    if call.keep:
        kept |= call.query_blocks.is_pinned(kept.device)[first_block : first_block + kept.shape[2], None]
    return kept
