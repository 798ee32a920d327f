"""torch's `scaled_dot_product_attention` on our kernels. A call that they cannot serve goes to torch as it came."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from . import dispatch
from .api import attention
from .call.spec import needs_gradients
from .call.validate import Options, validate
from .planner.plan import Refusal
from .record import Run, record

torch_sdpa = torch._C._nn.scaled_dot_product_attention
"""Not by its name in torch.nn.functional, where users put ours."""
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

# Under torch.compile, a TorchFunctionMode sees only the functions in this list. torch builds it once, from the names in
# torch.nn.functional, so build it now, before a user puts our function in the place of torch's.
torch.overrides.get_overridable_functions()


class SdpaMode(TorchFunctionMode):
    """Takes the calls of torch's SDPA, with settings of its own. Our function leaves its calls to such a mode."""


class Folded(NamedTuple):
    """A call of SDPA in the library's form: every tensor has four axes."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    causal: bool
    scale: float | None
    out_shape: tuple[int, ...]
    """As torch would return it."""

    def unfold(self, out: Tensor) -> Tensor:
        return out if len(self.out_shape) == 4 else out.reshape(self.out_shape)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` in mode "auto", which it can replace.

    Dropout, gradients and whatever else the kernels do not take run on torch's own, and `last_run()` says why.
    """
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    keywords: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    is_compiling = torch.compiler.is_compiling()
    modes = _get_current_function_mode_stack()
    if modes and not isinstance(modes[-1], SdpaMode):
        # Whoever intercepts torch's function, as diffusers' layer skipping does, knows it by the name that ours took.
        mode = _pop_mode()
        try:
            return mode.__torch_function__(scaled_dot_product_attention, (), arguments, keywords)
        finally:
            _push_mode(mode)
    if modes:
        # If another library had already replaced the builtin, the compiler does not show it to a mode.
        if is_compiling:
            return modes[-1].__torch_function__(torch_sdpa, (), arguments, keywords)
        return torch_sdpa(*arguments, **keywords)

    call = fold(*arguments, scale, enable_gqa)
    if isinstance(call, Refusal):
        refusal = call
    elif is_compiling:
        return call.unfold(attention(call.q, call.k, call.v, mask=call.mask, causal=call.causal, scale=call.scale))
    else:
        options = Options(scale=call.scale, causal=call.causal)
        result = dispatch.attempt(*validate(call.q, call.k, call.v, options, call.mask))
        if not isinstance(result, Refusal):
            record(result.run)
            return call.unfold(result.out)
        refusal = result

    out = torch_sdpa(*arguments, **keywords)
    if not is_compiling:
        record(Run("auto", "dense", "sdpa", refusal.reason))
    return out


def fold(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Folded | Refusal:
    """Takes SDPA's arguments. Bad ones are refused, not raised, so that the error is torch's own."""
    if not _are_plain(query, key, value, attn_mask):
        return Refusal("the kernels take only plain tensors, outside vmap, forward-mode autograd and jit.trace")
    if dropout_p != 0:
        return Refusal("the kernels have no dropout")
    if needs_gradients(query, key, value, attn_mask):
        return Refusal("the quantised kernels do not take inputs that need gradients")
    if not isinstance(is_causal, bool) or (is_causal and attn_mask is not None):
        return Refusal("is_causal must be a bool, and cannot go with attn_mask")
    if scale is not None and (type(scale) not in (int, float) or not 0 < scale < math.inf):
        return Refusal("the kernels take only a positive number as the scale")

    q, k, v = _autocast(query), _autocast(key), _autocast(value)
    mask = None if attn_mask is None else _autocast(attn_mask)
    if q.dtype not in KERNEL_DTYPES or any(x.dtype != q.dtype or x.device != q.device for x in (k, v)):
        return Refusal("the kernels take a query, key and value of one device and one type, of 16 or 32 bits")
    if mask is not None and (mask.dtype not in (torch.bool, torch.float32, q.dtype) or mask.device != q.device):
        return Refusal("the kernels do not take an attn_mask of this type or device")
    leading = _leading_axes(q, k, v, enable_gqa)
    if leading is None or (mask is not None and not _fits(mask, (*leading, q.shape[-2], k.shape[-2]))):
        return Refusal("the kernels do not take these shapes")

    batch, heads = leading[:-1], leading[-1] if leading else 1
    key_heads = max(_heads(k), _heads(v))
    out_shape = (*leading, q.shape[-2], v.shape[-1])
    if mask is not None:
        is_shared = all(size == 1 for size in mask.shape[:-3])
        mask = _four_axes(mask, (1,) * len(batch) if is_shared else batch, _heads(mask))
    q, k, v = _four_axes(q, batch, heads), _four_axes(k, batch, key_heads), _four_axes(v, batch, key_heads)
    return Folded(q, k, v, mask, is_causal, None if scale is None else float(scale), out_shape)


def _are_plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """The kernels read memory directly, so whatever gives a tensor another meaning, or records its use, is lost."""
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if any(type(x) not in (Tensor, torch.nn.Parameter) or x.is_nested or x.layout != torch.strided for x in tensors):
        return False
    if torch.compiler.is_compiling():
        return True
    return not (torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing())


def _autocast(x: Tensor) -> Tensor:
    device_type = x.device.type
    if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type) and x.dtype in KERNEL_DTYPES:
        return x.to(torch.get_autocast_dtype(device_type))
    return x


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _leading_axes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...] | None:
    """The output's shape before its last two axes, or None where the tensors are empty or do not go together."""
    if any(x.ndim < (3 if enable_gqa else 2) or x.numel() == 0 for x in (q, k, v)):
        return None
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        return None
    axes = max(q.ndim, k.ndim, v.ndim)
    shapes = [[1] * (axes - x.ndim) + list(x.shape[:-2]) for x in (q, k, v)]
    if enable_gqa:
        if _heads(k) != _heads(v) or _heads(q) % _heads(k):
            return None
        shapes[1][-1] = shapes[2][-1] = _heads(q)
    # torch adds the mask to the scores in place, so axes that only the values have are left to it.
    leading = tuple(max(sizes) for sizes in zip(shapes[0], shapes[1], strict=True))
    fits = all(size == 1 or size == full for shape in shapes for size, full in zip(shape, leading, strict=True))
    return leading if fits else None


def _fits(mask: Tensor, scores: tuple[int, ...]) -> bool:
    if not 2 <= mask.ndim <= len(scores):
        return False
    return all(size == 1 or size == full for size, full in zip(mask.shape, scores[-mask.ndim :], strict=True))


def _four_axes(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """A view, unless several batch axes cannot be merged into one."""
    shape = (*batch, heads, *x.shape[-2:])
    if x.shape != shape:
        x = x.expand(shape)
    return x if x.ndim == 4 else x.reshape(-1, *shape[-3:])
