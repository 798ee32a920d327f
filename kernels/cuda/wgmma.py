"""The Hopper back end. Nothing here waits for the device."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call, ceil_div
from ..cards import card_of
from . import driver, variants
from .job import View
from .prepare import prepare


def attend(call: Call, mode: str) -> Tensor:
    batch, heads, queries, head_dim = call.q.shape
    device = call.q.device
    tiles = variants.Prepare(head_dim, bf16=call.q.dtype == torch.bfloat16, half_accumulator=mode == "sage2++")
    variant = variants.Attend(tiles, sparse=call.kept_tiles < call.key_tiles)
    stream = torch.cuda.current_stream(device).cuda_stream
    with driver.on_device(device.index):
        preparation, kernel = variants.module(tiles, device.index), variants.module(variant, device.index)
        job, _held = prepare(call, preparation, stream)
        out = call.new_output()
        job.out = View.of(out)
        work = batch * heads * ceil_div(queries, 64 * variant.consumers)
        blocks = min(work, card_of(device).multiprocessors)
        kernel.launch("attend", job, stream, blocks, 128 * (variant.consumers + 1), variant.shared_bytes)
    return out
