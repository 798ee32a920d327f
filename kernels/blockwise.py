"""Exact attention in plain torch, a block of queries at a time, for the calls that no fused kernel takes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .call import Call

SCORES_AT_ONCE = 1 << 24


def by_sequence(call: Call, attend_one: Callable[[Call], tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
    out, lse = call.new_output(), call.new_lse()
    for rows, sequence in call.each_sequence():
        out[:, :, rows], sequence_lse = attend_one(sequence)
        if sequence_lse is not None:
            lse[:, :, rows] = sequence_lse
    return out, lse if call.return_lse else None


def attend(call: Call) -> tuple[Tensor, Tensor | None]:
    if call.sequences:
        return by_sequence(call, attend)
    batch, heads, queries, _ = call.q.shape
    key_heads, keys = call.k.shape[1:3]
    out = call.new_output().zero_()
    lse = call.new_lse().fill_(-torch.inf)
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
    if call.mask is not None:
        mask = call.mask.expand(-1, -1, call.q.shape[2], -1)[:, :, rows]
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    hidden = hidden_keys(call, rows)
    return scores if hidden is None else scores.masked_fill(hidden, -torch.inf)


def hidden_keys(call: Call, rows: slice) -> Tensor | None:
    """What the causal mask and the block mask hide from these queries, with four axes."""
    query = torch.arange(rows.start, rows.stop, device=call.q.device)
    key = torch.arange(call.k.shape[2], device=call.q.device)
    future = (key > query[:, None])[None, None] if call.causal else None
    if call.block_mask is None:
        return future
    # An axis of size 1 is broadcast.
    block_row = (query // call.block_size[0]).clamp(max=call.block_mask.shape[2] - 1)
    block_column = (key // call.block_size[1]).clamp(max=call.block_mask.shape[3] - 1)
    hidden = call.block_mask[:, :, block_row][..., block_column] == 0
    return hidden if future is None else hidden | future
