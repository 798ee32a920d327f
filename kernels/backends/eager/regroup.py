"""Orders tokens so that neighbours behave alike.

A token's sketch is its scores against a few probes: the directions in which the scores of a sample vary most. The
sequence is halved again and again, each run along its sketches' principal component. In self-attention a sketch
describes a token both as a query and as a key, and the two share one order, which keeps a query beside its own key.

This is the version in plain torch, which never waits for the device. csrc/regroup/ has the CUDA version.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...call.blocks import BlockLayout
from ...call.operands import key_bias
from ...call.spec import CallSpec, Inputs
from ...call.tokens import Tokens
from ...call.units import UNIT
from ..base import Executable, Grouping, Output, Pending
from .summaries import fit_summaries

PROBES = 16
SAMPLE_TOKENS = 256
SAMPLE_OUTLIER_RATIO = 8.0
"""The kernels leave a key or a value out of the sample if it is this many times the usual size."""
FIT_STEPS = 3
"""Odd, so that the iteration ends on the probes of the queries."""
MIN_PIVOT = 1e-5
QUERY_WEIGHT = 0.7
"""Of a token's features as a query, against those as a key, which are cut into smaller units."""
SKETCH_STEPS = 48.0
"""The kernels round sketches to bytes, with this many steps to the root of their total variance."""
SPLIT_SAMPLES = 256
SQUARINGS = 3
LEAF = UNIT
NEAR_TOKENS = 256
LOCAL_SHARE = 0.7
"""A head that gives this share of its attention to other tokens within NEAR_TOKENS keeps the order that it has."""
TOKENS_AT_ONCE = 1 << 19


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
        ordered = in_order(inputs, grouping)
        if self.layout.summarizes:
            probes = summary_probes(self.spec, self.layout, inputs)
            summaries = fit_summaries(self.spec.scale, probes, ordered, self.layout.tile_keys, key_bias(ordered))
            ordered = ordered._replace(summaries=summaries[:3])
        return as_given(self.inner.prepare(ordered).attend(), inputs, grouping)


def in_order(inputs: Inputs, grouping: Grouping) -> Inputs:
    q, k, v, mask = inputs[:4]
    key_order = grouping.key_order.long()
    if mask is not None:
        mask = mask.expand(*k.shape[:2], 1, k.shape[2]).gather(3, key_order[:, :, None])
    return Inputs(rows_at(q, grouping.query_order), rows_at(k, key_order), rows_at(v, key_order), mask)


def as_given(output: Output, inputs: Inputs, grouping: Grouping) -> Output:
    """Undoes `in_order`."""
    order = grouping.query_order.long()
    out = inputs.new_output().scatter_(2, order[..., None].expand_as(output.out), output.out)
    lse = None if output.lse is None else inputs.new_lse().scatter_(2, order, output.lse)
    return output._replace(out=out, lse=lse)


def rows_at(x: Tensor, tokens: Tensor) -> Tensor:
    return x.gather(2, tokens.long()[..., None].expand(*x.shape[:2], -1, x.shape[3]))


def spread(numbers: Tensor, count: Tensor | int) -> Tensor:
    """A sample of `count` places. Steps of the golden ratio never fall in time with a frame's rows."""
    return numbers * 0x9E3779B9 % 2**32 * count >> 32


def arrange(spec: CallSpec, layout: BlockLayout, bias: Tensor | None) -> tuple[Tokens, Tokens]:
    """The queries and the keys. In self-attention, the query of a hidden key counts as hidden."""
    keys = Tokens.arrange(layout.keys.tokens, layout.keys.free_tokens, spec.keep, spec.device, bias)
    if layout.shares_order:
        return keys, keys
    return Tokens.arrange(layout.queries.tokens, layout.queries.free_tokens, spec.query_keep, spec.device), keys


def shared_grouping(spec: CallSpec, order: Tensor) -> Grouping:
    """The query heads that share a key head share its order."""
    sharing = spec.q.shape[1] // spec.k.shape[1]
    return Grouping(order.repeat_interleave(sharing, 1) if sharing > 1 else order, order)


def sample_of(x: Tensor, side: Tokens, key_heads: int, count: int = SAMPLE_TOKENS) -> Tensor:
    """Visible tokens, in fp32, for each key head. Where several heads of x share one, they take turns."""
    numbers = torch.arange(count, device=x.device)
    visible = side.visible_counts(x.device)
    tokens = side.positions(x.device).take_along_dim(spread(numbers + 1, visible), 2)
    rows = rows_at(x, tokens).float().where(visible[..., None] > 0, 0)
    # A query that is not finite must spoil only its own row.
    rows = rows.nan_to_num(0, 0, 0).unflatten(1, (key_heads, -1))
    return rows[:, :, numbers % rows.shape[2], numbers]


def summary_probes(spec: CallSpec, layout: BlockLayout, inputs: Inputs) -> Tensor:
    """(batch, key heads, PROBES, head_dim): the queries that summaries are fitted to."""
    return sample_of(inputs.q, arrange(spec, layout, key_bias(inputs))[0], inputs.k.shape[1], PROBES)


def group(spec: CallSpec, layout: BlockLayout, inputs: Inputs, is_local: Tensor | None = None) -> Grouping:
    """`is_local` flags the key heads that keep their order."""
    q, k = inputs.q, inputs.k
    queries, keys = arrange(spec, layout, key_bias(inputs))
    sharing = q.shape[1] // k.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        query_probes, key_probes = _fit_probes(sample_of(q, queries, k.shape[1]), sample_of(k, keys, k.shape[1]))
        key_sketches = _sketch(k, key_probes)
        if not layout.shares_order:
            query_sketches = _sketch(q, query_probes.repeat_interleave(sharing, 1))
            return Grouping(_sorted(query_sketches, queries), _sorted(key_sketches, keys))
        sketches = torch.cat([_sketch(q[:, ::sharing], query_probes * QUERY_WEIGHT), key_sketches], 3)
        if is_local is not None:
            sketches = sketches.masked_fill(is_local[..., None, None], 0)
        return shared_grouping(spec, _sorted(sketches, keys))


def _fit_probes(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Subspace iteration on the two covariances. The sketches of each side have a total variance of 1."""
    queries, keys = (x - x.mean(2, keepdim=True) for x in (queries, keys))
    query_probes = keys.mT @ _orthonormal(keys @ queries[:, :, :PROBES].mT)
    for _ in range(FIT_STEPS // 2):
        key_probes = queries.mT @ _orthonormal(queries @ query_probes)
        query_probes = keys.mT @ _orthonormal(keys @ key_probes)
    return _of_unit_variance(query_probes, queries), _of_unit_variance(key_probes, keys)


def _of_unit_variance(probes: Tensor, sample: Tensor) -> Tensor:
    return probes / (sample @ probes).norm(dim=(2, 3), keepdim=True).clamp(min=1e-30) * SAMPLE_TOKENS**0.5


def _orthonormal(columns: Tensor) -> Tensor:
    """By Cholesky QR. The ridge shrinks the columns that add nothing to those before them."""
    gram = columns.mT @ columns
    ridge = torch.diag_embed(gram.diagonal(dim1=2, dim2=3) * MIN_PIVOT + 1e-30)
    factor = torch.linalg.cholesky_ex(gram + ridge).L
    return torch.linalg.solve_triangular(factor, columns.mT, upper=False).mT


def _sketch(x: Tensor, probes: Tensor) -> Tensor:
    heads_at_once = max(1, TOKENS_AT_ONCE // (len(x) * x.shape[2]))
    parts = zip(x.split(heads_at_once, 1), probes.split(heads_at_once, 1), strict=True)
    return torch.cat([own.float() @ own_probes for own, own_probes in parts], 1).nan_to_num(0, 0, 0)


def _sorted(sketches: Tensor, side: Tokens) -> Tensor:
    device = sketches.device
    order = side.positions(device).expand(*sketches.shape[:2], -1)
    visible = side.visible_counts(device)
    routed = order[..., : side.routed]
    for level in range((side.routed - 1).bit_length(), LEAF.bit_length() - 1, -1):
        routed = _split_runs(sketches, routed, visible, 1 << level)
    return torch.cat([routed, order[..., side.routed :]], 2).int()


def _split_runs(sketches: Tensor, order: Tensor, visible: Tensor, size: int) -> Tensor:
    """Sorts each run of `size` positions along its principal component. Hidden tokens stay last."""
    tokens, device = order.shape[2], order.device
    starts = torch.arange(0, tokens, size, device=device)[:, None]
    counts = (visible[..., None] - starts).clamp(1, size)
    samples = min(size, SPLIT_SAMPLES)
    picks = starts + torch.arange(samples, device=device) * counts // samples
    sample = rows_at(sketches, order.take_along_dim(picks.flatten(2), 2)).unflatten(2, (-1, samples))

    runs = pad(order, (0, -tokens % size)).unflatten(2, (-1, size))
    along = rows_at(sketches, runs.flatten(2)).unflatten(2, (-1, size)) @ _principal_component(sample)
    is_visible = starts + torch.arange(size, device=device) < visible[..., None]
    ranks = along[..., 0].nan_to_num(0).where(is_visible, torch.inf).argsort(dim=3, stable=True)
    return runs.gather(3, ranks).flatten(2)[..., :tokens]


def _principal_component(sample: Tensor) -> Tensor:
    """The longest column of a high power of the covariance."""
    sample = sample - sample.mean(-2, keepdim=True)
    matrix = sample.mT @ sample
    for _ in range(SQUARINGS):
        matrix = matrix / matrix.amax((-2, -1), keepdim=True).clamp(min=1e-30)
        matrix = matrix @ matrix
    longest = matrix.diagonal(dim1=-2, dim2=-1).argmax(-1)
    return matrix.take_along_dim(longest[..., None, None], -1)
