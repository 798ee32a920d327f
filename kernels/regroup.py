"""Orders queries and keys so that each block holds tokens that behave alike. Its mean then stands for it far better.

A token's sketch is its scores against a sample of the other side. The blocks are halved again and again, each run
at the median along its sketches' main direction. Pinned blocks stay as they are.
This is the version in plain torch; csrc/regroup.cu does the same on sketches of bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .blocks import Blocks
from .call import Call
from .operands import key_bias

PROBES, SAMPLE, POWER_STEPS = 64, 256, 4
TOKENS_AT_ONCE = 1 << 19


def attend(call: Call, kernel: Callable[[Call], tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
    """Runs a kernel that cannot follow an order, on reordered copies."""
    query_order, key_order = orders(call)
    mask = None if call.mask is None else call.mask.expand(*call.k.shape[:2], 1, call.k.shape[2])
    out, lse = kernel(
        replace(
            call,
            q=_rows(call.q, query_order),
            k=_rows(call.k, key_order),
            v=_rows(call.v, key_order),
            mask=None if mask is None else mask.gather(3, key_order[:, :, None]),
            regroup=False,
        )
    )
    out = call.new_output().scatter_(2, query_order[..., None].expand_as(out), out)
    return out, None if lse is None else call.new_lse().scatter_(2, query_order, lse)


def orders(call: Call) -> tuple[Tensor, Tensor]:
    """The token at each position, as (batch, heads, tokens), for the queries and for the keys."""
    q, k, bias = call.q, call.k, key_bias(call)
    k = k if bias is None else k.masked_fill((bias == -torch.inf)[..., None], 0)
    group, probe = q.shape[1] // k.shape[1], torch.arange(PROBES, device=q.device)
    query_probes, key_probes = (
        x[:, :, blocks.free_positions(q.device)[_spread(probe, blocks.free_tokens)]].float()
        for x, blocks in ((q, call.query_blocks), (k, call.key_blocks))
    )
    # Keys are probed by every query head that shares them.
    query_probes = query_probes.unflatten(1, (-1, group))[:, :, probe % group, probe]
    # The softmax ignores what a query's scores have in common.
    key_probes = (key_probes - key_probes.mean(2, keepdim=True)).repeat_interleave(group, 1)
    with torch.autocast(q.device.type, enabled=False):
        return _order(q, key_probes, call.query_blocks), _order(k, query_probes, call.key_blocks)


def _order(x: Tensor, probes: Tensor, blocks: Blocks) -> Tensor:
    free = blocks.free_positions(x.device)
    order = torch.arange(blocks.tokens, device=x.device).repeat(*x.shape[:2], 1)
    heads_at_once = max(1, TOKENS_AT_ONCE // (len(x) * blocks.tokens))
    for heads, their_probes, result in zip(*(y.split(heads_at_once, 1) for y in (x, probes, order)), strict=True):
        result[:, :, free] = free[_halved(heads[:, :, free].float() @ their_probes.mT, blocks)]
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
