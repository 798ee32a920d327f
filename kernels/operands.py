"""Brings a call's tensors into the forms that the kernels take."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from .call import Call

HIDDEN_BIAS = -1000.0
"""A key whose additive mask lies this far under the largest is hidden, as masks of -10,000 mean it to be."""


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if every row is contiguous and starts on 16 bytes, and otherwise a copy."""
    *outer, last = tensor.stride()
    size = tensor.element_size()
    if last == 1 and tensor.data_ptr() % 16 == 0 and not any(stride * size % 16 for stride in outer):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def in_16_byte_chunks(call: Call) -> Call:
    """16-bit elements in aligned rows of whole chunks. bf16 keeps fp32's range, and errs far less than INT8."""
    dtype = torch.bfloat16 if call.q.dtype == torch.float32 else call.q.dtype
    padding = -call.q.shape[3] % 8
    inputs = (x if x.dtype == dtype else x.to(dtype) for x in (call.q, call.k, call.v))
    q, k, v = (with_aligned_rows(pad(x, (0, padding)) if padding else x) for x in inputs)
    return call if q is call.q and k is call.k and v is call.v else replace(call, q=q, k=k, v=v)


def key_bias(call: Call) -> Tensor | None:
    """The key mask as (batch or 1, heads or 1, keys) octaves: at most 0, and -inf for a hidden key."""
    if call.mask is None:
        return None
    mask = call.mask[:, :, 0].expand(-1, -1, call.k.shape[2])
    if mask.dtype == torch.bool:
        return mask.float().log().contiguous()
    bias = mask.float() - mask_shift(call.mask)
    return (bias.masked_fill(bias <= HIDDEN_BIAS, -torch.inf) * math.log2(math.e)).contiguous()


def mask_shift(additive_mask: Tensor) -> Tensor:
    """What `key_bias` takes from every score, as (batch or 1, heads or 1, 1)."""
    return additive_mask.amax(3).float().nan_to_num(torch.nan, neginf=0)
