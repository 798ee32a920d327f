"""What ComfyUI would have run without the hook, which it does not always tell the hook."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from ...standin.finder import is_stand_in

Attention = Callable[..., Tensor]

SLOT = "optimized_attention_override"
"""Of the hook, in `transformer_options`."""
INSIDE_HOOK = "_inside_attn_wrapper"
"""The keyword that tells ComfyUI's `wrap_attn` that a call has already been through the hook."""
PREFERRED = "preferred_attention"
"""A layer's own choice of function, which newer checkpoints store. `wrap_attn` pops it before it calls the hook."""
MODELS_CHOICE = "attention_patch_models_choice"
"""The keyword that carries that function through `wrap_attn` in a compiled graph, where there are no frames to read."""
SPARSE_KERNEL = "attention_comfy_kitchen_sol"
"""The name of the one such function that skips."""
SAGE_PACKAGES = {"attention_sage": "sageattention", "attention3_sage": "sageattn3"}
"""By the function of ComfyUI's that calls each."""


def default_attention(*args: Any, **kwargs: Any) -> Tensor:
    """The container protocol passes no function. The keywords tell this one that it is already inside the hook."""
    from comfy.ldm.modules import attention

    chosen = attention.optimized_attention if kwargs.get("mask") is None else attention.optimized_attention_masked
    return chosen(*args, **kwargs)


def unhooked_attention(func: Attention) -> Attention | None:
    """What `wrap_attn` would have called in place of the hook that it gave `func`. It also takes containers.

    None on a ComfyUI whose layers have no choice, or where a hook in front of ours has passed a `func` of its own.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and not (PREFERRED in frame.f_code.co_varnames and INSIDE_HOOK in frame.f_code.co_consts):
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    if func not in (variables.get("func"), default_attention):
        return None
    return getattr(variables.get(PREFERRED), "function", None) or variables.get("wrapper")


def without_this_pack(func: Attention) -> Attention:
    """With --use-sage-attention, ComfyUI's attention may be our stand-in, against which no kernel seems to gain."""
    if not is_stand_in(sys.modules.get(SAGE_PACKAGES.get(name_of(func), ""))):
        return func
    from comfy import model_management
    from comfy.ldm.modules import attention

    if model_management.xformers_enabled():
        return attention.attention_xformers
    return attention.attention_pytorch if model_management.pytorch_attention_enabled() else attention.attention_sub_quad


def name_of(func: Attention) -> str:
    while isinstance(func, functools.partial):
        func = func.func
    return getattr(func, "__name__", type(func).__name__)
