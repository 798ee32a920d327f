"""SLA's formula with nothing quantised, and with gradients: on Triton where that runs, and otherwise in plain torch."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from . import gathered
from .call import Call
from .cards import card_of
from .describe import describe_trained
from .errors import KernelError
from .linear import LinearBranch
from .machine import forced_backend, triton_version
from .routing import block_means, top_blocks

TRITON_HEAD_DIMS = (32, 64, 128)
MAX_SELF_TEST_ERROR = 0.05


def attend(call: Call, dtype: torch.dtype | None = None) -> tuple[Tensor, str, str | None]:
    """The output, the back end, and why that is not Triton on a card. `dtype` is what Triton computes in."""
    if call.is_empty:
        return call.new_output().zero_(), "blockwise", None
    dtype = dtype or call.q.dtype
    if not call.q.is_cuda or forced_backend() == "reference":
        return in_torch(call).to(call.q.dtype), "blockwise", None
    if reason := _triton_obstacle(call, dtype):
        return in_torch(call).to(call.q.dtype), "blockwise", reason
    return on_triton(call, dtype).to(call.q.dtype), "triton", None


def in_torch(call: Call) -> Tensor:
    assert call.linear
    return gathered.attend(call, _route(call)) + call.linear.attend(call.q, call.k, call.v)


def on_triton(call: Call, dtype: torch.dtype) -> Tensor:
    from .triton import training

    return training.attend(call, _route(call), dtype)


@torch.no_grad()
def _route(call: Call) -> Tensor:
    return top_blocks(call, block_means(call.q, call.block_size[0]), block_means(call.k, call.block_size[1]))


def _triton_obstacle(call: Call, dtype: torch.dtype) -> str | None:
    assert call.linear
    if "triton" not in card_of(call.q.device).architecture.kernels:
        return f"the kernels need an NVIDIA card from Ampere on, not {card_of(call.q.device).name}"
    if triton_version() is None:
        return "Triton cannot be imported"
    if dtype.itemsize != 2 or call.q.shape[3] not in TRITON_HEAD_DIMS:
        return "the Triton kernels take 16-bit inputs with a head_dim of 32, 64 or 128"
    if torch.cuda.is_current_stream_capturing():
        return None
    return _self_test(call.q.device, dtype, call.q.shape[3], call.block_size, call.linear.feature_map)


@functools.cache
def _self_test(
    device: torch.device, dtype: torch.dtype, head_dim: int, block_size: tuple[int, int], feature_map: str
) -> str | None:
    """Why these kernels must not be used, if their output or gradients differ from plain torch's."""
    generator = torch.Generator().manual_seed(0)
    shapes = [*((1, 2, tokens, head_dim) for tokens in (333, 333, 750, 750)), (head_dim, head_dim), (head_dim,)]
    # The caller's modes and checkpoint hooks must not reach the test.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        gradient, *inputs = (
            torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes
        )
        q, k, v, weight, bias = (x.requires_grad_() for x in inputs)

        def results(function: Callable[[Call], Tensor]) -> list[Tensor]:
            call = describe_trained(q, k, v, LinearBranch(weight / 4, bias / 8, feature_map), 0.6, block_size)
            out = function(call).to(dtype)
            return [x.detach().float() for x in (out, *torch.autograd.grad(out, inputs, gradient))]

        try:
            pairs = zip(results(functools.partial(on_triton, dtype=dtype)), results(in_torch), strict=True)
            error = float(torch.stack([(got - exact).norm() / exact.norm() for got, exact in pairs]).max())
            cause = (
                None if error <= MAX_SELF_TEST_ERROR else f"they failed their self-test, with an error of {error:.3f}"
            )
        except KernelError as failure:
            cause = str(failure)
    if cause:
        cause = f"the Triton training kernels were set aside: {cause}"
        logging.getLogger("attention_patch").warning("On %s, %s", card_of(device).name, cause)
    return cause
