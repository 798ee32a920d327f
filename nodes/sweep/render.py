"""One render of a sweep: puts its settings in the place of each patch, and times its samplers."""

from __future__ import annotations

import functools
import logging
import time
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_management
import comfy.samplers
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...kernels.call.validate import Options, validate
from ...kernels.planner.plan import Refusal, plan
from ...kernels.tuning.tuner import known_machine
from ...runtime.run import SamplingRun
from ...runtime.settings import Settings
from ..hook import wrappers
from ..hook.override import Override
from ..models import linear_branches
from ..models.blocks import head_count, uncompiled
from ..models.layouts import Inputs as PassInputs
from ..models.layouts import layout_of
from .candidates import Inputs

KEY = "attention_patch_sweep"
USUAL_HEAD_DIM = 128
HOOK_IN_FRONT = (
    "Another node chooses this model's attention after the Attention Patch, so Attention Sweep cannot take the patch"
    " out. Remove that node, or put the patch after it."
)
_log = logging.getLogger("attention_patch")


@dataclass(frozen=True)
class Stage:
    """One run of a sampler."""

    family: str
    latent: tuple[int, ...]
    steps: int
    is_patched: bool
    can_skip: bool
    """Whether `sla` would skip anything."""


class Render:
    def __init__(self, inputs: Inputs | None, reference: Render | None) -> None:
        """The first is the reference of the others, and has neither."""
        self.inputs, self._reference = inputs, reference
        self.seconds = 0.0
        self.stages: list[Stage] = []
        self.runs: list[SamplingRun] = []
        self.error: tuple[str, str] | None = None
        """Its kind, and its message."""
        self.samples: dict[torch.Size, Tensor] = {}
        """The reference's, by shape. After a failure the rest of the workflow gets these, which it is known to take."""

    def model_for(self, model: Any) -> Any:
        # A pipe hands its model on to a later sampler.
        if model.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY):
            return model
        own, override, model = model.attachments.get(wrappers.KEY), None, model.clone()
        if own:
            if wrappers.hook_of(model) is not own:
                raise ValueError(HOOK_IN_FRONT)
            _take_out(model, own)
            # Without its linear branch, such a model is no reference.
            if not self._reference and linear_branches.ATTACHMENT in model.attachments and own.settings.mode == "sla":
                self.inputs = {"forecast": 0.0}
        if own and self.inputs is not None:
            given = Settings.read(**self.inputs)
            settings = replace(own.settings, **{name: getattr(given, name) for name in self.inputs})
            override = Override(settings, model.get_model_object("model_sampling"), model.load_device, own.earlier)
            wrappers.attach(model, override)
        # Outermost, so that to every other wrapper the warm-up is a run of its own.
        others = model.wrappers.get(WrappersMP.OUTER_SAMPLE, {})
        model.wrappers[WrappersMP.OUTER_SAMPLE] = {
            KEY: [functools.partial(self._sample, bool(own), override)],
            **others,
        }
        model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, self._time)
        return model

    def _sample(
        self, is_patched: bool, override: Override | None, executor: Any, noise: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not self.error:
            try:
                return self._run(is_patched, override, executor, noise, *args, **kwargs)
            except Exception as error:
                if not self._reference or isinstance(error, comfy.model_management.InterruptProcessingException):
                    raise
                _log.exception("Attention Sweep: a candidate failed, and the sweep goes on.")
                self.error = type(error).__name__, str(error)
            comfy.model_management.soft_empty_cache()
        assert self._reference
        return self._reference.samples.get(noise.shape, noise).clone()

    def _run(
        self,
        is_patched: bool,
        override: Override | None,
        executor: Any,
        noise: Tensor,
        latent: Tensor,
        sampler: Any,
        sigmas: Tensor,
        mask: Tensor | None = None,
        callback: Any = None,
        disable_pbar: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        guider, steps, seconds = executor.class_obj, len(sigmas) - 1, self.seconds
        # A step that is thrown away loads the weights and compiles. It lies midway, because nodes that keep state
        # between steps start afresh when the noise level rises. The first step of sla may run on other kernels.
        is_sparse = override and override.settings.mode == "sla"
        levels = sorted({*([0] if is_sparse else []), steps // 2, min(steps // 2 + 1, steps)})
        conds = {name: [cond.copy() for cond in some] for name, some in guider.conds.items()}
        euler = comfy.samplers.ksampler("euler")
        executor(noise, latent, euler, sigmas[levels], mask, lambda *_: None, True, *args, **kwargs)
        guider.conds, self.seconds = conds, seconds

        samples = executor(noise, latent, sampler, sigmas, mask, callback, disable_pbar, *args, **kwargs)
        if not samples.isfinite().all():
            raise FloatingPointError("The sampler's result holds values that are not numbers.")
        if override:
            self.runs.append(override.run)
        if not self._reference:
            self.samples[noise.shape] = samples.to("cpu", copy=True)
            model, shapes = guider.model_patcher, kwargs.get("latent_shapes") or [noise.shape]
            can_skip = is_patched and _can_skip(model, shapes)
            self.stages.append(Stage(type(model.model).__name__, tuple(shapes[0]), steps, is_patched, can_skip))
        return samples

    def _time(self, executor: Any, guider: Any, sigmas: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Reading a value waits for the device."""
        sigmas[0].item()
        started = time.perf_counter()
        samples = executor(guider, sigmas, *args, **kwargs)
        samples.flatten()[0].item()
        self.seconds += time.perf_counter() - started
        return samples


def _take_out(model: Any, patch: Override) -> None:
    wrappers.detach(model)
    model.remove_attachments(wrappers.KEY)
    options = model.model_options["transformer_options"]
    del options[patch.slot]
    if patch.earlier:
        options[patch.slot] = patch.earlier


def _can_skip(model: Any, shapes: list[torch.Size]) -> bool:
    """By the plan for a call of the video's tokens alone."""
    network = uncompiled(model.get_model_object("diffusion_model"))
    if not (layout := layout_of(PassInputs(network, shapes, 0, {}, model.model.latent_format))):
        return False
    x = torch.empty(shapes[0][0], head_count(network), layout.video, USUAL_HEAD_DIM, dtype=torch.half, device="meta")
    spec, _ = validate(x, x, x, Options("sla", sparsity=Settings.sparsity))
    chosen = plan(spec, known_machine(model.load_device))
    return not isinstance(chosen, Refusal) and chosen.mode == "sla"
