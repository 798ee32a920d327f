"""The six functions of the `sageattention` package, with its signatures, on our kernels.

Options that only tune its own kernels (granularity, smoothing, the quantiser) are accepted and have no effect.
Its variants with FP16 PV are chosen for their accuracy, so they run `int8`, the most exact quantised mode.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .api import attention, attention_varlen
from .asked import if_asked
from .call.validate import LAYOUTS, check_choice

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]
FP8_MODES = {"fp32": "sage2", "fp32+fp32": "sage2", "fp32+fp16": "sage2++"}
UNSUPPORTED_KEYWORDS = ("alibi_slopes", "attention_mask", "attn_bias", "key_padding_mask", "mask", "sinks")
"""Other libraries' tensors that change the result."""


def refuse_other_formulas(keywords: dict[str, Any]) -> None:
    """SageAttention ignores every keyword that it does not know. We ignore none that would change the result."""
    for name in ("dropout_p", "softcap"):
        if keywords.get(name):
            raise ValueError(f"{name} must be 0; got {keywords[name]}")
    if keywords.get("window_size") not in (None, -1, (-1, -1), [-1, -1]):
        raise ValueError(
            f"window_size is not supported, so give the window as attn_mask; got {keywords['window_size']}"
        )
    for name in UNSUPPORTED_KEYWORDS:
        if keywords.get(name) is not None:
            raise ValueError(f"{name} is not an argument of SageAttention, which takes masks and biases as attn_mask")


def check_tensors(q: Tensor, k: Tensor, v: Tensor, layout: str) -> tuple[int, int]:
    """Returns the counts of queries and keys."""
    check_choice("tensor_layout", layout, LAYOUTS)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.ndim != 4:
            raise ValueError(f"{name} must be a tensor of 4 dimensions, in layout {layout}")
    tokens = layout.index("N") + 1
    return q.shape[tokens], k.shape[tokens]


def _options(mode: str, is_causal: bool, sm_scale: float | None, others: dict[str, Any]) -> dict[str, Any]:
    # Packs put these functions in the place of torch's SDPA or FlashAttention, so those keywords arrive too.
    refuse_other_formulas(others)
    for alias in ("scale", "softmax_scale"):
        if sm_scale is None:
            sm_scale = others.get(alias)
    strict = others.get("strict", False)
    return {"mode": mode if strict else if_asked(mode), "causal": is_causal, "scale": sm_scale, "strict": strict}


def _attend(
    mode: str, tensors: tuple[Tensor, ...], layout: str, is_causal: bool, sm_scale: float | None, others: dict[str, Any]
) -> Any:
    q, k, v = tensors
    queries, keys = check_tensors(q, k, v, layout)
    options, mask = _options(mode, is_causal, sm_scale, others), others.get("attn_mask")
    # FlashAttention's `causal` aligns the queries with the last keys, and `is_causal` with the first.
    if others.get("causal") and queries == keys:
        options["causal"] = True
    elif others.get("causal"):
        mask = _within(mask, torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries))
    result = attention(q, k, v, layout=layout, mask=mask, return_lse=others["return_lse"], **options)
    # As the original's is, so callers use `view`.
    return (result[0].contiguous(), result[1]) if others["return_lse"] else result.contiguous()


def _within(mask: Tensor | None, seen: Tensor) -> Tensor:
    if mask is None:
        return seen
    return torch.where(seen, mask, -torch.inf) if mask.is_floating_point() else mask & seen


def _covering(starts: tuple[Tensor, Tensor], totals: tuple[int, int]) -> tuple[Tensor, ...]:
    """The original takes buffers that are larger than their sequences. What lies outside becomes two more of them."""
    if torch.compiler.is_compiling() or not all(isinstance(x, Tensor) and x.ndim == 1 and len(x) for x in starts):
        return starts
    if starts[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return starts
    bounds = [x.tolist() for x in starts]
    spare = [count for x, total in zip(bounds, totals, strict=True) for count in (x[0], total - x[-1])]
    if min(spare) < 0 or not any(spare):
        return starts
    return tuple(starts[0].new_tensor([0, *x, total]) for x, total in zip(bounds, totals, strict=True))


def _fp8_mode(pv_accum_dtype: str) -> str:
    check_choice("pv_accum_dtype", pv_accum_dtype, tuple(FP8_MODES))
    return FP8_MODES[pv_accum_dtype]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    kwargs.update(return_lse=return_lse, attn_mask=attn_mask)
    return _attend("auto", (q, k, v), tensor_layout, is_causal, sm_scale, kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Any:
    if kwargs.get("attn_mask") is not None:
        raise ValueError("attn_mask cannot be combined with cu_seqlens")
    causal = kwargs.get("causal", False)
    if causal and cu_seqlens_q is not cu_seqlens_k and not torch.equal(cu_seqlens_q, cu_seqlens_k):
        raise ValueError("causal needs as many keys as queries in each sequence. is_causal aligns them at their starts")
    starts = _covering((cu_seqlens_q, cu_seqlens_k), (len(q), len(k)))
    return attention_varlen(q, k, v, *starts, **_options("auto", is_causal or causal, sm_scale, kwargs)).contiguous()


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(return_lse=return_lse, attn_mask=attn_mask)
    return _attend("int8", (q, k, v), tensor_layout, is_causal, sm_scale, kwargs)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(return_lse=return_lse)
    return _attend("int8", (q, k, v), tensor_layout, is_causal, sm_scale, kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(return_lse=return_lse)
    return _attend(_fp8_mode(pv_accum_dtype), (q, k, v), tensor_layout, is_causal, sm_scale, kwargs)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    kwargs.update(return_lse=return_lse)
    return _attend(_fp8_mode(pv_accum_dtype), (q, k, v), tensor_layout, is_causal, sm_scale, kwargs)


def sageattn3_blackwell(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    per_block_mean: bool = True,
    **kwargs: Any,
) -> Any:
    """The one function of the `sageattn3` package, in 8 bits where that has 4.

    It has one layout and no log-sum-exp, whatever the keywords say, and is causal as FlashAttention is.
    """
    kwargs.update(return_lse=False, attn_mask=attn_mask, causal=is_causal or kwargs.get("causal"))
    return _attend("auto", (q, k, v), "HND", False, kwargs.get("sm_scale"), kwargs)
