"""Orders tokens so that each block holds some that behave alike, and fits each key block's summary to the queries.

A token's sketch is its scores against a sample of the other side, the probes. The blocks are halved again and again,
each run at the median along its sketches' main direction. Pinned blocks stay as they are. In self-attention, queries
and keys share one order, which also keeps a token near those that it attends to most.

A summary averages its keys and values by the softmax of the probes' mean. Its bias makes its log-weight right on
average over the probes: a plain mean always weighs too little, because exp is convex.

This is the version in plain torch; csrc/regroup/ does the same on sketches of bytes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...call.blocks import BlockLayout, Blocks
from ...call.operands import key_bias
from ...call.spec import CallSpec, Inputs
from ..base import Executable, Grouping, Output, Pending

PROBES, SUMMARY_PROBES, SAMPLE, POWER_STEPS = 64, 32, 256, 4
TOKENS_AT_ONCE = 1 << 19


def has_one_order(spec: CallSpec, layout: BlockLayout) -> bool:
    return layout.queries == layout.keys and spec.q.shape[1] == spec.k.shape[1]


class Regrouped(NamedTuple):
    """Runs an executable that cannot follow an order, on reordered copies."""

    spec: CallSpec
    layout: BlockLayout
    inner: Executable

    @property
    def programs(self) -> frozenset[Hashable]:
        return self.inner.programs

    def prepare(self, inputs: Inputs) -> Pending:
        grouping = group(self.spec, self.layout, inputs)
        return Pending(lambda given: self._attend(given, grouping), inputs, grouping)

    def _attend(self, inputs: Inputs, grouping: Grouping) -> Output:
        query_order, key_order, shares, summary_bias = grouping
        q, k, v = _rows(inputs.q, query_order), _rows(inputs.k, key_order), _rows(inputs.v, key_order)
        mask, summaries = inputs.mask, None
        if mask is not None:
            mask = mask.expand(*k.shape[:2], 1, k.shape[2]).gather(3, key_order[:, :, None])
        if shares is not None and summary_bias is not None:
            weighted = (torch.where(shares[..., None] == 0, 0, x * shares[..., None]) for x in (k, v))
            keys, values = (_in_blocks(x, self.layout.tile_keys).sum(3) for x in weighted)
            summaries = keys, values, summary_bias
        out, lse, backend = self.inner.prepare(Inputs(q, k, v, mask, summaries=summaries)).attend()
        out = inputs.new_output().scatter_(2, query_order[..., None].expand_as(out), out)
        return Output(out, None if lse is None else inputs.new_lse().scatter_(2, query_order, lse), backend)


def query_probes(layout: BlockLayout, inputs: Inputs) -> Tensor:
    """(batch, key heads, PROBES, head_dim). Keys are probed by every query head that shares them."""
    sharing, probe = inputs.q.shape[1] // inputs.k.shape[1], torch.arange(PROBES, device=inputs.q.device)
    return _sample(inputs.q, layout.queries).unflatten(1, (-1, sharing))[:, :, probe % sharing, probe]


def group(spec: CallSpec, layout: BlockLayout, inputs: Inputs) -> Grouping:
    q, k, bias = inputs.q, inputs.k, key_bias(inputs)
    bias = (k.new_zeros(1, dtype=torch.float32) if bias is None else bias).expand(k.shape[:3])
    sharing, parts = q.shape[1] // k.shape[1], []
    probes = query_probes(layout, inputs) * (spec.scale * math.log2(math.e))
    at_once = max(1, TOKENS_AT_ONCE // (len(k) * max(k.shape[2], sharing * q.shape[2])))
    with torch.autocast(q.device.type, enabled=False):
        for first in range(0, k.shape[1], at_once):
            heads = slice(first, first + at_once)
            keys = k[:, heads].float().masked_fill((bias[:, heads] == -torch.inf)[..., None], 0)
            key_probes = _sample(keys, layout.keys).repeat_interleave(sharing, 1)
            query_scores = q[:, first * sharing : heads.stop * sharing].float() @ key_probes.mT
            parts.append(_group_scores(spec, layout, query_scores, keys @ probes[:, heads].mT, bias[:, heads]))
    return Grouping(*(torch.cat(pieces, 1) for pieces in zip(*parts, strict=True)))


def _group_scores(
    spec: CallSpec, layout: BlockLayout, query_scores: Tensor, key_scores: Tensor, bias: Tensor
) -> tuple[Tensor, ...]:
    # The softmax ignores what a query's scores have in common, and a summary takes care of what a key's have.
    sketches = [x - x[..., :SUMMARY_PROBES].mean(3, keepdim=True) for x in (query_scores, key_scores)]
    if has_one_order(spec, layout):
        halves = (x[..., : PROBES // 2] - x[..., : PROBES // 2].mean(2, keepdim=True) for x in sketches)
        both = torch.cat([x / x.norm(dim=(2, 3), keepdim=True).clamp(min=1e-20) for x in halves], 3)
        orders = (_order(both, layout.keys),) * 2
    else:
        orders = _order(sketches[0], layout.queries), _order(sketches[1], layout.keys)
    if not layout.summary_tiles:
        return orders

    scores = _in_blocks(_rows(key_scores[..., :SUMMARY_PROBES], orders[1]), layout.tile_keys)
    bias = _in_blocks(bias.gather(2, orders[1])[..., None], layout.tile_keys, -torch.inf)
    # Scores may be far larger than their differences.
    scores = scores - scores[:, :, :, :1]
    shares = ((scores.mean(4, keepdim=True) + bias) * math.log(2)).softmax(3).where(bias != -torch.inf, 0)
    shortfall = ((scores + bias) * math.log(2)).logsumexp(3) / math.log(2) - (shares * scores).sum(3)
    return *orders, shares.flatten(2)[:, :, : layout.keys.tokens], shortfall.mean(3)


def _in_blocks(x: Tensor, size: int, padding: float = 0) -> Tensor:
    return pad(x, (0, 0, 0, -x.shape[2] % size), value=padding).unflatten(2, (-1, size))


def _sample(x: Tensor, blocks: Blocks) -> Tensor:
    picks = _spread(torch.arange(PROBES, device=x.device), blocks.free_tokens)
    return x[:, :, blocks.free_positions(x.device)[picks]].float()


def _order(sketches: Tensor, blocks: Blocks) -> Tensor:
    free = blocks.free_positions(sketches.device)
    order = torch.arange(blocks.tokens, device=sketches.device).repeat(*sketches.shape[:2], 1)
    order[:, :, free] = free[_halved(sketches[:, :, free], blocks)]
    return order


def _halved(sketches: Tensor, blocks: Blocks) -> Tensor:
    tokens, device = sketches.shape[2], sketches.device
    order = torch.arange(tokens, device=device).expand(sketches.shape[:3])
    block = torch.arange(blocks.free_count, device=device)
    of_token = torch.arange(tokens, device=device) // blocks.size
    # Each block's run, from its first block up to the next run's.
    low, high, run = torch.zeros_like(block), torch.full_like(block, len(block)), torch.zeros_like(block)
    for level in range((len(block) - 1).bit_length()):
        first, end = (block.new_zeros(1 << level).scatter(0, run, bound) * blocks.size for bound in (low, high))
        count = (end.clamp(max=tokens) - first)[:, None]
        picks = first[:, None] + _spread(torch.arange(SAMPLE, device=device), count)
        directions = _main_direction(_rows(sketches, order[:, :, picks.flatten()]).unflatten(2, picks.shape))
        along = (_rows(sketches, order) * directions[:, :, run[of_token]]).sum(3)
        ranked = along.argsort(dim=2, stable=True)
        order = order.gather(2, ranked.gather(2, run[of_token][ranked].argsort(dim=2, stable=True)))
        middle = (low + high) // 2
        later = block >= middle
        low, high, run = middle.where(later, low), high.where(later, middle), 2 * run + later
    return order


def _main_direction(sample: Tensor) -> Tensor:
    sample = sample - sample.mean(-2, keepdim=True)
    direction = sample.take_along_dim(sample.square().sum(-1, keepdim=True).argmax(-2, keepdim=True), -2)
    for _ in range(POWER_STEPS):
        direction = torch.nn.functional.normalize(direction, dim=-1) @ sample.mT @ sample
    return direction[..., 0, :]


def _spread(numbers: Tensor, count: Tensor | int) -> Tensor:
    """A sample of `count` places. Steps of the golden ratio never fall in time with a frame's rows."""
    return numbers * 0x9E3779B9 % 2**32 * count >> 32


def _rows(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(2, order[..., None].expand(-1, -1, -1, x.shape[3]))
