"""Joins the training kernels to autograd. Nothing here waits for the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...call.blocks import BlockLayout
from ...call.operands import is_read_in_place, with_aligned_rows
from ...call.spec import CallSpec, Inputs, new_output
from ...call.tokens import ceil_div
from ...cards import card_of
from ..eager import topk
from . import linear_fwd_bwd as linear
from . import sparse_fwd_bwd as sparse
from .common import strided
from .errors import launching

BLOCK_OTHER = sparse.BLOCK_OTHER.value
LINEAR_PROGRAMS = 528
LINEAR_OPTIONS = {"num_warps": 8, "num_stages": 1}
MAX_TOKEN_STRIDE = 2**31 // 128
"""Offsets within a block are 32 bits."""


def attend(spec: CallSpec, layout: BlockLayout, inputs: Inputs) -> Tensor:
    assert inputs.linear
    branch = inputs.linear
    kept = topk.route(spec, layout, inputs)
    q, k, v = operands(spec, inputs)
    softmax = _Sparse.apply(q, k, v, kept.contiguous().view(torch.int8), spec.block_size, spec.scale)
    sums, totals = _SumKeys.apply(k, v, branch.feature_map)
    means, bias = branch.projected_means(sums, totals).float(), branch.bias.float().contiguous()
    return _AddMeans.apply(q, softmax, means, totals, bias, branch.feature_map)


def operands(spec: CallSpec, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """In the type that is computed in, and with a key head for each query head."""
    group = spec.q.shape[1] // spec.k.shape[1]
    dtype = spec.unquantised or spec.q.dtype
    q, k, v = inputs[:3]
    # Checking each tensor again would show in a short call.
    is_ready = q.dtype == dtype and is_read_in_place(spec)
    if not is_ready or max(q.stride(2), k.stride(2), v.stride(2)) >= MAX_TOKEN_STRIDE:
        q, k, v = (_readable(x.to(dtype)) for x in (q, k, v))
    return (q, k, v) if group == 1 else (q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


def _readable(x: Tensor) -> Tensor:
    return with_aligned_rows(x) if x.stride(2) < MAX_TOKEN_STRIDE else x.contiguous()


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(*like.shape[:2], *shape, dtype=torch.float32)


def sparse_options(kernel: str, own: int, device: torch.device) -> dict[str, int]:
    """Each stage holds another step's two tiles in shared memory, and RTX cards have little."""
    roomy = card_of(device).architecture.shared_kilobytes > 99
    stages = {"fwd": 2, "bwd_dq": 2 if roomy else 1, "bwd_dkdv": 1}
    return {"num_warps": own // 16, "num_stages": stages[kernel]}


class BlockLists:
    """The programs of one side, each with its list of the other side's steps."""

    def __init__(self, kept: Tensor, own: int, tokens: tuple[int, int], block_size: tuple[int, int]) -> None:
        """`kept`, `tokens` and `block_size` have the programs' own side first."""
        self.own, self.sizes = own, (ceil_div(tokens[0], own), ceil_div(tokens[1], BLOCK_OTHER))
        self.lengths = kept.new_empty(kept.shape[:2].numel() * self.sizes[0], dtype=torch.int32)
        self.lists = self.lengths.new_empty(len(self.lengths), self.sizes[1])
        strides = kept.shape[2:].numel(), *kept.stride()[2:]
        sparse.list_steps[self.lengths.shape](kept, *strides, self.lists, self.lengths, *self.sizes, *block_size, own)

    def launch(self, kernel: str, q: Tensor, k: Tensor, v: Tensor, scale: float, *tensors: Any) -> None:
        sizes = (*q.shape[1:3], k.shape[2], *self.sizes, scale, self.own, q.shape[3])
        getattr(sparse, kernel)[self.lengths.shape](
            *strided(q, k, v), *tensors, self.lists, self.lengths, *sizes, **sparse_options(kernel, self.own, q.device)
        )


class _Sparse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, kept: Tensor, block_size: tuple[int, int], scale: float
    ) -> Tensor:
        out, lse_log2 = new_output(q, v), _floats(q, kept.shape[2] * block_size[0])
        with launching(q.device):
            lists = BlockLists(kept, block_size[0], (q.shape[2], k.shape[2]), block_size)
            lists.launch("fwd", q, k, v, scale, *strided(out), lse_log2)
        ctx.save_for_backward(q, k, v, kept, out, lse_log2)
        ctx.block_size, ctx.scale = block_size, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, kept, out, lse_log2 = ctx.saved_tensors
        gradient, tokens = _readable(gradient), (q.shape[2], k.shape[2])
        dq, dk, dv, delta = torch.empty_like(out), new_output(k, v), new_output(k, v), torch.empty_like(lse_log2)
        inputs, rows = (q, k, v, ctx.scale, *strided(gradient)), (lse_log2, delta)
        with launching(q.device):
            lists = BlockLists(kept, ctx.block_size[0], tokens, ctx.block_size)
            lists.launch("bwd_dq", *inputs, out, *strided(dq), *rows)
            lists = BlockLists(kept.mT, BLOCK_OTHER, tokens[::-1], ctx.block_size[::-1])
            lists.launch("bwd_dkdv", *inputs, dk, *strided(dv), *rows, lse_log2.shape[2])
        return dq, dk, dv, None, None, None


def linear_slices(heads: int, tokens: int) -> int:
    """The programs that share a head. `heads` counts through the whole batch."""
    return max(1, min(LINEAR_PROGRAMS // heads, tokens // 256))


def _slices(x: Tensor) -> int:
    return linear_slices(x.shape[:2].numel(), x.shape[2])


def _launch_linear(kernel: Any, feature_map: str, x: Tensor, *tensors: Any) -> None:
    with launching(x.device):
        sizes = (*x.shape[1:3], _slices(x), feature_map, x.shape[3])
        kernel[(x.shape[:2].numel() * _slices(x),)](*strided(x), *tensors, *sizes, **LINEAR_OPTIONS)


def _partial_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    return _floats(x, _slices(x), x.shape[3], x.shape[3]), _floats(x, _slices(x), x.shape[3])


class _SumKeys(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, feature_map: str) -> tuple[Tensor, Tensor]:
        sums, totals = _partial_sums(k)
        _launch_linear(linear.sum_keys, feature_map, k, *strided(v), sums, totals)
        ctx.save_for_backward(k, v)
        ctx.feature_map = feature_map
        return sums.sum(2), totals.sum(2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_sums: Tensor, d_totals: Tensor) -> tuple[Tensor | None, ...]:
        k, v = ctx.saved_tensors
        dk, dv, units = new_output(k, v), new_output(k, v), d_sums.abs().amax((2, 3), True).clamp(min=1e-30)
        gradients = (x.contiguous() for x in ((d_sums / units).to(k.dtype), units, d_totals))
        _launch_linear(linear.sum_keys_backward, ctx.feature_map, k, *strided(v), dk, *strided(dv), *gradients)
        return dk, dv, None


class _AddMeans(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, softmax: Tensor, means: Tensor, totals: Tensor, bias: Tensor, feature_map: str
    ) -> Tensor:
        out, means = torch.empty_like(softmax), means.to(q.dtype).contiguous()
        _launch_linear(linear.add_means, feature_map, q, softmax, *strided(out), means, totals, bias)
        ctx.save_for_backward(q, means, totals)
        ctx.feature_map = feature_map
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, means, totals = ctx.saved_tensors
        gradient, dq, (d_means, d_totals) = _readable(gradient), new_output(q, q), _partial_sums(q)
        tensors = (*strided(gradient, dq), means, totals, d_means, d_totals)
        _launch_linear(linear.add_means_backward, ctx.feature_map, q, *tensors)
        return dq, gradient, d_means.sum(2), d_totals.sum(2), gradient.sum((0, 1, 2), dtype=torch.float32), None
