"""One key head's keys and summaries as quantised units, with one set of scales, and attention to any list of them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...call.blocks import TILE
from ...call.spec import Inputs
from ...call.units import MIN_GAP, NODE, UNIT
from ...cards import PV
from ..arithmetic import V_MAX
from .loud_tokens import LoudTokens, head_bias_log2
from .rounding import Queries, Tiles, attend_tiles, hadamard, int8_scale, merge_tiles, round_to, tiled
from .summaries import fit_summaries, in_runs


class PackedUnits:
    def __init__(self, pv: PV, scale: float, head: Inputs, probes: Tensor, most_loud: int) -> None:
        """`head` is regrouped, and has one batch and one key head."""
        self._pv, self._scale = pv, scale
        self.loud = LoudTokens.find(pv, scale, head, probes, most_loud)
        bias = head_bias_log2(head).masked_fill(self.loud.flags, -torch.inf)
        is_visible = (bias != -torch.inf)[:, None]
        k, v = (x[0, 0].float().where(is_visible, 0) for x in (head.k, head.v))
        self.k_mean, v_mean = (x.sum(0) / is_visible.sum().clamp(min=1) for x in (k, v))
        quietest = tiled(v.abs(), 4 * NODE).amax(1).where(tiled(is_visible, 4 * NODE).any(1), torch.inf).amin(0)
        self.v_offset = v_mean.where(v_mean.abs() / 2 <= quietest, 0)
        self.v_scale = ((v - self.v_offset) * is_visible).abs().amax(0).clamp(min=1e-30) / V_MAX[pv]
        self._rotation = hadamard(k.shape[1], k.device)
        self._k_scale = int8_scale((k - self.k_mean) * is_visible @ self._rotation).max()

        fine, coarse = (fit_summaries(scale, probes, head, size, bias) for size in (UNIT, NODE))
        # Keys are padded to whole nodes, and summaries to whole units.
        levels = [self._level(k, v, bias, NODE)]
        levels += [self._level(x.k[0, 0], x.v[0, 0], x.bias_log2[0, 0], UNIT) for x in (fine, coarse)]
        self._k, self._v, self._bias = (
            torch.cat(parts).unflatten(0, (-1, UNIT)) for parts in zip(*levels, strict=True)
        )
        self._fine = levels[1]

        squares = ((v - self.v_offset) / self.v_scale / V_MAX[pv]).square().mean(1)[None, None, :, None]
        mean_squares = (in_runs(squares, UNIT)[..., 0] * fine.shares).sum(3)
        self.factors_log2 = (mean_squares * fine.gap_log2.clamp(min=MIN_GAP)).log2()[0, 0] / 2
        """Of each unit: its values' size times its scores' spread, which is its error for each unit of weight."""

    def _level(self, k: Tensor, v: Tensor, bias: Tensor, multiple: int) -> tuple[Tensor, Tensor, Tensor]:
        is_visible = (bias != -torch.inf)[:, None]
        k = ((k - self.k_mean) @ self._rotation / self._k_scale).round().where(is_visible, 0)
        v = round_to(self._pv, (v - self.v_offset) / self.v_scale).where(is_visible, 0)
        padding = -len(k) % multiple
        return pad(k, (0, 0, 0, padding)), pad(v, (0, 0, 0, padding)), pad(bias, (0, padding), value=-torch.inf)

    def fine_scores_log2(self, q: Tensor) -> Tensor:
        """Against each unit's summary, with its bias."""
        queries, (k, _, bias) = Queries.quantise(q, self._rotation, self._scale), self._fine
        return (queries.q @ k.T * (queries.scale_log2 * self._k_scale) + bias)[:, : len(self.factors_log2)]

    def attend(self, q: Tensor, units: Tensor, masked: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, without the loud tokens. `masked` flags entries of these units."""
        bias = self._bias[units] if masked is None else self._bias[units].masked_fill(masked, -torch.inf)
        bias = pad(bias.flatten(), (0, -bias.numel() % TILE), value=-torch.inf).view(-1, 1, TILE)
        k, v = (tiled(x[units].flatten(0, 1), TILE) for x in (self._k, self._v))
        tiles = Tiles(k, self._k_scale, v, v.new_ones(()), bias, (bias != 0).any(2, keepdim=True))
        queries = Queries.quantise(q, self._rotation, self._scale)
        scaled, lse = merge_tiles(self._pv, *attend_tiles(self._pv, queries, tiles))
        out = (scaled * self.v_scale + self.v_offset).where(lse[:, None] != -torch.inf, 0)
        return out, lse + q @ self.k_mean * self._scale
