"""Other projects' kernels, for comparison. None is a dependency: each takes part only where it can be imported."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable

from torch import Tensor

FUNCTIONS = {"SageAttention": ("sageattention", "sageattn"), "comfy-kitchen INT8": ("comfy_kitchen", "int8_attention")}


def peers() -> dict[str, Callable[..., Tensor]]:
    found = {}
    for name, (module, function) in FUNCTIONS.items():
        with contextlib.suppress(ImportError, AttributeError):
            found[name] = getattr(importlib.import_module(module), function)
    return found
