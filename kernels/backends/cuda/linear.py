"""Launches csrc/linear/kv_sums.cu, and leaves what an attention kernel needs to add SLA's linear branch."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...call.spec import CallSpec, Inputs
from ...call.tokens import ceil_div
from ...cards import card_of
from .config import FEATURE_MAP_IDS, KvSumsConfig
from .jit import programs
from .params import KvSumsParams, LinearParams, View

CTAS_PER_SM = 4
FEWEST_TOKENS = 512
"""In a split, so that its sums are smaller than what they sum."""


class KvSums:
    def __init__(self, spec: CallSpec, config: KvSumsConfig) -> None:
        self.programs: frozenset[Hashable] = frozenset([(config, "linear_kv_sums")])
        self._config = config
        self._module = programs.module(config, spec.device.index)
        batch, heads, tokens, _ = spec.k.shape
        ctas = CTAS_PER_SM * card_of(spec.device).multiprocessors
        self._splits = max(1, min(ctas // (batch * heads), ceil_div(tokens, FEWEST_TOKENS)))

    def run(self, inputs: Inputs, stream: int) -> tuple[LinearParams, list[Tensor]]:
        """The attention kernel's field, and the tensors that it points to."""
        k, linear = inputs.k, inputs.linear
        assert linear
        batch, heads, tokens, given_head_dim = k.shape
        head_dim = self._config.head_dim
        channels = len(linear.bias)
        feature_map = FEATURE_MAP_IDS[linear.feature_map]
        kv_sums = k.new_empty(batch, heads, self._splits, head_dim, head_dim, dtype=torch.float32)
        k_sums = k.new_empty(batch, heads, self._splits, head_dim, dtype=torch.float32)
        params = KvSumsParams(
            k=View.of(k),
            v=View.of(inputs.v),
            kv_sums=kv_sums.data_ptr(),
            k_sums=k_sums.data_ptr(),
            heads=heads,
            tokens=tokens,
            splits=self._splits,
            row_chunks=given_head_dim // 8,
            feature_map=feature_map,
            channels=channels,
        )
        self._module.launch("linear_kv_sums", params, stream, batch * heads * self._splits, self._config.threads)

        k_sums = k_sums.sum(2)
        means = k.new_zeros(batch, heads, head_dim, head_dim)
        means[:, :, :channels] = linear.projected_means(kv_sums.sum(2)[..., :channels], k_sums).mT
        bias = pad(linear.bias.float(), (0, head_dim - channels))
        field = LinearParams(View.of(means), View.of(k_sums), bias.data_ptr(), feature_map, channels)
        return field, [means, k_sums, bias]
