"""How the training kernels find, load and store runs of tokens. Strides are in elements."""

# Triton reads annotations at run time, so they must not be postponed.
import triton
import triton.language as tl


@triton.jit
def place(heads: int, blocks: int, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's number, batch, head and first token."""
    program = tl.program_id(0).to(tl.int64)
    return program, program // blocks // heads, program // blocks % heads, (program % blocks).to(tl.int32) * SIZE


@triton.jit
def load_rows(
    x: tl.tensor, stride: int, first: tl.tensor, tokens: int, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Rows past the last token are zeros."""
    rows = tl.arange(0, ROWS)[:, None]
    return tl.load(
        x + tl.cast(first, tl.int64) * stride + (rows * stride + tl.arange(0, WIDTH)), rows < tokens - first, 0
    )


@triton.jit
def store_rows(x: tl.tensor, stride: int, first: tl.tensor, tokens: int, values: tl.tensor) -> None:
    rows = tl.arange(0, values.shape[0])[:, None]
    pointers = x + tl.cast(first, tl.int64) * stride + (rows * stride + tl.arange(0, values.shape[1]))
    tl.store(pointers, values.to(x.dtype.element_ty), rows < tokens - first)
