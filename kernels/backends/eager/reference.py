"""Every quantised mode in plain torch, rounding as Hopper's kernel does: its oracle, and the `reference` back end.

It takes one head and a bounded number of scores at a time. docs/architecture.md explains the arithmetic.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...call.blocks import TILE, BlockLayout, ceil_div
from ...call.operands import key_bias, unshifted_lse
from ...call.spec import CallSpec, Inputs
from ...cards import PV, Card
from ..arithmetic import GENTLE_SLOPE, P_MAX, P_MAX_BYTE, V_MAX
from ..base import Backend, Executable, Limits, OneStep, Output, Plan
from . import chunked
from .regroup import Regrouped
from .topk import top_blocks

NAME = "reference"
SPEEDS = {PV.FP8: 3.0, PV.FP8_HALF: 2.0, PV.INT8: 1.0}
"""It simulates Hopper's kernels, and these numbers only rank them."""
SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class _Tiles:
    """Each field starts with an axis of tiles."""

    k: Tensor
    k_scale: Tensor
    v: Tensor
    v_tile_inv_scale: Tensor
    bias: Tensor
    """Per key, in log2 units. Padding has -inf."""
    has_bias: Tensor


class ReferenceBackend(Backend):
    name = NAME
    limits = Limits(max_head_dim=None)

    def speeds(self, card: Card) -> dict[PV, float]:
        return SPEEDS

    def build(self, spec: CallSpec, plan: Plan) -> Executable:
        layout, pv = plan.layout, plan.pv
        if pv is None:
            return OneStep(lambda inputs: chunked.attend(spec, inputs)._replace(backend=NAME))
        executable = OneStep(lambda inputs: attend(spec, layout, pv, inputs))
        return Regrouped(spec, layout, executable) if layout.regroups else executable


def attend(spec: CallSpec, layout: BlockLayout, pv: PV, inputs: Inputs) -> Output:
    if spec.sequences:
        return chunked.by_sequence(functools.partial(_attend_sequence, pv), spec, inputs)._replace(backend=NAME)
    batch, heads, queries, _ = inputs.q.shape
    key_heads, keys = inputs.k.shape[1:3]
    out, lse, limit = inputs.new_output(), inputs.new_lse(), torch.finfo(inputs.q.dtype).max
    bias = key_bias(inputs)
    bias = (lse.new_zeros(1) if bias is None else bias).expand(batch, key_heads, keys)
    rows_at_once = max(1, SCORES_AT_ONCE // (layout.key_tiles * layout.tile_keys * TILE)) * TILE
    with torch.autocast(out.device.type, enabled=False):
        for at in itertools.product(range(batch), range(key_heads)):
            summaries = [x[at] for x in inputs.summaries or ()]
            key_head = _KeyHead(spec, layout, pv, inputs.k[at], inputs.v[at], bias[at], summaries)
            group = range(at[1] * heads // key_heads, (at[1] + 1) * heads // key_heads)
            for head, start in itertools.product(group, range(0, queries, rows_at_once)):
                rows = (at[0], head, slice(start, min(start + rows_at_once, queries)))
                hidden = _hidden(spec, layout, inputs, *rows)
                result, lse[rows] = key_head.attend(inputs.q[rows].float(), hidden, start)
                out[rows] = result.clamp(-limit, limit)
    if inputs.linear:
        out += inputs.linear.attend(*inputs[:3])
    return Output(out, unshifted_lse(lse, inputs.mask) if spec.return_lse else None, NAME)


def _attend_sequence(pv: PV, spec: CallSpec, inputs: Inputs) -> Output:
    return chunked.attend(spec, inputs) if spec.is_empty else attend(spec, BlockLayout.dense(spec), pv, inputs)


def _hidden(spec: CallSpec, layout: BlockLayout, inputs: Inputs, item: int, head: int, rows: slice) -> Tensor | None:
    """(tiles, queries, keys): what the causal mask and the block mask hide."""
    hidden = chunked.hidden_keys(spec, inputs, rows)
    if hidden is None:
        return None
    hidden = hidden.expand(*inputs.q.shape[:2], -1, -1)[item, head]
    return _tiled(hidden.T, layout.tile_keys).mT


class _KeyHead:
    """One head of K and V, centred and quantised."""

    def __init__(
        self, spec: CallSpec, layout: BlockLayout, pv: PV, k: Tensor, v: Tensor, bias: Tensor, summaries: list[Tensor]
    ) -> None:
        self.spec, self.layout, self.pv, self.size = spec, layout, pv, layout.tile_keys
        dtype, visible = k.dtype, (bias != -torch.inf)[:, None]
        k, v = k.float().where(visible, 0), v.float().where(visible, 0)
        self.rotation = _rotation(k.shape[1], k.device)
        self.counts, keys = _tiled(visible, self.size).sum(1), visible.sum().clamp(min=1)
        self.k_means, v_means = (_tiled(x, self.size).sum(1) / self.counts.clamp(min=1) for x in (k, v))
        self.k_mean, v_mean = (k.sum(0) / keys).to(dtype).float(), v.sum(0) / keys

        quietest = _tiled(v.abs(), self.size).amax(1).where(self.counts > 0, torch.inf).amin(0)
        offset = v_mean.where(v_mean.abs() / 2 <= quietest, 0)
        self.v_scale = ((v - offset) * visible).abs().amax(0).clamp(min=1e-30) / V_MAX[pv]
        self.tiles = self._pack(k, v - offset, bias)
        # Taken after rounding, so that it cancels the rounding's bias.
        rounded_mean = (self.tiles.v / self.tiles.v_tile_inv_scale).sum((0, 1)) / keys * self.v_scale
        self.v_offset = (offset - rounded_mean).where(offset != 0, 0)
        self.summaries = None
        if layout.summarizes:
            *means, weights = summaries or (self.k_means, v_means, _tiled(bias.exp2(), self.size).sum(1).log2())
            k_means, v_means = (x.to(dtype).float() for x in means)
            self.summaries = self._pack(k_means, v_means - self.v_offset, weights)

    def _pack(self, k: Tensor, centred_v: Tensor, bias: Tensor) -> _Tiles:
        position = torch.arange(ceil_div(len(k), self.size) * self.size, device=k.device).view(-1, self.size)
        # Padding repeats the last key, with no value and no count.
        index = position.clamp(max=len(k) - 1)
        rotated = ((k - self.k_mean) * (bias != -torch.inf)[:, None])[index] @ self.rotation
        k_scale = _int8_scale(rotated.flatten(1))[:, None, None]
        padded_bias = bias[index].where(position == index, -torch.inf)
        v = centred_v[index] / self.v_scale * (padded_bias != -torch.inf)[..., None]
        inv_scale = 1 / (v.abs().nan_to_num(0).amax((1, 2), keepdim=True) / V_MAX[self.pv]).clamp(min=2**-24)
        has_bias = (bias[index] != 0).any(1)[:, None, None]
        return _Tiles(
            (rotated / k_scale).round(), k_scale, self._round(v * inv_scale), inv_scale, padded_bias[:, None], has_bias
        )

    def attend(self, q: Tensor, hidden: Tensor | None, start: int) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp. `q` is (queries, head_dim), from `start`, which begins a block."""
        mean_score = q @ self.k_mean * self.spec.scale
        rotated = (-q if self.spec.scale < 0 else q) @ self.rotation
        q_scale = _int8_scale(rotated)[:, None]
        q8 = (rotated / q_scale).round()
        q_scale_log2 = q_scale * (abs(self.spec.scale) * math.log2(math.e) / self.rotation.shape[1])

        sums, row_ref_log2 = self._attend_tiles(q8, q_scale_log2, self.tiles, hidden)
        if self.layout.is_sparse:
            kept = self._route(q, start)
            row_ref_log2 = row_ref_log2.masked_fill(~kept[..., None], -torch.inf)
            if self.summaries:
                more = self._attend_tiles(q8, q_scale_log2, self.summaries, _tiled(kept, self.size).mT, masked=True)
                sums, row_ref_log2 = torch.cat([sums, more[0]]), torch.cat([row_ref_log2, more[1]])
        top = row_ref_log2.amax(0).clamp(min=-3e38)
        values, row_sum = (sums * (row_ref_log2 - top).exp2()).sum(0).split(q.shape[1], 1)
        out = (values / row_sum * self.v_scale + self.v_offset).where(row_sum != 0, 0)
        return out, (top + (row_sum / P_MAX[self.pv]).log2())[:, 0] * math.log(2) + mean_score

    def _route(self, q: Tensor, start: int) -> Tensor:
        """(key tiles, queries): what each query's block takes."""
        size = self.layout.route_queries
        means = (_tiled(q, size).sum(1), self.k_means, self.counts[:, 0] == 0)
        q_sums, k_means, hidden = (x[None, None] for x in means)
        kept = top_blocks(self.spec, self.layout, q_sums, k_means, hidden, first_block=start // size)
        return kept[0, 0].T.repeat_interleave(size, 1)[:, : len(q)]

    def _attend_tiles(
        self, q8: Tensor, q_scale_log2: Tensor, tiles: _Tiles, hidden: Tensor | None, masked: bool = False
    ) -> tuple[Tensor, Tensor]:
        """For each tile and query: the weighted sum of V beside that of the weights, and the log2 of their unit."""
        scores, scale_log2 = q8 @ tiles.k.mT, tiles.k_scale * q_scale_log2
        by_exp = tiles.has_bias | masked if hidden is None else tiles.has_bias | masked | hidden.any(2, keepdim=True)
        exponents = scores * scale_log2 + tiles.bias
        exponents = exponents if hidden is None else exponents.masked_fill(hidden, -torch.inf)
        row_ref_log2 = exponents.amax(2, keepdim=True).clamp(min=-3e38)
        unrounded = P_MAX[self.pv] * (exponents - row_ref_log2).exp2()
        weights = self._round(unrounded)
        if self.pv is PV.INT8:
            row_sum = unrounded.sum(2, keepdim=True)
        else:
            bit_probs, bit_ref_log2 = _probs_from_bits(scores, scale_log2, P_MAX_BYTE[self.pv])
            weights, row_ref_log2 = weights.where(by_exp, bit_probs), row_ref_log2.where(by_exp, bit_ref_log2)
            row_sum = weights @ (tiles.bias != -torch.inf).float().mT
        values = weights @ tiles.v
        if self.pv is PV.FP8_HALF:
            values, row_sum = values.half().float(), row_sum.half().float()
        return torch.cat([values / tiles.v_tile_inv_scale, row_sum], 2), row_ref_log2

    def _round(self, x: Tensor) -> Tensor:
        return x.round() if self.pv is PV.INT8 else x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _probs_from_bits(scores: Tensor, scale_log2: Tensor, max_byte: int) -> tuple[Tensor, Tensor]:
    """Weights whose e4m3 bytes fall linearly from the tile's best score, and that score in log2 units."""
    coarse, scale_log2 = (scores / 256).ceil(), scale_log2 * 256
    best = coarse.amax(-1, keepdim=True)
    distance, slope = best - coarse, (8 * scale_log2).clamp(max=128)
    gentle = slope < GENTLE_SLOPE
    distance = torch.where(gentle, ((distance + 4) / 8).floor(), distance)
    slope = torch.where(gentle, 8 * slope, slope).half().float()
    weights = (max_byte - distance * slope).round().clamp(min=0).to(torch.uint8).view(torch.float8_e4m3fn)
    return weights.float(), (best - 0.5) * scale_log2


def _rotation(head_dim: int, device: torch.device) -> Tensor:
    """Signs, then a Hadamard matrix of the next power of two from 64 on. Not normalised."""
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < max(head_dim, 64):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    c = torch.arange(head_dim, device=device)
    flipped = (c & c >> 1 ^ c >> 3 & c >> 4 ^ c >> 2 & c >> 5) & 1
    return matrix[:head_dim] * (1 - 2 * flipped)[:, None]


def _tiled(x: Tensor, size: int) -> Tensor:
    """Cuts the first axis into tiles, padding the last with zeros."""
    return pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % size)).unflatten(0, (-1, size))


def _int8_scale(rows: Tensor) -> Tensor:
    return rows.abs().amax(1).clamp(min=1e-30) / 127
