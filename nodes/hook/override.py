"""ComfyUI's attention hook: finds each call's place in the model, and hands it to the sampler's run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.model_pass import OTHER_ATTENTION, Place, current
from ...runtime.run import Branches, SamplingRun
from ...runtime.schedule import Step
from ...runtime.settings import Settings
from ..models.locator import Locator
from . import compiled, host
from .call import Container, ContainerCall, HookCall, take_heads
from .coverage import Coverage
from .hooked_pass import NO_BLOCK, HookedPass
from .host import Attention


class Override:
    slot = host.SLOT
    """Its key in `transformer_options`."""
    repeats_passes = True
    """Whether a pass that went wrong may run again, to find out where."""
    latent_shapes: Sequence[Sequence[int]] = ()
    """Of the running sampler's video, and of its audio if it has any."""

    def __init__(self, settings: Settings, model_sampling: Any, device: torch.device, earlier: Any = None) -> None:
        self.settings = settings
        # A second Attention Patch replaces the first. Any other node's hook still gets the declined calls.
        self.earlier: Attention | None = earlier.earlier if isinstance(earlier, Override) else earlier
        # Another pack may call the model outside any sampler.
        self.begin(model_sampling, device)

    def __deepcopy__(self, _memo: dict[int, Any]) -> Override:
        """ComfyUI 0.3.64 deep-copies a model's options at every clone, and the wrappers would follow the original."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the settings, and not the run, whose locks and events cannot travel."""
        return Override, (self.settings, self.model_sampling, self.run.device, self.earlier)

    def begin(self, model_sampling: Any, device: torch.device, branches: Branches | None = None) -> SamplingRun:
        self.model_sampling = model_sampling
        self.run = SamplingRun(self.settings, device, model_sampling.percent_to_sigma, branches)
        self.coverage = Coverage(self)
        self._latest_step: tuple[Tensor | None, Step] = None, self.run.step()
        return self.run

    def announce(self, guider: Any, is_latest: bool) -> None:
        """Before a sampler's run. The patch `is_latest` unless another Attention Patch has replaced it."""

    def publish(self) -> None:
        """After it."""

    def step(self, options: dict[str, Any]) -> Step:
        """`options` are ComfyUI's `transformer_options`. Reading a sigma waits for the device, so it is read once."""
        sigmas, (latest, step) = options.get("sigmas"), self._latest_step
        if sigmas is not latest:
            run = options.get("sample_sigmas")
            step = self.run.step(None if sigmas is None else float(sigmas.max()), () if run is None else run.tolist())
            self._latest_step = sigmas, step
        return step

    def why_missed(self) -> str | None:
        """Why self-attention has not arrived, if it has not."""
        return self.coverage.why_missed(self, self.run)

    def __call__(self, func: Attention, q: Tensor, k: Tensor, v: Tensor, *others: Any, **keywords: Any) -> Tensor:
        heads = take_heads(others, keywords)
        if torch.compiler.is_dynamo_compiling() and compiled.can_trace(q, k, v, keywords):
            return compiled.trace(func, q, k, v, heads, keywords)
        return self.outside_graph(HookCall, func, self.earlier, (q, k, v), heads, keywords)

    def container_function(self, q: Container, k: Container, v: Container, *others: Any, **keywords: Any) -> Tensor:
        model_pass = current.model_pass
        # A compiled graph frees its own tensors, and the tracer needs them after the call.
        if torch.compiler.is_dynamo_compiling() or (model_pass and model_pass.nan_tracer):
            return self(host.default_attention, q.take(), k.take(), v.take(), *others, **keywords)
        return self.outside_graph(ContainerCall, self.earlier, (q, k, v), take_heads(others, keywords), keywords)

    @torch.compiler.disable
    def outside_graph(self, kind: type[HookCall], *arguments: Any) -> Tensor:
        call, model_pass = kind(*arguments), current.model_pass
        if not isinstance(model_pass, HookedPass) or model_pass.run is not self.run:
            options = call.options
            model_pass = HookedPass(self, self.step(options), options, Locator(None, options.get("total_blocks", 0)))
        if call.wants_exact and call.mask is not None and not model_pass.locator.masks_need_precision:
            call.wants_exact = call.wants_fp32
        return self.attend(model_pass, call)

    def attend(self, model_pass: HookedPass, call: HookCall) -> Tensor:
        # Other modes need only know that each block's self-attention arrives.
        if self.settings.mode != "sla" and model_pass.block.number in self.coverage.known:
            return self.run.attend(model_pass, call, None)
        if self.settings.mode == "auto" and call.leave_to_sparse_layer():
            self.coverage.look_at_every_call()
        return self.run.attend(model_pass, call, self.locate(model_pass, call))

    def locate(self, model_pass: HookedPass, call: HookCall) -> Place:
        """Also notes that the call arrived."""
        block, locator = model_pass.block.number, model_pass.locator
        if block != NO_BLOCK:
            locator.entered = block
        queries, keys = call.q.shape[-2], call.k.shape[-2]
        place = locator.locate(queries, keys, call.options, self.settings.references == "sparse")
        if not isinstance(place, str) or place not in OTHER_ATTENTION:
            self.coverage.attended.add(block)
            model_pass.attended.add(block)
        if queries == keys:
            self.coverage.has_square_call = True
        return place
