"""Remembers what a plain call ran on, so that the next like it skips the checks and the plan.

A small call takes the card less time than those take the host. Only calls without masks, gradients or lse count.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from .call import Call
from .cuda import launch
from .errors import KernelError
from .machine import BACKEND_VARIABLE, kernels_set_aside, machine_of
from .operands import in_16_byte_chunks
from .plan import Plan, plan
from .record import Run, remember

MOST_REMEMBERED = 256
PLAIN_TYPES = frozenset((str, bool, int, float, type(None)))
Shortcut = Callable[[Tensor, Tensor, Tensor], Tensor]
_known: dict[Hashable, tuple[Shortcut, Run] | None] = {}


def signature(q: Any, k: Any, v: Any, *options: Any) -> Hashable | None:
    """All that decides what the call runs on, or None if it is not a plain one."""
    if not (type(q) is type(k) is type(v) is Tensor and q.is_cuda) or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
        return None
    if q.requires_grad or k.requires_grad or v.requires_grad or torch.is_autocast_enabled():
        return None
    # True equals 1 and 128.0 equals 128, but the checks tell them apart.
    if not PLAIN_TYPES.issuperset(kinds := tuple(map(type, options))):
        return None
    state = os.environ.get(BACKEND_VARIABLE), kernels_set_aside(), cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled()
    tensors = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype
    return tensors, q.get_device(), k.get_device(), v.get_device(), options, kinds, state


def take(key: Hashable, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """None if there is no shortcut, or it fails: the long way knows how to fall back."""
    if not (found := _known.get(key)):
        return None
    try:
        out = found[0](q, k, v)
    except (KernelError, torch.cuda.OutOfMemoryError):
        return None
    remember(found[1])
    return out


def learn(key: Hashable, call: Call, out: Tensor, run: Run) -> None:
    if key in _known or call.is_empty or torch.cuda.is_current_stream_capturing():
        return
    chosen = plan(call, machine_of(call.q.device))
    # Anything else was a fallback for the moment, such as for want of memory.
    if isinstance(chosen, Plan) and (chosen.mode, chosen.reason) == (run.mode, run.reason):
        if len(_known) >= MOST_REMEMBERED:
            _known.clear()
        shortcut = None
        if in_16_byte_chunks(call) is call:
            shortcut = _on_our_kernel(call, chosen) if chosen.backend else _on_torch(call, run.backend, out.stride())
        _known[key] = shortcut and (shortcut, run)


def forget() -> None:
    _known.clear()


def _on_our_kernel(call: Call, chosen: Plan) -> Shortcut | None:
    if chosen.backend not in launch.BACKENDS or not chosen.pv or launch.is_large(call):
        return None
    call = replace(call, mode=chosen.mode)
    launcher = launch.Launcher(call, chosen.backend, chosen.pv)
    # Without its tensors, which it must not keep alive.
    template = call.with_tensors(*(x.to("meta") for x in (call.q, call.k, call.v)))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        same = template.with_tensors(q, k, v)
        launcher.attend(same, out := same.new_output(), None)
        return out

    return attend


def _on_torch(call: Call, backend: str, strides: tuple[int, ...]) -> Shortcut | None:
    """The operator under SDPA, because choosing SDPA's kernel costs more than a small call."""
    if backend not in ("cudnn", "flash") or call.q.shape[1::2] != call.v.shape[1::2]:
        return None
    operator, causal, scale = getattr(torch, f"_scaled_dot_product_{backend}_attention"), call.causal, call.scale
    no_mask_or_lse = (None, False) if backend == "cudnn" else ()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = operator(q, k, v, *no_mask_or_lse, 0.0, causal, scale=scale)[0]
        return out if out.stride() == strides else q.new_empty_strided(out.shape, strides).copy_(out)

    return attend
