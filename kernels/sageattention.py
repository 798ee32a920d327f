"""The six functions of the `sageattention` package, with its signatures, on our kernels.

Options that only tune its own kernels (granularity, smoothing, the quantiser) are accepted and have no effect.
Its variants with FP16 PV are chosen for their accuracy, so they run `int8`, the most exact quantised mode.
"""

from __future__ import annotations

import importlib.machinery
import sys
import types
from typing import Any

from torch import Tensor

from .api import attention, attention_varlen
from .call.validate import check_choice

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]
FP8_MODES = {"fp32": "sage2", "fp32+fp32": "sage2", "fp32+fp16": "sage2++"}


def replace_sageattention() -> None:
    """Makes every later `import sageattention` in this process give these functions."""
    package, core = modules = [types.ModuleType(name, __doc__) for name in ("sageattention", "sageattention.core")]
    for module in modules:
        vars(module).update({name: globals()[name] for name in __all__}, __all__=list(__all__))
        # importlib.util.find_spec, which packs use to look for it, raises on a module without one.
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None, is_package=module is package)
        sys.modules[module.__name__] = module
    vars(package).update(core=core, __path__=[])


def _options(is_causal: bool, sm_scale: float | None, others: dict[str, Any]) -> dict[str, Any]:
    # Packs put these functions in the place of torch's SDPA, so its keywords arrive too.
    if others.get("dropout_p"):
        raise ValueError(f"dropout_p must be 0; got {others['dropout_p']}")
    scale = others.get("scale") if sm_scale is None else sm_scale
    return {"causal": is_causal, "scale": scale, "strict": others.get("strict", False)}


def _attend(
    mode: str, tensors: tuple[Tensor, ...], layout: str, is_causal: bool, sm_scale: float | None, others: dict[str, Any]
) -> Any:
    check_choice("tensor_layout", layout, ("HND", "NHD"))
    options: dict[str, Any] = _options(is_causal, sm_scale, others) | {
        "mask": others.get("attn_mask"),
        "return_lse": others["return_lse"],
    }
    return attention(*tensors, mode=mode, layout=layout, **options)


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
