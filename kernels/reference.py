"""Every quantised mode in plain torch, rounding as Hopper's kernel does: its oracle, and the `reference` back end.

It takes one head and a bounded number of scores at a time. docs/architecture.md explains the arithmetic.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import blockwise
from .blocks import ceil_div
from .call import TILE, Call
from .cards import PV
from .operands import key_bias
from .routing import top_blocks

SCORES_AT_ONCE = 1 << 22
TOP_WEIGHT = {PV.FP8: 448.0, PV.FP8_HALF: 224.0, PV.INT8: 254.0}
TOP_VALUE = {PV.FP8: 448.0, PV.FP8_HALF: 2.25, PV.INT8: 127.0}
TOP_BYTE = {PV.FP8: 126, PV.FP8_HALF: 118}
GENTLE_SLOPE = 1 / 16


@dataclass(frozen=True)
class _Tiles:
    """Each field starts with an axis of tiles."""

    k: Tensor
    k_step: Tensor
    v: Tensor
    v_boost: Tensor
    bias: Tensor
    """Per key, in octaves. Padding has -inf."""
    has_bias: Tensor


def attend(call: Call, pv: PV) -> tuple[Tensor, Tensor | None]:
    if call.sequences:
        return blockwise.by_sequence(call, lambda one: blockwise.attend(one) if one.is_empty else attend(one, pv))
    batch, heads, queries, _ = call.q.shape
    key_heads, keys = call.k.shape[1:3]
    out, lse, limit = call.new_output(), call.new_lse(), torch.finfo(call.q.dtype).max
    bias = key_bias(call)
    bias = (lse.new_zeros(1) if bias is None else bias).expand(batch, key_heads, keys)
    rows_at_once = max(1, SCORES_AT_ONCE // (call.key_tiles * call.tile_keys * TILE)) * TILE
    with torch.autocast(out.device.type, enabled=False):
        for at in itertools.product(range(batch), range(key_heads)):
            summaries = call.summaries and [x[at] for x in call.summaries]
            key_head = _KeyHead(call, pv, call.k[at], call.v[at], bias[at], summaries or [])
            group = range(at[1] * heads // key_heads, (at[1] + 1) * heads // key_heads)
            for head, start in itertools.product(group, range(0, queries, rows_at_once)):
                rows = (at[0], head, slice(start, min(start + rows_at_once, queries)))
                result, lse[rows] = key_head.attend(call.q[rows].float(), _hidden(call, *rows), start)
                out[rows] = result.clamp(-limit, limit)
    return out, lse if call.return_lse else None


def _hidden(call: Call, item: int, head: int, rows: slice) -> Tensor | None:
    """(tiles, queries, keys): what the causal mask and the block mask hide."""
    hidden = blockwise.hidden_keys(call, rows)
    if hidden is None:
        return None
    hidden = hidden.expand(*call.q.shape[:2], -1, -1)[item, head]
    return _tiled(hidden.T, call.tile_keys).mT


class _KeyHead:
    """One head of K and V, centred and quantised."""

    def __init__(self, call: Call, pv: PV, k: Tensor, v: Tensor, bias: Tensor, summaries: list[Tensor]) -> None:
        self.call, self.pv, self.size = call, pv, call.tile_keys
        dtype, visible = k.dtype, (bias != -torch.inf)[:, None]
        k, v = k.float().where(visible, 0), v.float().where(visible, 0)
        self.rotation = _rotation(k.shape[1], k.device)
        self.counts, keys = _tiled(visible, self.size).sum(1), visible.sum().clamp(min=1)
        self.k_means, v_means = (_tiled(x, self.size).sum(1) / self.counts.clamp(min=1) for x in (k, v))
        self.k_centre, v_mean = (k.sum(0) / keys).to(dtype).float(), v.sum(0) / keys

        quietest = _tiled(v.abs(), self.size).amax(1).where(self.counts > 0, torch.inf).amin(0)
        centre = v_mean.where(v_mean.abs() / 2 <= quietest, 0)
        self.v_scale = ((v - centre) * visible).abs().amax(0).clamp(min=1e-30) / TOP_VALUE[pv]
        self.tiles = self._pack(k, v - centre, bias)
        # Taken after rounding, so that it cancels the rounding's bias.
        rounded_mean = (self.tiles.v / self.tiles.v_boost).sum((0, 1)) / keys * self.v_scale
        self.v_offset = (centre - rounded_mean).where(centre != 0, 0)
        self.summaries = None
        if call.summary_tiles:
            *means, weights = summaries or (self.k_means, v_means, _tiled(bias.exp2(), self.size).sum(1).log2())
            k_means, v_means = (x.to(dtype).float() for x in means)
            self.summaries = self._pack(k_means, v_means - self.v_offset, weights)

    def _pack(self, k: Tensor, centred_v: Tensor, bias: Tensor) -> _Tiles:
        position = torch.arange(ceil_div(len(k), self.size) * self.size, device=k.device).view(-1, self.size)
        # Padding repeats the last key, with no value and no count.
        index = position.clamp(max=len(k) - 1)
        rotated = ((k - self.k_centre) * (bias != -torch.inf)[:, None])[index] @ self.rotation
        k_step = _int8_step(rotated.flatten(1))[:, None, None]
        padded_bias = bias[index].where(position == index, -torch.inf)
        v = centred_v[index] / self.v_scale * (padded_bias != -torch.inf)[..., None]
        boost = 1 / (v.abs().nan_to_num(0).amax((1, 2), keepdim=True) / TOP_VALUE[self.pv]).clamp(min=2**-24)
        has_bias = (bias[index] != 0).any(1)[:, None, None]
        return _Tiles((rotated / k_step).round(), k_step, self._round(v * boost), boost, padded_bias[:, None], has_bias)

    def attend(self, q: Tensor, hidden: Tensor | None, start: int) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp. `q` is (queries, head_dim), from `start`, which begins a block."""
        centre_score = q @ self.k_centre * self.call.scale
        rotated = (-q if self.call.scale < 0 else q) @ self.rotation
        q_step = _int8_step(rotated)[:, None]
        q8 = (rotated / q_step).round()
        q_octaves = q_step * (abs(self.call.scale) * math.log2(math.e) / self.rotation.shape[1])

        sums, level = self._attend_tiles(q8, q_octaves, self.tiles, hidden)
        if self.call.is_sparse:
            kept = self._route(q, start)
            level = level.masked_fill(~kept[..., None], -torch.inf)
            if self.summaries:
                more = self._attend_tiles(q8, q_octaves, self.summaries, _tiled(kept, self.size).mT, masked=True)
                sums, level = torch.cat([sums, more[0]]), torch.cat([level, more[1]])
        top = level.amax(0).clamp(min=-3e38)
        values, total = (sums * (level - top).exp2()).sum(0).split(q.shape[1], 1)
        out = (values / total * self.v_scale + self.v_offset).where(total != 0, 0)
        return out, (top + (total / TOP_WEIGHT[self.pv]).log2())[:, 0] * math.log(2) + centre_score

    def _route(self, q: Tensor, start: int) -> Tensor:
        """(key tiles, queries): what each query's block takes."""
        size = self.call.route_queries
        means = (_tiled(q, size).sum(1), self.k_means, self.counts[:, 0] == 0)
        q_sums, k_means, hidden = (x[None, None] for x in means)
        kept = top_blocks(self.call, q_sums, k_means, hidden, first_block=start // size)
        return kept[0, 0].T.repeat_interleave(size, 1)[:, : len(q)]

    def _attend_tiles(
        self, q8: Tensor, q_octaves: Tensor, tiles: _Tiles, hidden: Tensor | None, masked: bool = False
    ) -> tuple[Tensor, Tensor]:
        """For each tile and query: the weighted sum of V beside that of the weights, and the log2 of their unit."""
        scores, octaves = q8 @ tiles.k.mT, tiles.k_step * q_octaves
        by_exp = tiles.has_bias | masked if hidden is None else tiles.has_bias | masked | hidden.any(2, keepdim=True)
        exponents = scores * octaves + tiles.bias
        exponents = exponents if hidden is None else exponents.masked_fill(hidden, -torch.inf)
        level = exponents.amax(2, keepdim=True).clamp(min=-3e38)
        unrounded = TOP_WEIGHT[self.pv] * (exponents - level).exp2()
        weights = self._round(unrounded)
        if self.pv is PV.INT8:
            total = unrounded.sum(2, keepdim=True)
        else:
            bit_weights, bit_level = _bit_weights(scores, octaves, TOP_BYTE[self.pv])
            weights, level = weights.where(by_exp, bit_weights), level.where(by_exp, bit_level)
            total = weights @ (tiles.bias != -torch.inf).float().mT
        values = weights @ tiles.v
        if self.pv is PV.FP8_HALF:
            values, total = values.half().float(), total.half().float()
        return torch.cat([values / tiles.v_boost, total], 2), level

    def _round(self, x: Tensor) -> Tensor:
        return x.round() if self.pv is PV.INT8 else x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _bit_weights(scores: Tensor, octaves: Tensor, top_byte: int) -> tuple[Tensor, Tensor]:
    """Weights whose e4m3 bytes fall linearly from the tile's best score, and that score in octaves."""
    coarse, octaves = (scores / 256).ceil(), octaves * 256
    best = coarse.amax(-1, keepdim=True)
    distance, slope = best - coarse, (8 * octaves).clamp(max=128)
    gentle = slope < GENTLE_SLOPE
    distance = torch.where(gentle, ((distance + 4) / 8).floor(), distance)
    slope = torch.where(gentle, 8 * slope, slope).half().float()
    weights = (top_byte - distance * slope).round().clamp(min=0).to(torch.uint8).view(torch.float8_e4m3fn)
    return weights.float(), (best - 0.5) * octaves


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


def _int8_step(rows: Tensor) -> Tensor:
    return rows.abs().amax(1).clamp(min=1e-30) / 127
