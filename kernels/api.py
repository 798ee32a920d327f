"""The library's entry points."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import custom_ops, dispatch
from .call.validate import Options, validate, validate_varlen


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mode: str = "auto",
    layout: str = "HND",
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: Sequence[int] = (128, 128),
    sparsity: float = 0.8,
    skipped: str = "summarize",
    regroup: bool = True,
    keep: Iterable[Sequence[int]] = (),
    return_lse: bool = False,
    strict: bool = False,
    max_error: float | None = None,
) -> Any:
    """softmax(q kᵀ · scale) v in q's layout and dtype; with `return_lse`, that and the rows' log-sum-exp.

    `layout` is "HND" (batch, heads, tokens, head_dim) or "NHD" (batch, tokens, heads, head_dim).
    `mode` is "auto", "dense", "sage2", "sage2++", "int8" or "sla". Only "sla" reads `sparsity` (the share of
    keys skipped), `skipped`, `regroup`, `keep` and `max_error` (a bound on each head's relative error: a head that
    would pass it gets more exact work).

    Where the mode has no kernel, or would be no faster, exact attention runs and `last_run()` says why.
    With `strict`, the mode's kernel runs or KernelError names the cause.
    """
    options = Options(
        mode, layout, scale, causal, sparsity, skipped, regroup, return_lse, strict, block_size, keep, max_error
    )
    if torch.compiler.is_compiling():
        out, lse = custom_ops.attention(q, k, v, options, mask, block_mask)
    else:
        out, lse = dispatch.run(*validate(q, k, v, options, mask, block_mask))[:2]
    out = out.transpose(1, 2) if layout == "NHD" else out
    return (out, lse) if return_lse else out


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    mode: str = "auto",
    scale: float | None = None,
    causal: bool = False,
    return_lse: bool = False,
    strict: bool = False,
) -> Any:
    """`attention()` on sequences of different lengths that lie end to end, as (total tokens, heads, head_dim).

    Sequence i has the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. `lse` is (heads, total tokens).
    """
    options = Options(mode, scale=scale, causal=causal, return_lse=return_lse, strict=strict)
    if torch.compiler.is_compiling():
        out, lse = custom_ops.attention_varlen((q, k, v, cu_seqlens_q, cu_seqlens_k), options)
    else:
        out, lse = dispatch.run(*validate_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, options))[:2]
    out = out[0].transpose(0, 1)
    return (out, lse[0]) if return_lse and lse is not None else out
