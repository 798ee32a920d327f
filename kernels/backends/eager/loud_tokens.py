"""The few tokens of a head whose key or value is so large that a shared scale would leave the others no precision.

They are hidden from the quantised units, and join each row's softmax afterwards, unrounded. In a crowded head,
which has too many of them, every token is taken so.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...call.operands import key_bias
from ...call.spec import Inputs
from ...call.units import CROWDED_KEY_RATIO, CROWDED_VALUE_FACTOR, LOUD_KEY_RATIO, MAX_SCORE_NOISE
from ...cards import PV
from ..arithmetic import LOUD_VALUE_RATIO
from .regroup import SAMPLE_OUTLIER_RATIO
from .rounding import hadamard


class LoudTokens(NamedTuple):
    flags: Tensor
    scaled_k: Tensor
    v: Tensor
    bias: Tensor
    is_crowded: bool

    @classmethod
    def find(cls, pv: PV, scale: float, head: Inputs, probes: Tensor, most: int) -> LoudTokens:
        """`head` has one batch and one key head."""
        bias_log2 = head_bias_log2(head)
        is_visible = (bias_log2 != -torch.inf)[:, None]
        k, v = (x[0, 0].float().where(is_visible, 0) for x in (head.k, head.v))
        centred_k, centred_v = ((x - x.sum(0) / is_visible.sum().clamp(min=1)) * is_visible for x in (k, v))
        rotation = hadamard(k.shape[1], k.device)
        flags = _stands_out(centred_k @ rotation, LOUD_KEY_RATIO, most)
        flags |= _stands_out(centred_v, LOUD_VALUE_RATIO[pv], most)
        left = is_visible[:, 0] & ~flags
        query_norm = abs(scale) * probes.square().sum(-1).mean().sqrt()
        is_crowded = bool(left.any()) and _is_crowded(pv, k[left] @ rotation, v[left], query_norm)
        flags = is_visible[:, 0] if is_crowded else flags
        return cls(flags, k[flags] * scale, v[flags], bias_log2[flags] * math.log(2), is_crowded)

    def add_to(self, q: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """From the output and the log-sum-exp over the other tokens, to those over all."""
        if not len(self.v):
            return out, lse
        scores = torch.cat([lse[:, None], q @ self.scaled_k.T + self.bias], 1)
        weights = scores.softmax(1)
        return weights[:, :1] * out + weights[:, 1:] @ self.v, scores.logsumexp(1)


def head_bias_log2(head: Inputs) -> Tensor:
    bias = key_bias(head)
    return head.k.new_zeros(head.k.shape[2], dtype=torch.float32) if bias is None else bias[0, 0]


def _stands_out(rows: Tensor, ratio: float, most: int) -> Tensor:
    sizes = rows.abs().amax(1)
    return sizes > ratio * sizes.topk(most + 1).values[-1]


def _usual_mean(rows: Tensor) -> Tensor:
    sizes = rows.abs().amax(1)
    is_usual = sizes <= SAMPLE_OUTLIER_RATIO * sizes[sizes > 0].log().mean().exp()
    return rows.where(is_usual[:, None], 0).mean(0)


def _is_crowded(pv: PV, rotated_k: Tensor, v: Tensor, query_norm: Tensor) -> bool:
    key_sizes, value_sizes = ((x - _usual_mean(x)).abs().amax(1) for x in (rotated_k, v))
    score_noise = query_norm * key_sizes.max() / 127 / (12 * v.shape[1]) ** 0.5
    by_keys = key_sizes.max() > CROWDED_KEY_RATIO * key_sizes.median() and score_noise > MAX_SCORE_NOISE
    by_values = value_sizes.max() > CROWDED_VALUE_FACTOR * LOUD_VALUE_RATIO[pv] * value_sizes.median()
    return bool((by_keys or by_values) and (key_sizes.max() + value_sizes.max()).isfinite())
