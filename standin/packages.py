"""What each module of the stand-in holds.

Some packs go below the public functions, to quantisers and kernels that work on SageAttention's own packed tensors. We
have no such parts, and they cannot be found, so a program that has other choices takes one.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any, NoReturn

import torch

from ..kernels import sageattention, sparse_sageattention
from .finder import VERSIONS

INTERNAL_MODULES = (
    "autotune",
    "triton",
    "quant",
    "utils",
    "_fused",
    "_qattn",
    "_qattn_sm80",
    "_qattn_sm89",
    "_qattn_sm90",
)


def get_cuda_arch_versions() -> list[str]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [f"sm{major}{minor}" for major, minor in capabilities]


def _why_missing(name: str) -> str:
    package = name.partition(".")[0]
    if package in ("sageattention", "sageattn3"):
        node = "remove the node that needs it (such as a Mem Eff Sage Attention Patch) and use the Attention Patch node"
        function = "sageattention.sageattn"
    else:
        node = "use the Attention Patch node in mode sla"
        function = 'attention_patch.attention with mode="sla" or a block_mask'
    return (
        f"{package} is not installed, and Attention Patch's stand-in for it has no {name}. "
        f"In ComfyUI, {node} instead. In code, call {function}. Or install the real {package}."
    )


def _no_attribute(module: str, name: str) -> NoReturn:
    raise AttributeError(_why_missing(f"{module}.{name}"))


_SAGE = {name: getattr(sageattention, name) for name in sageattention.__all__}
_SAGE_3 = {"sageattn3_blackwell": sageattention.sageattn3_blackwell}
_SPARGE = {
    "block_sparse_sage2_attn_cuda": sparse_sageattention.block_sparse_sage2_attn_cuda,
    "spas_sage_attn_meansim_cuda": sparse_sageattention.spas_sage2_attn_meansim_cuda,
    "spas_sage2_attn_meansim_cuda": sparse_sageattention.spas_sage2_attn_meansim_cuda,
    "spas_sage_attn_meansim_topk_cuda": sparse_sageattention.spas_sage2_attn_meansim_topk_cuda,
    "spas_sage2_attn_meansim_topk_cuda": sparse_sageattention.spas_sage2_attn_meansim_topk_cuda,
}
_SPARSE = {"sparse_sageattn": sparse_sageattention.sparse_sageattn}
_ARCHITECTURES = {"get_cuda_arch_versions": get_cuda_arch_versions}

MODULES: dict[str, dict[str, Any]] = {
    "sageattention": _SAGE,
    "sageattention.core": _SAGE | _ARCHITECTURES,
    "sageattn3": _SAGE_3,
    "sageattn3.api": _SAGE_3,
    "spas_sage_attn": _SPARGE,
    "spas_sage_attn.core": _SPARGE | _ARCHITECTURES,
    "sparse_sageattn": _SPARSE,
    "sparse_sageattn.core": _SPARSE,
}


def knows(name: str) -> bool:
    """Looking for an inner part fails as it does where the package is missing, but says what to use."""
    if name.partition(".")[2] in INTERNAL_MODULES:
        raise ModuleNotFoundError(_why_missing(name))
    return name in MODULES


def fill(module: ModuleType) -> None:
    """`module` is already in `sys.modules`."""
    name = module.__name__
    vars(module).update(MODULES[name], __all__=list(MODULES[name]), __getattr__=functools.partial(_no_attribute, name))
    if name in VERSIONS:
        vars(module).update(__version__=VERSIONS[name])
    for part in ("core", "api"):
        if f"{name}.{part}" in MODULES:
            vars(module)[part] = importlib.import_module(f"{name}.{part}")
