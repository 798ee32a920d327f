"""Launches csrc/linear_keys.cu, and leaves what an attention kernel needs to add SLA's linear branch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..blocks import ceil_div
from ..call import Call
from ..cards import card_of
from ..linear import FEATURE_MAPS
from .driver import Module
from .job import Linear, LinearJob, View

BLOCKS_PER_MULTIPROCESSOR = 4
FEWEST_TOKENS = 512
"""In a slice, so that its sums are smaller than what they sum."""


def sum_keys(call: Call, kernels: Module, stream: int) -> tuple[Linear, list[Tensor]]:
    """The job's field, and the tensors to hold until the attention kernel has been launched."""
    assert call.linear
    (batch, heads, tokens, head_dim), width, channels = call.k.shape, call.width, len(call.linear.bias)
    blocks = BLOCKS_PER_MULTIPROCESSOR * card_of(call.k.device).multiprocessors
    slices = max(1, min(blocks // (batch * heads), ceil_div(tokens, FEWEST_TOKENS)))
    sums, totals = (call.k.new_empty(batch, heads, slices, width, n, dtype=torch.float32) for n in (width, 1))
    features = list(FEATURE_MAPS).index(call.linear.feature_map), channels
    inputs = View.of(call.k), View.of(call.v), sums.data_ptr(), totals.data_ptr()
    job = LinearJob(*inputs, heads, tokens, slices, head_dim // 8, *features)
    kernels.launch("sum_features", job, stream, batch * heads * slices, 2 * width)

    totals = totals.sum(2)[..., 0]
    means = call.k.new_zeros(batch, heads, width, width)
    means[:, :, :channels] = call.linear.projected_means(sums.sum(2)[..., :channels], totals).mT
    bias = pad(call.linear.bias.float(), (0, width - channels))
    return Linear(View.of(means), View.of(totals), bias.data_ptr(), *features), [means, totals, bias]
