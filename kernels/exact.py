"""Exact attention on the fastest of torch's kernels that takes the call: `dense`, and every fallback."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from . import blockwise
from .call import Call
from .cards import card_of
from .memory import with_aligned_rows

_FUSED = {
    "cudnn": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
    "flash": (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention),
}


def attend(call: Call) -> tuple[Tensor, Tensor | None, str]:
    """The output, the log-sum-exp if it was asked for, and the name of the kernel that ran."""
    if _fits_sdpa(call):
        # An additive mask in another type than q's is refused by some kernels and misread by others.
        mask = call.mask
        if mask is not None and mask.is_floating_point():
            mask = mask.to(call.q.dtype)
        if not call.q.is_cuda:
            return _sdpa(call, call.q, call.k, call.v, mask), None, "sdpa"
        if fused := _attend_fused(call, mask):
            return fused[0], None, fused[1]
    return *blockwise.attend(call), "blockwise"


def _fits_sdpa(call: Call) -> bool:
    needs_more = call.return_lse or call.block_mask is not None or (call.causal and call.mask is not None)
    # Fused kernels take each row's maximum before they scale it.
    return call.scale > 0 and not needs_more and not call.is_empty


def _attend_fused(call: Call, mask: Tensor | None) -> tuple[Tensor, str] | None:
    # torch's kernels read a misaligned view wrongly, without an error.
    q, k, v = map(with_aligned_rows, (call.q, call.k, call.v))
    if mask is not None:
        mask = with_aligned_rows(mask.expand(-1, -1, -1, k.shape[2]))
    params = cuda.SDPAParams(q, k, v, mask, 0.0, call.causal, q.shape[1] != k.shape[1])
    prefers_cudnn = card_of(q.device).architecture.prefers_cudnn
    for name in ("cudnn", "flash", "efficient") if prefers_cudnn else ("flash", "cudnn", "efficient"):
        backend, can_use = _FUSED[name]
        if can_use(params):
            try:
                with sdpa_kernel(backend):
                    return _sdpa(call, q, k, v, mask), name
            except RuntimeError as error:
                # cuDNN accepts some calls for which it then finds no plan.
                if name != "cudnn" or isinstance(error, torch.cuda.OutOfMemoryError):
                    raise
    return None


def _sdpa(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    out = scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=call.causal, scale=call.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    if mask is None:
        return out
    # torch's kernels disagree on a row with no visible key.
    visible = mask if mask.dtype == torch.bool else mask != -torch.inf
    return torch.where(visible.any(-1, keepdim=True), out, 0)
