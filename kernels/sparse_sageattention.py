"""The functions of the `sparse_sageattn` and `spas_sage_attn` packages, with their signatures.

`mask_id` is (batch, heads, query blocks, key blocks), and a block that is not zero is attended to.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from .api import attention
from .asked import if_asked
from .call.tokens import ceil_div
from .record import last_run
from .sageattention import check_tensors, refuse_other_formulas

BLOCK_SIZE = (128, 64)
HOPPER_BLOCK_SIZE = (64, 128)
"""What `spas_sage_attn` reads on Hopper. Some of its callers allow for that, and others do not."""
PADDED_MULTIPLE = 128


def sparse_sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_id: Tensor | None = None,
    is_causal: bool = False,
    tensor_layout: str = "HND",
) -> Tensor:
    """Blocks are 128 queries by 64 keys."""
    return _attend(q, k, v, mask_id, tensor_layout, (BLOCK_SIZE,), causal=is_causal)[0]


def block_sparse_sage2_attn_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_id: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    smooth_k: bool = True,
    pvthreshd: Any = 50,
    attention_sink: bool = False,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype = torch.float16,
    return_sparsity: bool = False,
) -> Any:
    """Blocks are 128 queries by 64 keys, or 64 by 128, as the mask's shape shows.

    `return_sparsity` adds the share of blocks skipped. `smooth_k` and `pvthreshd` only tune the original's kernel, and
    the original ignores `attention_sink` and `output_dtype` too.
    """
    refuse_other_formulas({"dropout_p": dropout_p})
    out, block_mask = _attend(q, k, v, mask_id, tensor_layout, (BLOCK_SIZE, HOPPER_BLOCK_SIZE), scale=scale)
    if not return_sparsity:
        return out
    return out, 0.0 if block_mask is None else 1 - block_mask.float().mean().item()


def spas_sage2_attn_meansim_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    smooth_k: bool = True,
    simthreshd1: Any = 0.6,
    cdfthreshd: Any = 0.98,
    pvthreshd: Any = 50,
    attention_sink: bool = False,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype = torch.float16,
    return_sparsity: bool = False,
) -> Any:
    """The original estimates attention by skipping blocks of its own choice, within these thresholds. We skip none."""
    refuse_other_formulas({"dropout_p": dropout_p})
    out, _ = _attend(q, k, v, None, tensor_layout, (), mask=attn_mask, causal=is_causal, scale=scale)
    return (out, 0.0) if return_sparsity else out


def spas_sage2_attn_meansim_topk_cuda(*args: Any, topk: Any = 0.5, **kwargs: Any) -> Any:
    """The same, with one more threshold in eleventh place."""
    return spas_sage2_attn_meansim_cuda(*args[:10], *args[11:], **kwargs)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_id: Tensor | None,
    layout: str,
    block_sizes: tuple[tuple[int, int], ...],
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    queries, keys = check_tensors(q, k, v, layout)
    block_mask = None
    if mask_id is not None:
        block_mask, options["block_size"] = _read_mask(mask_id, queries, keys, block_sizes)
    # The originals cast these, so their callers may mix types.
    k, v = k.to(q.dtype), v.to(q.dtype)
    out = attention(q, k, v, mode=if_asked("auto"), layout=layout, block_mask=block_mask, **options)
    if block_mask is not None and not torch.compiler.is_compiling():
        run = last_run()
        if run and run.mode == "dense":
            _warn_of_slow_path(run.reason or "the workflow does not ask for Sage")
    return out.contiguous(), block_mask


def _read_mask(
    mask_id: Tensor, queries: int, keys: int, block_sizes: tuple[tuple[int, int], ...]
) -> tuple[Tensor, tuple[int, int]]:
    """The mask as booleans, and its block size. A shape fits two sizes only if there is a single block."""
    if not isinstance(mask_id, Tensor) or not 2 <= mask_id.ndim <= 4:
        raise TypeError("mask_id must be a tensor of (batch, heads, query blocks, key blocks)")
    expected = []
    for size in block_sizes:
        rows, columns = _block_counts(queries, size[0]), _block_counts(keys, size[1])
        if rows[0] <= mask_id.shape[-2] <= rows[1] and columns[0] <= mask_id.shape[-1] <= columns[1]:
            return mask_id[..., : rows[0], : columns[0]] != 0, size
        expected.append((rows[0], columns[0], *size))
    choices = ", or ".join("{} x {} blocks of {} x {}".format(*choice) for choice in expected)
    raise ValueError(f"mask_id has shape {tuple(mask_id.shape)}, but {queries} queries and {keys} keys are {choices}")


def _block_counts(tokens: int, size: int) -> tuple[int, int]:
    """The least and the most. A mask that was split from square blocks may end in a block of no tokens."""
    return ceil_div(tokens, size), ceil_div(tokens, PADDED_MULTIPLE) * (PADDED_MULTIPLE // size)


@functools.cache
def _warn_of_slow_path(reason: str) -> None:
    """Mode `auto` falls back quietly, but exact attention with a block mask has no fused kernel."""
    logging.getLogger("attention_patch").warning("Block-sparse attention ran exactly, which is slow: %s", reason)
