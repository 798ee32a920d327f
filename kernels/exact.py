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
from .operands import with_aligned_rows

_FUSED = {
    "cudnn": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
    "flash": (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention),
}


def attend(call: Call) -> tuple[Tensor, Tensor | None, str]:
    """The output, the log-sum-exp if it was asked for, and the name of the kernel that ran."""
    if call.sequences:
        return _attend_each(call)
    if not fits_sdpa(call):
        return *blockwise.attend(call), "blockwise"
    # An additive mask in another type than q's is refused by some kernels and misread by others.
    mask = call.mask.to(call.q.dtype) if call.mask is not None and call.mask.is_floating_point() else call.mask
    v = call.v.to(call.q.dtype)
    if not call.q.is_cuda:
        return _laid_out(call, _sdpa(call, call.q, call.k, v, mask)), None, "sdpa"
    return _attend_fused(call, v, mask) or (*blockwise.attend(call), "blockwise")


def _attend_each(call: Call) -> tuple[Tensor, Tensor | None, str]:
    names = set()

    def attend_one(sequence: Call) -> tuple[Tensor, Tensor | None]:
        out, lse, name = attend(sequence)
        names.add(name)
        return out, lse

    return *blockwise.by_sequence(call, attend_one), " and ".join(sorted(names)) or "blockwise"


def fits_sdpa(call: Call) -> bool:
    """Otherwise exact attention is slow. The planner also asks about tensors that are only shapes."""
    if call.return_lse and not (
        call.q.device.type in ("cuda", "meta") and call.mask is None and call.q.shape[3] % 8 == 0
    ):
        return False
    if call.block_mask is not None or (call.causal and call.mask is not None):
        return False
    # Fused kernels take each row's maximum before they scale it, and give no gradient through the log-sum-exp.
    return call.scale > 0 and not call.is_empty and not (call.return_lse and call.needs_gradients)


def _attend_fused(call: Call, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None, str] | None:
    # torch's kernels read a misaligned view wrongly, without an error.
    q, k, v = map(with_aligned_rows, (call.q, call.k, v))
    if mask is not None:
        mask = with_aligned_rows(mask.expand(-1, -1, -1, k.shape[2]))
    params = cuda.SDPAParams(q, k, v, mask, 0.0, call.causal, q.shape[1] != k.shape[1])
    prefers_cudnn = card_of(q.device).architecture.prefers_cudnn
    for name in ("cudnn", "flash", "efficient") if prefers_cudnn else ("flash", "cudnn", "efficient"):
        backend, can_use = _FUSED[name]
        if can_use(params):
            try:
                with sdpa_kernel(backend):
                    out, lse = _with_lse(name, call, q, k, v) if call.return_lse else (_sdpa(call, q, k, v, mask), None)
                return _laid_out(call, out), lse, name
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


def _with_lse(name: str, call: Call, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """SDPA drops the log-sum-exp, which the operators under it return."""
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention")
    no_mask_and_lse = () if name == "flash" else (None, True)
    out, lse, *_ = operator(q, k, v, *no_mask_and_lse, is_causal=call.causal, scale=call.scale)
    return out, call.new_lse().copy_(lse.flatten(2)[..., : q.shape[2]])


def _laid_out(call: Call, out: Tensor) -> Tensor:
    """Every back end gives the same strides and dtype, which torch.compile relies on."""
    in_memory_order = out.transpose(1, 2) if call.q.stride(1) < call.q.stride(2) else out
    return out if in_memory_order.is_contiguous() and out.dtype == call.q.dtype else call.new_output().copy_(out)
