"""Attention in fp64, straight from its definition and sharing no code with the library: the judge of every output.

Tensors are (batch, heads, tokens, head_dim).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

BLOCK = 128
Ranges = Sequence[tuple[int, int]]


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


def kept_blocks(
    q: Tensor,
    k: Tensor,
    sparsity: float,
    block_size: tuple[int, int] = (BLOCK, BLOCK),
    keep: Ranges = (),
    query_keep: Ranges | None = None,
) -> Tensor:
    """Each query block's best key blocks by their means, beyond those that hold a token of `keep`."""
    q, k, _ = _widen(q, k, k)

    def holds_kept(x: Tensor, size: int, keep: Ranges) -> Tensor:
        flags = torch.zeros(x.shape[2], dtype=torch.bool, device=x.device)
        for start, stop in keep:
            flags[start:stop] = True
        return torch.stack([block.any() for block in flags.split(size)])

    rows = holds_kept(q, block_size[0], keep if query_keep is None else query_keep)
    columns = holds_kept(k, block_size[1], keep)
    scores = (_means(q, block_size[0]) @ _means(k, block_size[1]).mT).masked_fill(columns, -torch.inf)
    best = scores.topk(max(1, math.floor((1 - sparsity) * len(columns) + 1e-6))).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(3, best, True) | columns | rows[:, None]


def _means(x: Tensor, size: int) -> Tensor:
    return torch.stack([block.mean(2) for block in x.split(size, 2)], 2)


def _summary(k: Tensor, v: Tensor, probes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One token for a block. With probes of zero, that is its mean key, its mean value and the log of its size."""
    scores = probes @ k.mT * k.shape[3] ** -0.5
    shares = scores.mean(2, keepdim=True).softmax(3)
    return shares @ k, shares @ v, (scores.logsumexp(3, keepdim=True) - scores @ shares.mT).mean(2, keepdim=True)


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sparsity: float,
    skipped: str,
    block_size: tuple[int, int] = (BLOCK, BLOCK),
    keep: Ranges = (),
    probes: Tensor | None = None,
    query_keep: Ranges | None = None,
) -> Tensor:
    """Top-k block attention. Without `keep`, `q` may be any run of rows that starts and ends on a block.

    `probes` are the queries that regrouping fits its summaries to. `query_keep` replaces `keep` for the queries, where
    regrouping has moved those to other positions than the keys.
    """
    q, k, v = _widen(q, k, v)
    rows, columns = block_size
    kept = kept_blocks(q, k, sparsity, block_size, keep, query_keep).repeat_interleave(rows, 2)[:, :, : q.shape[2]]
    bias = kept.repeat_interleave(columns, 3)[..., : k.shape[2]].double().log()
    if skipped == "summarize":
        probes = q[:, :, :1] * 0 if probes is None else _widen(q, probes, probes)[1]
        summaries = [_summary(*block, probes) for block in zip(k.split(columns, 2), v.split(columns, 2), strict=True)]
        keys, values, log_sizes = (torch.cat(parts, 2) for parts in zip(*summaries, strict=True))
        bias = torch.cat([bias, log_sizes.mT + (~kept).double().log()], 3)
        k, v = torch.cat([k, keys], 2), torch.cat([v, values], 2)
    return attention(q, k, v, bias=bias)


def sparse_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weight: Tensor,
    bias: Tensor,
    topk: float,
    block_size: tuple[int, int],
    feature_map: str = "softmax",
    keep: Ranges = (),
) -> Tensor:
    """SLA, with its linear branch written out as a weight for every pair of tokens."""
    q, k, v = _widen(q, k, v)
    phi = {"softmax": lambda x: x.softmax(-1), "elu": lambda x: torch.nn.functional.elu(x) + 1, "relu": torch.relu}
    weights = phi[feature_map](q) @ phi[feature_map](k).mT
    linear = weights @ v / (weights.sum(-1, keepdim=True) + 1e-5)
    return sparse_attention(q, k, v, 1 - topk, "drop", block_size, keep) + linear @ weight.double().T + bias.double()


def rows_in_order(x: Tensor, order: Tensor) -> Tensor:
    """`order` is (batch, heads, positions)."""
    return x.take_along_dim(order.long()[..., None], 2)


def error(out: Tensor, exact: Tensor) -> float:
    """norm(out - exact) / norm(exact). NaN if the output is not finite, so that it passes no bound."""
    return float((out.double() - exact).norm() / exact.norm())


def worst_row_error(out: Tensor, exact: Tensor) -> float:
    return float(((out.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max())
