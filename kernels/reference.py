"""Every quantised mode in plain torch, rounding as the kernels do: their oracle, and the `reference` back end.

It takes one head and a bounded number of scores at a time. docs/architecture.md explains the arithmetic.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .call import TILE, Call, ceil_div

SCORES_AT_ONCE = 1 << 22
TOP_VALUE = {"sage2": 448.0, "sla": 448.0, "sage2++": 2.25, "int8": 127.0}
TOP_WEIGHT_BYTE = {"sage2": 126, "sla": 126, "sage2++": 118}
GENTLE_SLOPE = 1 / 16


@dataclass(frozen=True)
class _Tiles:
    k: Tensor
    """(tiles, TILE, rotated head_dim), whole numbers."""
    k_step: Tensor
    v: Tensor
    """(tiles, TILE, head_dim + 1): the last channel counts the keys."""


def attend(call: Call, mode: str) -> Tensor:
    batch, heads, queries, _ = call.q.shape
    key_heads = call.k.shape[1]
    out = call.new_output()
    rows_at_once = max(1, SCORES_AT_ONCE // (call.key_tiles * TILE * TILE)) * TILE
    with torch.autocast(out.device.type, enabled=False):
        for item, key_head in itertools.product(range(batch), range(key_heads)):
            keys = _KeyHead(call, mode, call.k[item, key_head], call.v[item, key_head])
            group = range(key_head * heads // key_heads, (key_head + 1) * heads // key_heads)
            for head, start in itertools.product(group, range(0, queries, rows_at_once)):
                rows = (item, head, slice(start, start + rows_at_once))
                limit = torch.finfo(out.dtype).max
                out[rows] = keys.attend(call.q[rows].float()).clamp(-limit, limit)
    return out


class _KeyHead:
    """One head of K and V, centred and quantised."""

    def __init__(self, call: Call, mode: str, k: Tensor, v: Tensor) -> None:
        self.call, self.mode = call, mode
        dtype, keys = k.dtype, len(k)
        k, v = k.float(), v.float()
        self.rotation = _rotation(k.shape[1], k.device)
        self.k_means = _block_means(k)
        self.k_centre, self.v_centre = k.mean(0).to(dtype).float(), v.mean(0)
        self.v_scale = (v - self.v_centre).abs().amax(0).clamp(min=1e-30) / TOP_VALUE[mode]
        self.tiles = self._pack(k, v - self.v_centre, last_count=1)
        # Taken after rounding, so that it cancels the rounding's bias.
        self.v_offset = self.v_centre - self.tiles.v[..., :-1].sum((0, 1)) / keys * self.v_scale
        self.summaries = None
        if call.summary_tiles:
            k_means, v_means = (means.to(dtype).float() for means in (self.k_means, _block_means(v)))
            self.summaries = self._pack(k_means, v_means - self.v_offset, last_count=((keys - 1) % TILE + 1) / TILE)

    def _pack(self, k: Tensor, centred_v: Tensor, last_count: float) -> _Tiles:
        last = len(k) - 1
        index = torch.arange(ceil_div(len(k), TILE) * TILE, device=k.device).view(-1, TILE)
        counts = _round_to_fp8((index < last) + (index == last) * last_count)[..., None]
        index = index.clamp(max=last)
        rotated = (k[index] - self.k_centre) @ self.rotation
        k_step = _int8_step(rotated.flatten(1))
        scaled = centred_v[index] / self.v_scale * counts
        rounded = scaled.round() if self.mode == "int8" else _round_to_fp8(scaled)
        return _Tiles((rotated / k_step[:, None, None]).round(), k_step, torch.cat([rounded, counts], -1))

    def attend(self, q: Tensor) -> Tensor:
        """`q` is (queries, head_dim), and starts on a block of queries."""
        q = -q if self.call.scale < 0 else q
        rotated = q @ self.rotation
        q_step = _int8_step(rotated)
        q8 = (rotated / q_step[:, None]).round()
        q_octaves = q_step * (abs(self.call.scale) * math.log2(math.e) / self.rotation.shape[1])

        sums, level = self._attend_tiles(q8, q_octaves, self.tiles)
        if self.mode == "sla":
            kept = self._route(q)
            level = level.masked_fill(~kept.T, -torch.inf)
            if self.summaries:
                padding = self.call.summary_tiles * TILE - self.call.key_tiles
                skipped = pad(~kept, (0, padding)).view(len(q), -1, TILE).transpose(0, 1)
                more_sums, more_level = self._attend_tiles(q8, q_octaves, self.summaries, skipped)
                sums, level = torch.cat([sums, more_sums]), torch.cat([level, more_level + math.log2(TILE)])
        total = (sums * (level - level.amax(0)).exp2()[..., None]).sum(0)
        return total[:, :-1] / total[:, -1:] * self.v_scale + self.v_offset

    def _route(self, q: Tensor) -> Tensor:
        """(queries, key tiles): the top-k of each query's block. Among equal scores the earlier tiles win."""
        scores = _block_means(q) @ self.k_means.T
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : self.call.kept_tiles]
        kept = torch.zeros_like(scores, dtype=torch.bool).scatter(1, best, True)
        return kept.repeat_interleave(TILE, 0)[: len(q)]

    def _attend_tiles(
        self, q8: Tensor, q_octaves: Tensor, tiles: _Tiles, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """For each tile and query: the weighted sum of V, and the log2 of that sum's unit."""
        scores, octaves = q8 @ tiles.k.mT, (tiles.k_step[:, None] * q_octaves)[..., None]
        if self.mode == "int8":
            best = scores.amax(-1, keepdim=True)
            weights, level = (255 * ((scores - best) * octaves).exp2()).round(), best * octaves
        else:
            weights, level = _fp8_weights(scores, octaves, TOP_WEIGHT_BYTE[self.mode])
        sums = (weights if visible is None else weights * visible) @ tiles.v
        return sums.half().float() if self.mode == "sage2++" else sums, level[..., 0]


def _fp8_weights(scores: Tensor, octaves: Tensor, top_byte: int) -> tuple[Tensor, Tensor]:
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
    """Signs, then a Hadamard matrix of the next power of two. Not normalised."""
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < head_dim:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    c = torch.arange(head_dim, device=device)
    flipped = (c & c >> 1 ^ c >> 3 & c >> 4 ^ c >> 2 & c >> 5) & 1
    return matrix[:head_dim] * (1 - 2 * flipped)[:, None]


def _block_means(x: Tensor) -> Tensor:
    starts = torch.arange(0, len(x), TILE, device=x.device)
    sums = pad(x, (0, 0, 0, -len(x) % TILE)).unflatten(0, (-1, TILE)).sum(1)
    return sums / (len(x) - starts).clamp(max=TILE)[:, None]


def _int8_step(rows: Tensor) -> Tensor:
    return rows.abs().amax(1).clamp(min=1e-30) / 127


def _round_to_fp8(x: Tensor) -> Tensor:
    return x.float().clamp(-448, 448).to(torch.float8_e4m3fn).float()
