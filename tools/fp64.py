"""Attention in fp64, straight from its definition and sharing no code with the library: the judge of every output.

Tensors are (batch, heads, tokens, head_dim).
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

BLOCK = 128


def _widen(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    return q.double(), k.double().repeat_interleave(group, 1), v.double().repeat_interleave(group, 1)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, bias: Tensor | None = None) -> Tensor:
    """`bias` is added to the scores. A row that it hides wholly gives zeros."""
    q, k, v = _widen(q, k, v)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return (scores if bias is None else scores + bias).softmax(-1).nan_to_num(0) @ v


def lse(q: Tensor, k: Tensor, bias: Tensor | None = None) -> Tensor:
    q, k, _ = _widen(q, k, k)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return (scores if bias is None else scores + bias).logsumexp(-1)


def sparse_attention(q: Tensor, k: Tensor, v: Tensor, sparsity: float, skipped: str) -> Tensor:
    """Top-k block attention. `q` may be any run of rows that starts and ends on a block."""
    q, k, v = _widen(q, k, v)
    q_means, k_means, v_means = (torch.stack([block.mean(2) for block in x.split(BLOCK, 2)], 2) for x in (q, k, v))
    blocks = k_means.shape[2]
    best = (q_means @ k_means.mT).topk(max(1, math.floor((1 - sparsity) * blocks + 1e-6))).indices
    kept = torch.zeros(*best.shape[:3], blocks, dtype=torch.bool, device=q.device).scatter(3, best, True)
    kept = kept.repeat_interleave(BLOCK, 2)[:, :, : q.shape[2]]
    bias = kept.repeat_interleave(BLOCK, 3)[..., : k.shape[2]].double().log()
    if skipped == "summarize":
        sizes = torch.tensor([block.shape[2] for block in k.split(BLOCK, 2)], device=q.device)
        bias = torch.cat([bias, (sizes * ~kept).double().log()], 3)
        k, v = torch.cat([k, k_means], 2), torch.cat([v, v_means], 2)
    return attention(q, k, v, bias=bias)


def error(out: Tensor, exact: Tensor) -> float:
    """norm(out - exact) / norm(exact). NaN if the output is not finite, so that it passes no bound."""
    return float((out.double() - exact).norm() / exact.norm())


def worst_row_error(out: Tensor, exact: Tensor) -> float:
    return float(((out.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max())
