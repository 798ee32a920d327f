"""Exact attention in plain torch, a block of queries at a time, for the calls that no fused kernel takes."""

from __future__ import annotations

import torch
from torch import Tensor

from .call import Call

SCORES_AT_ONCE = 1 << 24


def attend(call: Call) -> tuple[Tensor, Tensor | None]:
    batch, heads, queries, _ = call.q.shape
    key_heads, keys = call.k.shape[1:3]
    out = call.new_output().zero_()
    lse = torch.full((batch, heads, queries), -torch.inf, dtype=torch.float32, device=out.device)
    if 0 in (lse.numel(), keys):
        return out, lse if call.return_lse else None

    wide = torch.promote_types(call.q.dtype, torch.float32)
    k, v = call.k.to(wide), call.v.to(wide)
    rows_at_once = max(1, SCORES_AT_ONCE // (batch * heads * keys))
    with torch.autocast(out.device.type, enabled=False):
        for start in range(0, queries, rows_at_once):
            rows = slice(start, min(start + rows_at_once, queries))
            count = rows.stop - start
            # The query heads that share a key head become more rows of it.
            grouped = (batch, key_heads, heads // key_heads * count)
            q = call.q[:, :, rows].to(wide).reshape(*grouped, k.shape[3])
            scores = _masked(call, (q @ k.mT).view(batch, heads, count, keys) * call.scale, rows)
            blind = (scores == -torch.inf).all(-1, keepdim=True)
            scores = scores.masked_fill(blind, 0)
            weights = scores.softmax(-1).masked_fill(blind, 0)
            out[:, :, rows] = (weights.reshape(*grouped, keys) @ v).view(batch, heads, count, v.shape[3])
            if call.return_lse:
                lse[:, :, rows] = scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)
    return out, lse if call.return_lse else None


def _masked(call: Call, scores: Tensor, rows: slice) -> Tensor:
    query = torch.arange(rows.start, rows.stop, device=scores.device)
    key = torch.arange(scores.shape[3], device=scores.device)
    if call.mask is not None:
        mask = call.mask.expand(-1, -1, call.q.shape[2], -1)[:, :, rows]
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    if call.block_mask is not None:
        # An axis of size 1 is broadcast.
        block_row = (query // call.block_size[0]).clamp(max=call.block_mask.shape[2] - 1)
        block_column = (key // call.block_size[1]).clamp(max=call.block_mask.shape[3] - 1)
        scores = scores.masked_fill(call.block_mask[:, :, block_row][..., block_column] == 0, -torch.inf)
    if call.causal:
        scores = scores.masked_fill(key > query[:, None], -torch.inf)
    return scores
