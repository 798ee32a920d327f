"""Sparse attention on gathered units in fp64, given the choices that a call made. It shares no code with the library.

Tensors are (batch, heads, tokens, head_dim).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .fp64 import BLOCK, Ranges

UNIT = 16
NODE = 256
GROUP = 64
SAMPLE_ROW = 48
CORRECTION_SHARE = 1 / 3
ODD_ROWS = 32


class Choices(NamedTuple):
    """Each field starts with batch and heads, or key heads."""

    query_order: Tensor
    key_order: Tensor
    exact_units: Tensor
    opened_nodes: Tensor
    """A flag for each routed query block and each unit, or each node."""
    loud_tokens: Tensor
    """A flag for each key as it was given. These are in no unit, summary or correction, and every query meets them."""
    probes: Tensor
    """The queries that the summaries are fitted to."""


class Keys(NamedTuple):
    """One head's keys or summaries."""

    k: Tensor
    v: Tensor
    bias: Tensor


def routed_tokens(tokens: int, keep: Ranges) -> int:
    """The positions after these are pinned: the tokens to keep, and so many others that whole nodes are left."""
    kept = len({token for start, stop in keep for token in range(start, min(stop, tokens))})
    return (tokens - kept) // NODE * NODE if kept else tokens


def corrected_tokens(routed_queries: int) -> int:
    """The sample rows and the odd rows fill blocks. Up to a tenth of the groups give up theirs to save one."""
    groups = -(-routed_queries // BLOCK) * BLOCK // GROUP
    excess = (groups + ODD_ROWS) % BLOCK
    return GROUP * (groups - excess if excess <= groups // 10 else groups)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    choices: Choices,
    scale: float | None = None,
    bias: Tensor | None = None,
    keep: Ranges = (),
    blocks: Sequence[int] | None = None,
    query_keep: Ranges | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp in the order of `query_order`: of these query blocks, or of all.

    `bias` is added to every query's scores, and broadcasts to (batch, key heads, keys). `query_keep` replaces `keep`
    for the queries.
    """
    scale = q.shape[3] ** -0.5 if scale is None else scale
    bias = (k.new_zeros(1) if bias is None else bias).double().expand(k.shape[:3])
    blocks = range(-(-q.shape[2] // BLOCK)) if blocks is None else blocks
    routed_queries = routed_tokens(q.shape[2], keep if query_keep is None else query_keep)
    routed_keys = routed_tokens(k.shape[2], keep)
    heads = []
    for at in itertools.product(range(len(q)), range(q.shape[1])):
        key_at = at[0], at[1] * k.shape[1] // q.shape[1]
        is_loud = choices.loud_tokens[key_at]
        loud = _in_order(Keys(k[key_at], v[key_at], bias[key_at]), is_loud.nonzero()[:, 0])
        quiet = Keys(k[key_at], v[key_at], bias[key_at].masked_fill(is_loud, -torch.inf))
        keys = _in_order(quiet, choices.key_order[key_at].long())
        order = choices.query_order[at].long()
        # In self-attention, the query of a hidden key is padding.
        is_padding = bias[key_at][order] == -torch.inf if q.shape[2] == k.shape[2] else order < 0
        probes = choices.probes[key_at].double() * scale
        levels = keys, _summaries(keys, probes, UNIT), _summaries(keys, probes, NODE)
        parts = []
        for block in blocks:
            rows = slice(block * BLOCK, (block + 1) * BLOCK)
            scaled = q[at][order[rows]].double() * scale
            if rows.start >= routed_queries:
                parts.append(_joined(_attend(scaled, keys), _attend(scaled, loud)))
                continue
            met = _met(levels, choices.exact_units[at][block], choices.opened_nodes[at][block], routed_keys)
            out, lse = _attend(scaled, met)
            has_sample = torch.arange(len(out), device=out.device) + rows.start < corrected_tokens(routed_queries)
            out = _corrected(out, scaled, keys, is_padding[rows]).where(has_sample[:, None], out)
            parts.append(_joined((out, lse), _attend(scaled, loud)))
        heads.append([torch.cat(x) for x in zip(*parts, strict=True)])
    out, lse = (torch.stack(x).unflatten(0, q.shape[:2]) for x in zip(*heads, strict=True))
    return out, lse


def _in_order(keys: Keys, order: Tensor) -> Keys:
    """What a hidden key holds is never read."""
    bias = keys.bias[order]
    k, v = (x[order].double().where(bias[:, None] != -torch.inf, 0) for x in keys[:2])
    return Keys(k, v, bias)


def _attend(scaled_q: Tensor, keys: Keys) -> tuple[Tensor, Tensor]:
    scores = scaled_q @ keys.k.T + keys.bias
    return scores.softmax(1).where(keys.bias != -torch.inf, 0) @ keys.v, scores.logsumexp(1)


def _joined(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Attention to all of several sets of keys, from attention to each."""
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    shares = lses.softmax(0).where(lses != -torch.inf, 0)
    return (shares[..., None] * outs).sum(0), lses.logsumexp(0)


def _summaries(keys: Keys, scaled_probes: Tensor, size: int) -> Keys:
    """A run's keys and values, averaged by the mean probe's softmax. The bias makes its log-weight right on average."""
    padding = -len(keys.k) % size
    k, v = (pad(x, (0, 0, 0, padding)).unflatten(0, (-1, size)) for x in keys[:2])
    bias = pad(keys.bias, (0, padding), value=-torch.inf).view(-1, size, 1)
    scores = k @ scaled_probes.T + bias
    shares = scores.mean(2, keepdim=True).softmax(1).where(bias != -torch.inf, 0)
    mean_k, mean_v = (shares * k).sum(1), (shares * v).sum(1)
    return Keys(mean_k, mean_v, (scores.logsumexp(1) - mean_k @ scaled_probes.T).mean(1))


def _met(levels: tuple[Keys, Keys, Keys], exact_units: Tensor, opened_nodes: Tensor, routed_keys: int) -> Keys:
    """Every key once: as itself, in its unit's summary, or in its node's."""
    positions = torch.arange(len(levels[0].k), device=exact_units.device)
    is_exact = exact_units[positions // UNIT] | (positions >= routed_keys)
    is_opened = opened_nodes[positions // NODE] | (positions >= routed_keys)
    taken = is_exact, (is_opened & ~is_exact)[::UNIT], ~is_opened[::NODE]
    parts = ([x[flags] for x in level] for level, flags in zip(levels, taken, strict=True))
    return Keys(*map(torch.cat, zip(*parts, strict=True)))


def _corrected(out: Tensor, scaled_q: Tensor, keys: Keys, is_padding: Tensor) -> Tensor:
    """Takes a part of each sample row's error off its group. Padding never corrects a real row."""
    starts = torch.arange(0, len(out), GROUP, device=out.device)
    samples = (starts + SAMPLE_ROW).clamp(max=len(out) - 1)
    errors = out[samples] - _attend(scaled_q[samples], keys)[0]
    errors[is_padding[samples] & ~is_padding[starts]] = 0
    return out - CORRECTION_SHARE * errors.repeat_interleave(GROUP, 0)[: len(out)]
