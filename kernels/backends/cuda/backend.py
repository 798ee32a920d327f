"""The wgmma and mma back ends. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...call.blocks import BlockLayout
from ...call.operands import aligned_half_inputs, as_output_of, half_dtype, is_read_in_place, unshifted_lse
from ...call.spec import CallSpec, Inputs, new_output
from ...cards import OLDEST_NVRTC, PV, card_of
from ..base import Backend, Executable, Grouping, Limits, Output, Plan, Toolchain
from .config import AttentionConfig, PrepareConfig
from .head_groups import HeadGroups, is_large
from .jit import driver, programs
from .params import Params, View
from .prepare import Packed, Preparation


class CudaBackend(Backend):
    limits = Limits(follows_order=True)

    def __init__(self, name: str) -> None:
        self.name = name

    def unavailable(self, toolchain: Toolchain, pv: PV | None) -> str | None:
        if toolchain.nvrtc is None:
            return "NVRTC cannot be loaded"
        assert pv
        oldest = max(toolchain.card.architecture.oldest_nvrtc, OLDEST_NVRTC.get((self.name, pv), (0, 0)))
        if toolchain.nvrtc >= oldest:
            return None
        return "the kernel needs a torch built for CUDA {}.{} or later, not {}.{}".format(*oldest, *toolchain.nvrtc)

    def block_m(self, spec: CallSpec, layout: BlockLayout, pv: PV) -> int:
        return self._config(spec, layout, pv, sm=0).block_m

    def build(self, spec: CallSpec, plan: Plan) -> Executable:
        assert plan.pv
        config = self._config(spec, plan.layout, plan.pv, card_of(spec.device).table_sm)
        whole = CudaExecutable(self.name, spec, plan.layout, config)
        if spec.frees_keys or not is_large(spec):
            return whole
        return HeadGroups(whole, lambda part: CudaExecutable(self.name, part, plan.layout, config))

    def _config(self, spec: CallSpec, layout: BlockLayout, pv: PV, sm: int) -> AttentionConfig:
        bf16 = half_dtype(spec) == torch.bfloat16
        tiles = PrepareConfig(sm, self.name == "wgmma", pv, spec.padded_head_dim, bf16, layout.tile_keys)
        masked = spec.is_masked or spec.block_mask is not None or layout.summary_tiles > 0
        return AttentionConfig.choose(tiles, layout.route_queries if layout.is_routed else None, masked)


class CudaExecutable:
    def __init__(self, name: str, spec: CallSpec, layout: BlockLayout, config: AttentionConfig) -> None:
        self.name = name
        self.spec = spec
        self._reads_in_place = is_read_in_place(spec)
        with driver.on_device(spec.device.index):
            self._module = programs.module(config, spec.device.index)
            self._preparation = Preparation(spec, layout, config)
        self.programs: frozenset[Hashable] = self._preparation.programs | {(config, "attention_fwd")}

        params = self._preparation.template
        self.work_tiles = params.heads * params.queries.num_blocks(spec, config.block_m)
        ctas = self.work_tiles
        # A persistent CTA loads its next tiles early, but uneven work is better left to the card to share out.
        is_uneven = spec.causal or spec.sequences or spec.block_mask or params.pinned_queries.num_blocks
        if config.tiles.wgmma and not is_uneven:
            ctas = min(ctas, card_of(spec.device).multiprocessors * config.ctas_per_sm)
        self._launch_shape = ctas, config.threads, config.smem_bytes

    def prepare(self, inputs: Inputs) -> CudaPrepared:
        operands = inputs if self._reads_in_place else aligned_half_inputs(self.spec, inputs)
        index = self.spec.device.index
        with driver.on_device(index):
            packed = self._preparation.run(operands, driver.current_stream(index))
        return CudaPrepared(self, inputs.q, operands.q, inputs.mask, packed)

    def launch(self, params: Params, out: Tensor, lse: Tensor | None) -> None:
        params.out = View.of(out)
        if lse is not None:
            params.lse = View.of(lse)
        index = self.spec.device.index
        with driver.on_device(index):
            self._module.launch("attention_fwd", params, driver.current_stream(index), *self._launch_shape)


class CudaPrepared(NamedTuple):
    """A call whose K and V have been packed. It no longer refers to them."""

    executable: CudaExecutable
    given_q: Tensor
    q: Tensor
    """As the kernel reads it."""
    mask: Tensor | None
    packed: Packed

    @property
    def grouping(self) -> Grouping | None:
        return self.packed.grouping

    def attend(self) -> Output:
        out = new_output(self.q, self.q)
        lse = out.new_empty(out.shape[:3], dtype=torch.float32) if self.executable.spec.return_lse else None
        self.executable.launch(self.packed.params, out, lse)
        return Output(as_output_of(self.given_q, out), unshifted_lse(lse, self.mask), self.executable.name)
