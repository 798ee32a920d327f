"""The wgmma and mma back ends. Nothing here waits for the device."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..blocks import ceil_div
from ..call import Call, new_output
from ..cards import PV, card_of
from . import driver, variants
from .job import Job, View
from .prepare import Preparation, units

BACKENDS = ("wgmma", "mma")
LARGE_BYTES = 384 << 20
"""From this size of K on, a call takes a few heads at a time. Below it, the extra launches would show."""
FEWEST_GROUPS = 4.3
"""Scratch space is up to 1.2 times a group's K, so this keeps it under 0.3 times the whole."""


class Launcher:
    """Serves every call that differs from its first only in q, k and v."""

    def __init__(self, call: Call, backend: str, pv: PV) -> None:
        device, bf16 = call.q.device, call.q.dtype == torch.bfloat16
        card = card_of(device)
        tiles = variants.Prepare(card.table_sm, backend == "wgmma", pv, call.width, bf16, call.tile_keys)
        masked = call.is_masked or call.block_mask is not None or call.summary_tiles > 0
        variant = variants.Attend.choose(tiles, call.route_queries if call.is_routed else None, masked)
        with driver.on_device(device.index):
            self._kernel, self._preparation = variants.module(variant, device.index), Preparation(call, variant)
        job = self._preparation.job
        self.blocks = blocks = job.heads * units(job.queries, variant.rows)
        # A block that stays loads its next tiles early, but uneven work is better left to the card to share out.
        if tiles.wgmma and not (
            call.causal or call.sequences or call.block_mask is not None or job.pinned_queries.total
        ):
            blocks = min(blocks, card.multiprocessors * variant.blocks_at_once)
        self._index, self._shape = device.index, (blocks, variant.threads, variant.shared_bytes)

    def attend(self, call: Call, out: Tensor, lse: Tensor | None) -> None:
        stream = driver.current_stream(self._index)
        with driver.on_device(self._index):
            job, _held = self._preparation.run(call, stream)
            self._finish(job, out, lse, stream)

    def stage(self, call: Call) -> Staged:
        with driver.on_device(self._index):
            return Staged(self, call.q, *self._preparation.run(call, driver.current_stream(self._index)))

    def resume(self, job: Job, out: Tensor) -> None:
        with driver.on_device(self._index):
            self._finish(job, out, None, driver.current_stream(self._index))

    def _finish(self, job: Job, out: Tensor, lse: Tensor | None, stream: int) -> None:
        job.out = View.of(out)
        if lse is not None:
            job.lse = View.of(lse)
        self._kernel.launch("attend", job, stream, *self._shape)


class Staged(NamedTuple):
    """A call whose K and V have been packed. It no longer refers to them."""

    launcher: Launcher
    q: Tensor
    job: Job
    held: list[Tensor]

    def attend(self) -> Tensor:
        self.launcher.resume(self.job, out := new_output(self.q, self.q))
        return out


def attend(call: Call, backend: str, pv: PV) -> tuple[Tensor, Tensor | None]:
    out, lse = call.new_output(), call.new_lse() if call.return_lse else None
    launcher, key_heads = Launcher(call, backend, pv), call.k.shape[1]
    if not is_large(call):
        launcher.attend(call, out, lse)
        return out, lse

    def of_heads(x: Tensor, first: int, count: int) -> Tensor:
        sharing = x.shape[1] // key_heads
        return x if x.shape[1] == 1 else x[:, first * sharing : (first + count) * sharing]

    count = _heads_at_once(key_heads, launcher.blocks // key_heads, card_of(call.q.device).multiprocessors)
    for first in range(0, key_heads, count):
        tensors = {name: getattr(call, name) for name in ("q", "k", "v", "mask", "block_mask")}
        part = replace(call, **{name: of_heads(x, first, count) for name, x in tensors.items() if x is not None})  # type: ignore[arg-type]
        outputs = of_heads(out, first, count), None if lse is None else of_heads(lse, first, count)
        Launcher(part, backend, pv).attend(part, *outputs)
    return out, lse


def is_large(call: Call) -> bool:
    return call.k.numel() * 2 >= LARGE_BYTES


def _heads_at_once(heads: int, blocks_per_head: int, multiprocessors: int) -> int:
    """Each launch ends on a wave of blocks that is partly empty, so this picks the groups that waste least."""

    def waves(count: int) -> float:
        groups = (min(count, heads - first) for first in range(0, heads, count))
        return sum(ceil_div(group * blocks_per_head, multiprocessors) + 1 for group in groups)

    return min(range(max(1, int(heads / FEWEST_GROUPS)), 0, -1), key=waves)
