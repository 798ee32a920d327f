"""The wgmma and mma back ends. Nothing here waits for the device."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call
from ..cards import PV, card_of
from . import driver, variants
from .job import View
from .prepare import prepare, units


def attend(call: Call, backend: str, pv: PV) -> tuple[Tensor, Tensor | None]:
    device = call.q.device
    card = card_of(device)
    bf16 = call.q.dtype == torch.bfloat16
    tiles = variants.Prepare(card.table_sm, backend == "wgmma", pv, call.width, bf16, call.tile_keys)
    masked = call.is_masked or call.block_mask is not None or call.summary_tiles > 0
    variant = variants.Attend.choose(tiles, call.route_queries if call.is_routed else None, masked)
    stream = torch.cuda.current_stream(device).cuda_stream
    with driver.on_device(device.index):
        kernel = variants.module(variant, device.index)
        job, _held = prepare(call, variant, stream)
        out, lse = call.new_output(), call.new_lse() if call.return_lse else None
        job.out = View.of(out)
        if lse is not None:
            job.lse = View.of(lse)
        blocks = job.heads * units(job.queries, variant.rows)
        # A block that stays loads its next tiles early, but uneven work is better left to the card to share out.
        if tiles.wgmma and not (
            call.causal or call.sequences or call.block_mask is not None or job.pinned_queries.total
        ):
            blocks = min(blocks, card.multiprocessors * variant.blocks_at_once)
        kernel.launch("attend", job, stream, blocks, variant.threads, variant.shared_bytes)
    return out, lse
