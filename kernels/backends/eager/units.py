"""Sparse attention on gathered units, in plain torch: the `reference` back end's, and the model for csrc/sparse/.

1. Tokens are regrouped, so that 16 adjacent keys, a unit, behave alike, and so do the 128 queries of a block.
2. Each unit gets a fine summary, and each node of 16 units a coarse one.
3. For each block and unit, the error of summarising is predicted. A head's budget goes to the worst: those units are
   exact. The rest of their nodes, and of the next worst, get fine summaries, and all other nodes their coarse one.
4. One row of each 64 also attends to every key. Part of its error is taken off all 64.
5. A few tokens may be too large for the scales that a head's units share. They are added afterwards (loud_tokens.py).
6. A few other rows are computed exactly. With the odd rows, which lie farthest from their centroids, they give the
   head's error. With `max_error`, a head that passes it runs again with a larger budget, and at last with every key.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...call import units as method
from ...call.blocks import BlockLayout
from ...call.operands import key_bias, unshifted_lse
from ...call.spec import CallSpec, Inputs
from ...call.tokens import Tokens, ceil_div
from ...call.units import GROUP_ROWS, QUERY_BLOCK, SAMPLE_ROW, UnitLayout
from ...cards import PV
from ..base import Grouping, Output
from . import regroup, unit_routing
from .unit_packing import PackedUnits


class Finished(NamedTuple):
    output: Output
    grouping: Grouping

    def attend(self) -> Output:
        return self.output


class UnitExecutable(NamedTuple):
    name: str
    spec: CallSpec
    layout: BlockLayout
    pv: PV
    programs: frozenset[Hashable] = frozenset()

    def prepare(self, inputs: Inputs) -> Finished:
        with torch.autocast(inputs.q.device.type, enabled=False):
            return self._attend(inputs)

    def _attend(self, inputs: Inputs) -> Finished:
        spec, layout, units = self.spec, self.layout, self.layout.units
        assert units
        batch, heads = inputs.q.shape[:2]
        sharing = heads // inputs.k.shape[1]
        queries = regroup.arrange(spec, layout, key_bias(inputs))[0]
        exact = ExactRows.of(spec, inputs, queries, method.exact_rows(batch * heads, units.share))
        can_reuse = layout.shares_order and inputs.mask is None
        if can_reuse and inputs.order is not None:
            grouping = regroup.shared_grouping(spec, inputs.order)
        else:
            grouping = regroup.group(spec, layout, inputs, exact.is_local[:, ::sharing])
        ordered = regroup.in_order(inputs, grouping)
        probes = regroup.summary_probes(spec, layout, inputs)
        visible = queries.visible_counts(spec.device).expand(batch, heads, 1)
        exact_positions = grouping.query_order.argsort(2).gather(2, exact.tokens)

        results = []
        is_loud = torch.zeros_like(grouping.key_order, dtype=torch.bool)
        for item, key_head in itertools.product(range(batch), range(inputs.k.shape[1])):
            own = slice(item, item + 1), slice(key_head, key_head + 1)
            mask = None if ordered.mask is None else ordered.mask[own]
            own_inputs = Inputs(ordered.q, ordered.k[own], ordered.v[own], mask)
            packed = PackedUnits(self.pv, spec.scale, own_inputs, probes[own], units.most_loud_tokens)
            # A crowded head keeps no list of loud tokens.
            listed = torch.zeros_like(packed.loud.flags) if packed.loud.is_crowded else packed.loud.flags
            is_loud[item, key_head, grouping.key_order[item, key_head].long()] = listed
            for at in itertools.product([item], range(key_head * sharing, (key_head + 1) * sharing)):
                head = _Head(units, packed, ordered.q[at], int(visible[at]), layout.shares_order)
                given = None if inputs.head_shares is None else inputs.head_shares[at]
                share = units.share_for(inputs.share)
                results.append(head.attend(exact_positions[at], exact.out[at], share, given, spec.max_error))
        stacked = (torch.stack(x).unflatten(0, (batch, heads)) for x in zip(*results, strict=True))
        out, lse, states, exact_units, opened_nodes = stacked
        limit = torch.finfo(inputs.q.dtype).max
        lse = unshifted_lse(lse, inputs.mask) if spec.return_lse else None
        order = grouping.key_order if can_reuse else None
        output = Output(out.clamp(-limit, limit).to(inputs.q.dtype), lse, self.name, states, order)
        choices = Grouping(*grouping[:2], exact_units, opened_nodes, is_loud)
        return Finished(regroup.as_given(output, inputs, grouping), choices)


class ExactRows(NamedTuple):
    """Unquantised attention for a few visible or pinned queries of each head."""

    tokens: Tensor
    out: Tensor
    is_local: Tensor

    @classmethod
    def of(cls, spec: CallSpec, inputs: Inputs, queries: Tokens, count: int) -> ExactRows:
        q, k, v = inputs[:3]
        # These follow the sample that the summaries are fitted to.
        numbers = torch.arange(count, device=q.device) + regroup.SAMPLE_TOKENS + 1
        visible = queries.visible_counts(q.device)
        picks = regroup.spread(numbers, visible + queries.total - queries.routed)
        positions = picks.where(picks < visible, picks - visible + queries.routed).clamp(max=queries.total - 1)
        tokens = queries.positions(q.device).take_along_dim(positions, 2).expand(*q.shape[:2], -1)

        bias = key_bias(inputs)
        bias = (k.new_zeros(1, dtype=torch.float32) if bias is None else bias * math.log(2)).expand(k.shape[:3])
        k, v = (x.float().where(bias[..., None] != -torch.inf, 0) for x in (k, v))
        rows = regroup.rows_at(q, tokens).float().reshape(*k.shape[:2], -1, k.shape[3])
        weights = (rows @ k.mT * spec.scale + bias[:, :, None]).softmax(3).where(bias[:, :, None] != -torch.inf, 0)
        out = (weights @ v).view(*tokens.shape, -1)

        distances = (torch.arange(k.shape[2], device=q.device) - tokens[..., None]).abs()
        others = weights.view(distances.shape).nan_to_num(0).where(distances > 0, 0)
        near = others.where(distances <= regroup.NEAR_TOKENS, 0)
        return cls(tokens, out, near.sum((2, 3)) > regroup.LOCAL_SHARE * others.sum((2, 3)))


class _Head:
    """One head of regrouped queries."""

    def __init__(self, units: UnitLayout, packed: PackedUnits, q: Tensor, visible: int, shares_order: bool) -> None:
        self._dtype, q = q.dtype, q.float()
        self._units, self._packed, self._q, self._visible = units, packed, q, visible
        self._every_unit = torch.arange(units.key_units, device=q.device)
        centroids = unit_routing.centroids(units, q, visible)
        scores_log2 = packed.fine_scores_log2(centroids.flatten(0, 1)).unflatten(0, centroids.shape[:2])
        self._merits = unit_routing.merits(units, scores_log2, packed.factors_log2, shares_order)
        self._odd_positions = unit_routing.odd_rows(centroids, q, visible)
        odd = q[self._odd_positions]
        self._odd_rows = packed.loud.add_to(odd, *self._attend_every_key(odd))[0] if len(odd) else odd
        self._group_starts = torch.arange(0, units.routed_queries, GROUP_ROWS, device=q.device)
        self._sample_positions = (self._group_starts + SAMPLE_ROW).clamp(max=len(q) - 1)
        self._sample_rows = self._attend_every_key(q[self._sample_positions])[0]

    def attend(
        self, exact_positions: Tensor, exact_rows: Tensor, share: float, given: Tensor | None, max_error: float | None
    ) -> tuple[Tensor, ...]:
        """The output, the log-sum-exp, the head's part of `Output.heads`, and its routes. `given` is its own share."""
        units, blocks = self._units, ceil_div(self._visible, QUERY_BLOCK)
        is_crowded = self._packed.loud.is_crowded
        is_dense = is_crowded or bool(max_error and given is not None and given > max(method.MAX_SPARSE_SHARE, share))
        most_units = units.most_block_units(units.share, max_error)
        if given is not None:
            least, most = method.least_share(units.routed_keys), most_units / max(units.routed_units, 1)
            share = float(given if is_dense else given.clamp(least, most))
        most_units = min(most_units, units.most_block_units(share, max_error))
        difficulty = method.AIMED_ERROR * (max_error or 0) * (method.DENSE_DECAY * share) ** method.ERROR_EXPONENT
        for rounds_left in reversed(range(0 if is_dense else method.rounds(max_error))):
            routes = unit_routing.route(units, self._merits, share, blocks, most_units)
            out, lse, sample_error = self._attend_routes(routes)
            out, lse = self._packed.loud.add_to(self._q, out, lse)
            error = max(self._errors(out, exact_positions, exact_rows, is_sparse=True)[1], sample_error)
            difficulty = error * share**method.ERROR_EXPONENT
            if not (max_error and error > method.ACCEPTED_ERROR * max_error):
                break
            share *= min(error / (method.AIMED_ERROR * max_error), 1e6) ** (1 / method.ERROR_EXPONENT)
            if is_dense := share > method.MAX_SPARSE_SHARE or not rounds_left:
                break
        if is_dense:
            share, routes = 1, unit_routing.route(units, self._merits, 1, blocks, units.routed_units)
            out, lse = self._packed.loud.add_to(self._q, *self._attend_every_key(self._q))
        measured = self._errors(out, exact_positions, exact_rows, not is_dense)[0]
        if not max_error:
            difficulty = measured * share**method.ERROR_EXPONENT
        return out, lse, out.new_tensor([measured, share, 0 if is_crowded else difficulty]), *routes

    def _errors(self, out: Tensor, positions: Tensor, exact: Tensor, is_sparse: bool) -> tuple[float, float]:
        """With the worst of the exact rows limited, and without. They stand for all the rows that are not odd."""
        # The kernels measure the output that they have stored, so its rounding counts.
        limit = torch.finfo(self._dtype).max
        out = out.clamp(-limit, limit).to(self._dtype)
        odd_positions, odd_rows = (x if is_sparse else x[:0] for x in (self._odd_positions, self._odd_rows))
        is_usual = ~torch.isin(positions, odd_positions)
        odd_errors, odd_norms = _squares(out[odd_positions], odd_rows)
        errors, norms = _squares(out[positions[is_usual]], exact[is_usual])
        if len(errors) < 2:
            return math.nan, math.nan
        weight = (self._visible + len(out) - self._units.routed_queries - len(odd_errors)) / len(errors)
        limited = errors.clamp(max=method.WORST_ROW_LIMIT**2 * errors.topk(2).values[1])
        totals = torch.stack([limited.sum(), errors.sum()]) * weight + odd_errors.sum()
        relative = (totals / (norms.sum() * weight + odd_norms.sum())).sqrt().where(totals != 0, 0)
        return float(relative[0]), float(relative[1])

    def _attend_every_key(self, q: Tensor) -> tuple[Tensor, Tensor]:
        return _joined([self._packed.attend(block, self._every_unit) for block in q.split(QUERY_BLOCK)])

    def _attend_routes(self, routes: unit_routing.Routes) -> tuple[Tensor, Tensor, float]:
        """Also returns the sample rows' error, before they corrected anything."""
        routed = self._units.routed_queries
        blocks = enumerate(self._q[:routed].split(QUERY_BLOCK))
        parts = [self._packed.attend(q, *unit_routing.listed(self._units, routes, block)) for block, q in blocks]
        if routed < len(self._q):
            parts.append(self._attend_every_key(self._q[routed:]))
        out, lse = _joined(parts)

        got, is_visible = out[self._sample_positions], self._sample_positions < self._visible
        # A hidden query never corrects a visible one.
        corrects = is_visible | (self._group_starts >= self._visible)
        # A query that is not finite must spoil only its own row.
        is_usable = got.isfinite().all(1) & (self._group_starts < self._units.sampled_groups * GROUP_ROWS)
        is_visible, corrects = is_visible & is_usable, corrects & is_usable
        corrections = (got - self._sample_rows).where(corrects[:, None], 0) * method.CORRECTION_SHARE
        out[:routed] -= corrections.repeat_interleave(GROUP_ROWS, 0)[:routed]
        return out, lse, _relative_error(got[is_visible], self._sample_rows[is_visible])


def _joined(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])


def _squares(out: Tensor, exact: Tensor) -> tuple[Tensor, Tensor]:
    """Of each row's error, and of its norm. A row that is rightly not finite does not count."""
    errors, norms = (out - exact).square().sum(1), exact.square().sum(1)
    return errors[~norms.isnan()], norms[~norms.isnan()]


def _relative_error(out: Tensor, exact: Tensor) -> float:
    error = (out - exact).norm()
    return float(error / exact.norm()) if error else 0.0
