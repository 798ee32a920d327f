"""How the kernels find, load and store runs of tokens. Strides are in elements."""

# Triton reads annotations at run time, so they must not be postponed.
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)


def strided(*tensors: Tensor) -> list[Any]:
    """Each with its strides. An axis of size 1 is broadcast, which also makes packed sequences one batch."""
    arguments: list[Any] = []
    for x in tensors:
        shape, stride = x.shape, x.stride()
        arguments += x, stride[0] * (shape[0] > 1), stride[1] * (shape[1] > 1), stride[2] * (shape[2] > 1)
    return arguments


@triton.jit
def place(heads: int, blocks: int, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's number, batch, head and first token."""
    program = tl.program_id(0).to(tl.int64)
    return program, program // blocks // heads, program // blocks % heads, (program % blocks).to(tl.int32) * SIZE


@triton.jit
def load_rows(
    x: tl.tensor, stride: int, first: tl.tensor, tokens: int, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Rows past the last token are zeros."""
    rows = tl.arange(0, BLOCK)[:, None]
    return tl.load(
        x + tl.cast(first, tl.int64) * stride + (rows * stride + tl.arange(0, HEAD_DIM)), rows < tokens - first, 0
    )


@triton.jit
def store_rows(x: tl.tensor, stride: int, first: tl.tensor, tokens: int, values: tl.tensor) -> None:
    rows = tl.arange(0, values.shape[0])[:, None]
    pointers = x + tl.cast(first, tl.int64) * stride + (rows * stride + tl.arange(0, values.shape[1]))
    tl.store(pointers, values.to(x.dtype.element_ty), rows < tokens - first)
