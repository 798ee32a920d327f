"""Attention Patch: fast attention kernels for video diffusion, as a library and as ComfyUI nodes.

Everything is imported on first use, because ComfyUI, pytest and the command line each load this file
and none of them needs all of it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .kernels import *  # noqa: F403
    from .pipelines.patch import apply as apply
    from .standin.replace import replace_sageattention as replace_sageattention

__version__ = "0.2.0"
WEB_DIRECTORY = "web"
_OUTSIDE_KERNELS = {"apply": ".pipelines.patch", "replace_sageattention": ".standin.replace"}
_OTHER_NAMES = (
    "KernelError",
    "Run",
    "SageSparseLinearAttention",
    "SparseLinearAttention",
    "last_run",
    "scaled_dot_product_attention",
)


def __getattr__(name: str) -> Any:
    # pytest and ComfyUI probe for names of their own, which must not import the library.
    if name in _OUTSIDE_KERNELS:
        return getattr(importlib.import_module(_OUTSIDE_KERNELS[name], __name__), name)
    if name == "__all__":
        return [*importlib.import_module(".kernels", __name__).__all__, *_OUTSIDE_KERNELS]
    if name.startswith(("attention", "sageattn")) or name in _OTHER_NAMES:
        return getattr(importlib.import_module(".kernels", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})


async def comfy_entrypoint() -> Any:
    from .nodes.extension import AttentionPatchExtension

    return AttentionPatchExtension()
