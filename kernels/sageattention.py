"""The six functions of the `sageattention` package, with its signatures, on our kernels.

Options that only tune its own kernels (granularity, smoothing, the quantiser) are accepted and have no effect.
Its variants with FP16 PV are chosen for their accuracy, so they run `int8`, the most exact quantised mode.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .api import attention, attention_varlen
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


def in_sages_memory_order(out: Tensor, layout: str) -> Tensor:
    """Callers merge the heads of an NHD output with `view`. Those of HND transpose it first, so it is not copied."""
    return out.contiguous() if layout == "NHD" else out


def _options(is_causal: bool, sm_scale: float | None, others: dict[str, Any]) -> dict[str, Any]:
    # Packs put these functions in the place of torch's SDPA or FlashAttention, so those keywords arrive too.
    refuse_other_formulas(others)
    for alias in ("scale", "softmax_scale"):
        if sm_scale is None:
            sm_scale = others.get(alias)
    return {
        "causal": is_causal or others.get("causal", False),
        "scale": sm_scale,
        "strict": others.get("strict", False),
    }


def _attend(
    mode: str, tensors: tuple[Tensor, ...], layout: str, is_causal: bool, sm_scale: float | None, others: dict[str, Any]
) -> Any:
    check_choice("tensor_layout", layout, LAYOUTS)
    options: dict[str, Any] = _options(is_causal, sm_scale, others) | {
        "mask": others.get("attn_mask"),
        "return_lse": others["return_lse"],
    }
    result = attention(*tensors, mode=mode, layout=layout, **options)
    if others["return_lse"]:
        return in_sages_memory_order(result[0], layout), result[1]
    return in_sages_memory_order(result, layout)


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
    return attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **_options(is_causal, sm_scale, kwargs))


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
    """The one function of the `sageattn3` package, in 8 bits where that has 4."""
    return sageattn(q, k, v, is_causal=is_causal, attn_mask=attn_mask, **kwargs)
