"""The library's entry points."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import compiled, shortcuts
from .describe import describe, describe_varlen
from .dispatch import dispatch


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
) -> Any:
    """softmax(q kᵀ · scale) v in q's layout and dtype; with `return_lse`, that and the rows' log-sum-exp.

    `layout` is "HND" (batch, heads, tokens, head_dim) or "NHD" (batch, tokens, heads, head_dim).
    `mode` is "auto", "dense", "sage2", "sage2++", "int8" or "sla". Only "sla" reads `sparsity` (the share of
    key blocks skipped), `skipped`, `regroup` and `keep`.

    Where the mode has no kernel, or would be no faster, exact attention runs and `last_run()` says why.
    With `strict`, the mode's kernel runs or KernelError names the cause.
    """
    is_compiling, key = torch.compiler.is_compiling(), None
    if not is_compiling and mask is None and block_mask is None and not return_lse and type(keep) is tuple and not keep:
        sizes = block_size if type(block_size) is tuple else (block_size,)
        key = shortcuts.signature(q, k, v, mode, layout, scale, causal, sparsity, skipped, regroup, strict, *sizes)
        if key and layout == "NHD" and q.ndim == k.ndim == v.ndim == 4:
            if (out := shortcuts.take(key, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))) is not None:
                return out.transpose(1, 2)
        elif key and (out := shortcuts.take(key, q, k, v)) is not None:
            return out

    options: dict[str, Any] = {
        "mode": mode,
        "layout": layout,
        "scale": scale,
        "causal": causal,
        "mask": mask,
        "block_mask": block_mask,
        "block_size": block_size,
        "sparsity": sparsity,
        "skipped": skipped,
        "regroup": regroup,
        "keep": keep,
        "return_lse": return_lse,
        "strict": strict,
    }
    if is_compiling:
        out, lse = compiled.attention(q, k, v, **options)
    else:
        out, lse, run = dispatch(call := describe(q, k, v, **options))
        if key:
            shortcuts.learn(key, call, out, run)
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
    options: dict[str, Any] = {
        "mode": mode,
        "scale": scale,
        "causal": causal,
        "return_lse": return_lse,
        "strict": strict,
    }
    if torch.compiler.is_compiling():
        out, lse = compiled.attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        out, lse, _ = dispatch(describe_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options))
    out = out[0].transpose(0, 1)
    return (out, lse[0]) if return_lse and lse is not None else out
