"""Launches csrc/linear/kv_sums.cu, and leaves what an attention kernel needs to add SLA's linear branch."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from ...call.spec import CallSpec, Inputs
from ...call.tokens import ceil_div
from ...cards import card_of
from .config import FEATURE_MAP_IDS, KvSumsConfig
from .jit import programs
from .params import KvSumsParams, LinearParams, View
from .scratch import Scratch

CTAS_PER_SM = 4
FEWEST_TOKENS = 256
"""In a split, so that its sums are smaller than what they sum."""
PROJECTED_FEATURES = 8
"""By each CTA of `linear_project_means`."""


class KvSums:
    def __init__(self, spec: CallSpec, config: KvSumsConfig) -> None:
        assert spec.feature_map
        self.programs: frozenset[Hashable] = frozenset((config, kernel) for kernel in config.kernels)
        self._config = config
        self._module = programs.module(config, spec.device.index)
        batch, heads, tokens, channels = spec.k.shape
        ctas = CTAS_PER_SM * card_of(spec.device).multiprocessors
        splits = max(1, min(ctas // (batch * heads), ceil_div(tokens, FEWEST_TOKENS)))
        self._template = KvSumsParams(
            heads=heads,
            tokens=tokens,
            splits=splits,
            row_chunks=ceil_div(channels, 8),
            feature_map=FEATURE_MAP_IDS[spec.feature_map],
            channels=channels,
        )
        features = batch * heads * config.head_dim
        self._ctas = {
            "linear_kv_sums": batch * heads * splits,
            "linear_project_means": features // PROJECTED_FEATURES,
        }
        self._sums = Scratch()
        self._sums.reserve(4 * splits * features * config.head_dim, "kv_sums")
        self._sums.reserve(4 * splits * features, "k_sums")
        self._results = Scratch()
        self._results.reserve(2 * features * config.head_dim, "means")
        self._results.reserve(4 * features, "k_totals")
        self._results.reserve(4 * config.head_dim, "padded_bias")

    def run(self, inputs: Inputs, stream: int) -> tuple[LinearParams, Tensor]:
        """The attention kernel's field, and the memory that it points to."""
        assert inputs.linear
        weight, bias = inputs.linear.weight.float().contiguous(), inputs.linear.bias.float().contiguous()
        params = KvSumsParams.from_buffer_copy(self._template)
        params.k = View.of(inputs.k)
        params.v = View.of(inputs.v)
        params.weight = weight.data_ptr()
        params.bias = bias.data_ptr()
        results = self._results.allocate(params, weight.device)
        sums = self._sums.allocate(params, weight.device)
        for kernel, ctas in self._ctas.items():
            self._module.launch(kernel, params, stream, ctas, self._config.threads)
        del sums

        means = self._by_head(params.means, row_bytes=2 * self._config.head_dim)
        k_totals = self._by_head(params.k_totals, row_bytes=4)
        return LinearParams(means, k_totals, params.padded_bias, params.feature_map, params.channels), results

    def _by_head(self, address: int, row_bytes: int) -> View:
        head_bytes = self._config.head_dim * row_bytes
        return View(address, self._template.heads * head_bytes, head_bytes, row_bytes)
