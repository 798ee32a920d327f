"""Top-k block attention in plain torch, exact and with gradients: each query block gathers the keys that it takes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .call import Call


def attend(call: Call, kept: Tensor) -> Tensor:
    """`kept` is from `routing.top_blocks`. The result is in fp32 or wider."""
    wide, size = torch.promote_types(call.q.dtype, torch.float32), call.block_size[1]
    (batch, heads), (key_heads, keys) = call.q.shape[:2], call.k.shape[1:3]
    device, dense_rows = call.q.device, {row for span in call.query_blocks.pinned for row in range(*span)}
    k, v = (pad(x.to(wide), (0, 0, 0, -keys % size)).unflatten(2, (-1, size)) for x in (call.k, call.v))
    exists = (torch.arange(k.shape[2] * size, device=device) < keys).view(-1, size)
    item = torch.arange(batch, device=device)[:, None, None]
    key_head = torch.arange(heads, device=device)[:, None] // (heads // key_heads)
    kept_first = kept.to(torch.int8).argsort(dim=3, descending=True, stable=True)
    rows = []
    with torch.autocast(device.type, enabled=False):
        for row, q in enumerate(call.q.split(call.block_size[0], 2)):
            blocks = kept_first[:, :, row, : None if row in dense_rows else call.kept_tiles]
            their_k, their_v = (x[item, key_head, blocks].flatten(2, 3) for x in (k, v))
            # Not SDPA, whose kernels the caller may have restricted to some that take no fp32.
            scores = (q.to(wide) * call.scale @ their_k.mT).masked_fill(
                ~exists[blocks].flatten(2)[:, :, None], -torch.inf
            )
            rows.append(scores.softmax(3) @ their_v)
    return torch.cat(rows, 2)
