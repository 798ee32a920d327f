"""Exact attention in plain torch, a chunk of queries at a time, for the calls that no fused kernel takes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...call.spec import CallSpec, Inputs, each_sequence
from ..base import Output

NAME = "blockwise"
"""As `Run.backend` gives it."""
SCORES_AT_ONCE = 1 << 24


def by_sequence(attend_one: Callable[[CallSpec, Inputs], Output], spec: CallSpec, inputs: Inputs) -> Output:
    out, lse, names = inputs.new_output(), inputs.new_lse(), set()
    for rows, sequence_spec, sequence_inputs in each_sequence(spec, inputs):
        result = attend_one(sequence_spec, sequence_inputs)
        out[:, :, rows] = result.out
        if result.lse is not None:
            lse[:, :, rows] = result.lse
        names.add(result.backend)
    return Output(out, lse if spec.return_lse else None, " and ".join(sorted(names)) or NAME)


def attend(spec: CallSpec, inputs: Inputs) -> Output:
    if spec.sequences:
        return by_sequence(attend, spec, inputs)
    batch, heads, queries, _ = inputs.q.shape
    key_heads, keys = inputs.k.shape[1:3]
    out = inputs.new_output().zero_()
    lse = inputs.new_lse().fill_(-torch.inf)
    result = Output(out, lse if spec.return_lse else None, NAME)
    if 0 in (lse.numel(), keys):
        return result

    wide = torch.promote_types(inputs.q.dtype, torch.float32)
    k, v = inputs.k.to(wide), inputs.v.to(wide)
    rows_at_once = max(1, SCORES_AT_ONCE // (batch * heads * keys))
    with torch.autocast(out.device.type, enabled=False):
        for start in range(0, queries, rows_at_once):
            rows = slice(start, min(start + rows_at_once, queries))
            count = rows.stop - start
            # The query heads that share a key head become more rows of it.
            grouped = (batch, key_heads, heads // key_heads * count)
            q = inputs.q[:, :, rows].to(wide).reshape(*grouped, k.shape[3])
            scores = _masked(spec, inputs, (q @ k.mT).view(batch, heads, count, keys) * spec.scale, rows)
            blind = (scores == -torch.inf).all(-1, keepdim=True)
            scores = scores.masked_fill(blind, 0)
            weights = scores.softmax(-1).masked_fill(blind, 0)
            out[:, :, rows] = (weights.reshape(*grouped, keys) @ v).view(batch, heads, count, v.shape[3])
            if spec.return_lse:
                lse[:, :, rows] = scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)
    return result


def _masked(spec: CallSpec, inputs: Inputs, scores: Tensor, rows: slice) -> Tensor:
    if inputs.mask is not None:
        mask = inputs.mask.expand(-1, -1, inputs.q.shape[2], -1)[:, :, rows]
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    hidden = hidden_keys(spec, inputs, rows)
    return scores if hidden is None else scores.masked_fill(hidden, -torch.inf)


def hidden_keys(spec: CallSpec, inputs: Inputs, rows: slice) -> Tensor | None:
    """What the causal mask and the block mask hide from these queries, with four axes."""
    query = torch.arange(rows.start, rows.stop, device=inputs.q.device)
    key = torch.arange(inputs.k.shape[2], device=inputs.q.device)
    future = (key > query[:, None])[None, None] if spec.causal else None
    if inputs.block_mask is None:
        return future
    # An axis of size 1 is broadcast.
    block_row = (query // spec.block_size[0]).clamp(max=inputs.block_mask.shape[2] - 1)
    block_column = (key // spec.block_size[1]).clamp(max=inputs.block_mask.shape[3] - 1)
    hidden = inputs.block_mask[:, :, block_row][..., block_column] == 0
    return hidden if future is None else hidden | future
