"""The attention library. It knows nothing of ComfyUI."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _gives_way() -> bool:
    """Python that is started in the checkout finds this folder when transformers imports Hugging Face's `kernels`."""
    if __name__ != "kernels":
        return False
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parents[1]]
    spec = importlib.machinery.PathFinder.find_spec(__name__, elsewhere)
    if not spec or not spec.loader:
        return False
    sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return True


if not _gives_way():
    from .api import attention, attention_varlen
    from .errors import KernelError
    from .modules import SageSparseLinearAttention, SparseLinearAttention
    from .parallel import attention_sequence_parallel
    from .record import Run, last_run
    from .sageattention import (
        sageattn,
        sageattn_qk_int8_pv_fp8_cuda,
        sageattn_qk_int8_pv_fp8_cuda_sm90,
        sageattn_qk_int8_pv_fp16_cuda,
        sageattn_qk_int8_pv_fp16_triton,
        sageattn_varlen,
    )
    from .torch_sdpa import scaled_dot_product_attention

__all__ = [
    "KernelError",
    "Run",
    "SageSparseLinearAttention",
    "SparseLinearAttention",
    "attention",
    "attention_sequence_parallel",
    "attention_varlen",
    "last_run",
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
    "scaled_dot_product_attention",
]
