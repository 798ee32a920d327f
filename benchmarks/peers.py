"""Other projects' kernels, for comparison. None is a dependency: each takes part only where it can be imported."""

from __future__ import annotations

import contextlib
import functools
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


def sparse_peers(kept: float) -> dict[str, Callable[..., Tensor]]:
    """comfy-kitchen's sparse kernel, as it comes and with its own regrouping of keys."""
    try:
        sol_attn = importlib.import_module("comfy_kitchen").sol_attn
    except (ImportError, AttributeError):
        return {}

    def attend(*inputs: Tensor, **options: int) -> Tensor:
        return sol_attn(*(x.transpose(1, 2).contiguous() for x in inputs), topk_ratio=kept, **options).transpose(1, 2)

    return {
        "comfy-kitchen sparse": attend,
        "comfy-kitchen sparse, grouped": functools.partial(attend, key_order_from=0),
    }
