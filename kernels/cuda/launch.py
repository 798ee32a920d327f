"""The wgmma and mma back ends. Nothing here waits for the device."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..call import Call, new_output
from ..cards import PV, card_of
from . import driver, variants
from .job import Job, View
from .prepare import prepare, units


@dataclass(frozen=True)
class Staged:
    """A call whose K and V have been packed. It no longer refers to them."""

    q: Tensor
    job: Job
    held: list[Tensor]
    variant: variants.Attend
    blocks: int
    return_lse: bool

    def attend(self) -> tuple[Tensor, Tensor | None]:
        q, job, variant = self.q, self.job, self.variant
        out, lse = new_output(q, q), q.new_empty(q.shape[:3], dtype=torch.float32) if self.return_lse else None
        job.out = View.of(out)
        if lse is not None:
            job.lse = View.of(lse)
        stream = torch.cuda.current_stream(q.device).cuda_stream
        with driver.on_device(q.device.index):
            kernel = variants.module(variant, q.device.index)
            kernel.launch("attend", job, stream, self.blocks, variant.threads, variant.shared_bytes)
        return out, lse


def attend(call: Call, backend: str, pv: PV) -> tuple[Tensor, Tensor | None]:
    return stage(call, backend, pv).attend()


def stage(call: Call, backend: str, pv: PV) -> Staged:
    device = call.q.device
    card = card_of(device)
    bf16 = call.q.dtype == torch.bfloat16
    tiles = variants.Prepare(card.table_sm, backend == "wgmma", pv, call.width, bf16, call.tile_keys)
    masked = call.is_masked or call.block_mask is not None or call.summary_tiles > 0
    variant = variants.Attend.choose(tiles, call.route_queries if call.is_routed else None, masked)
    with driver.on_device(device.index):
        # Compiled now, while a failure can still fall back.
        variants.module(variant, device.index)
        job, held = prepare(call, variant, torch.cuda.current_stream(device).cuda_stream)
    blocks = job.heads * units(job.queries, variant.rows)
    # A block that stays loads its next tiles early, but uneven work is better left to the card to share out.
    if tiles.wgmma and not (call.causal or call.sequences or call.block_mask is not None or job.pinned_queries.total):
        blocks = min(blocks, card.multiprocessors * variant.blocks_at_once)
    return Staged(call.q, job, held, variant, blocks, call.return_lse)
