"""Attention Patch: fast attention kernels for video diffusion, as a library and as ComfyUI nodes.

Everything is imported on first use, because ComfyUI, pytest and the command line each load this file
and none of them needs all of it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .kernels import KernelError, Run, attention, last_run

__all__ = ["KernelError", "Run", "attention", "last_run"]

WEB_DIRECTORY = "web"


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(".kernels", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


async def comfy_entrypoint() -> Any:
    from .nodes.extension import AttentionPatchExtension

    return AttentionPatchExtension()
