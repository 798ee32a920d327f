"""Launches short_fwd.py. Nothing here waits for the device."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from ...call.blocks import BlockLayout
from ...call.spec import CallSpec, Inputs, new_output
from ...call.tokens import ceil_div
from . import short_fwd
from .autograd import BLOCK_OTHER, LINEAR_OPTIONS, linear_slices, operands, sparse_options
from .common import strided
from .errors import launching

OFFSET_MULTIPLE = 16
"""Triton compiles a kernel again for an integer that is no multiple of this."""


class ShortForward:
    """All that follows from a spec."""

    def __init__(self, spec: CallSpec, layout: BlockLayout) -> None:
        self._spec = spec
        batch, heads, queries, head_dim = spec.q.shape
        keys = spec.k.shape[2]
        query_block, key_block = spec.block_size
        blocks = ceil_div(queries, query_block)
        key_blocks = ceil_div(keys, key_block)
        steps = ceil_div(keys, BLOCK_OTHER)
        slices = min(linear_slices(batch * heads, keys), short_fwd.MAX_SLICES.value)
        floats_per_head = {
            "sums": slices * head_dim**2,
            "slice_totals": slices * head_dim,
            "k_means": key_blocks * head_dim,
            "scores": blocks * key_blocks,
            "lists": blocks * (1 + steps),
            "means": head_dim**2 // 2,
            "totals": head_dim,
        }
        sizes = (ceil_div(batch * heads * n, OFFSET_MULTIPLE) * OFFSET_MULTIPLE for n in floats_per_head.values())
        slice_totals, k_means, scores, lists, means, totals, self._scratch_floats = itertools.accumulate(sizes)

        self._summarise = short_fwd.summarise_keys[(batch * heads * slices,)]
        self._summarise_arguments = (
            *(slice_totals, k_means),
            *(heads, keys, key_blocks, slices),
            *(key_block, spec.feature_map, head_dim),
        )
        self._route = short_fwd.route_and_project[(batch * heads * blocks,)]
        self._route_arguments = (
            *(slice_totals, k_means, scores, lists, means, totals),
            *(heads, queries, blocks, key_blocks, layout.kept_tiles, steps, slices, spec.scale),
            *(query_block, key_block, head_dim),
        )
        self._attend = short_fwd.fwd_with_branch[(batch * heads * blocks,)]
        self._attend_arguments = (
            *(lists, means, totals),
            *(heads, queries, keys, blocks, steps, spec.scale),
            *(query_block, spec.feature_map, head_dim),
        )
        self._attend_options = sparse_options("fwd", query_block, spec.device)

    def attend(self, inputs: Inputs) -> Tensor:
        assert inputs.linear
        weight, bias = inputs.linear.weight.contiguous(), inputs.linear.bias.contiguous()
        q, k, v = operands(self._spec, inputs)
        queries, keys = strided(q), strided(k, v)
        scratch = q.new_empty(self._scratch_floats, dtype=torch.float32)
        out = new_output(q, v)
        with launching(q.device):
            self._summarise(*keys, scratch, *self._summarise_arguments, **LINEAR_OPTIONS)
            self._route(*queries, weight, scratch, *self._route_arguments, num_stages=1)
            self._attend(*queries, *keys, *strided(out), bias, scratch, *self._attend_arguments, **self._attend_options)
        return out
