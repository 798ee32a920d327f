"""One patched model: finds its attention modules, and reads from its inputs what each pass through it must know."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ..kernels.errors import KernelError
from ..kernels.planner.plan import Refusal
from ..kernels.torch_sdpa import Folded
from ..runtime.model_pass import CROSS_ATTENTION, NOT_MAIN, NOT_VIDEO, UNLOCATED, current
from ..runtime.report import verdict
from ..runtime.report.stopwatch import Stopwatch, can_time
from .families import Family, family_of, numbered_blocks, uncompiled
from .forecasting import StepForecast
from .generation import Generation
from .interception import Site
from .model_pass import Caller, PipelinePass, VideoAttention
from .timesteps import as_sigmas
from .wan_animate import FrameByFrame

if TYPE_CHECKING:
    from .patch import Patch

NO_FORECAST = "No step was forecast: that needs one of the listed models, and the scheduler that makes its timesteps."
NEVER_CALLED = (
    "Never called: no call of torch's scaled_dot_product_attention came from {}."
    " If it has another attention backend, call set_attention_backend('native') on it."
    " If it is compiled, run it under torch.no_grad()."
)


class _Hook:
    """torch runs a model's hooks outside its compiled graph, and libraries that wrap `forward` leave them alone."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    @torch.compiler.disable
    def __call__(self, model: Module, *args: Any) -> None:
        if self._function:
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model is unpatched."""
        return _Hook, ()


class ModelPatch:
    def __init__(self, model: Module, outer: Module, patch: Patch) -> None:
        """`outer` is what the pipeline calls: the model, or a wrapper around it."""
        self.model, self._outer, self.patch = model, weakref.ref(outer), patch
        self._family = family_of(model)
        self._parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
        self._blocks = len({number for number, _ in numbered_blocks(model)}) if self._family else 0
        self._called_in: Generation | None = None
        self._sites = [
            Site(module, functools.partial(self._attend, caller)) for module, caller in self._attention_modules()
        ]
        self._processors = FrameByFrame.for_each(model) if self._family and patch.settings.mode != "dense" else []
        self._hooks = [
            model.register_forward_pre_hook(_Hook(self._begin), with_kwargs=True),
            model.register_forward_hook(_Hook(self._end), always_call=True),
        ]

    def remove(self) -> None:
        for site in self._sites:
            site.remove()
        for hook in self._hooks:
            hook.remove()
        for processor in self._processors:
            processor.end()
        self._sites, self._hooks, self._processors = [], [], []

    def _attention_modules(self) -> Iterator[tuple[Module, Caller]]:
        if not self._family:
            # diffusers gives each attention module a processor. In any other model, the calls may be anywhere.
            modules = [module for module in self.model.modules() if hasattr(module, "set_processor")]
            yield from ((module, UNLOCATED) for module in modules or [self.model])
            return
        if self._family.side_blocks:
            side = getattr(self.model, self._family.side_blocks).modules()
            yield from ((module, NOT_MAIN) for module in side if hasattr(module, "processor"))
        # What else lies outside the blocks, such as a text refiner, is small and stays exact.
        for number, block in numbered_blocks(self.model):
            for name, module in uncompiled(block).named_children():
                if name == self._family.attention:
                    yield module, VideoAttention(module, number, self._family.masks_padded_queries)
                elif hasattr(module, "processor"):
                    yield module, NOT_VIDEO if name == "audio_attn1" else CROSS_ATTENTION

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for site in self._sites:
            site.repair()
        for processor in self._processors:
            processor.begin()
        device = next((x.device for x in _tensors((args, kwargs))), torch.device("cpu"))
        model_pass = PipelinePass(self.patch.generation_on(device), self._blocks, id(self))
        if self._family and (self.patch.settings.mode == "sla" or self.patch.settings.forecast):
            # Bad inputs are the model's to report. Those of another release of diffusers leave the pass dense.
            with contextlib.suppress(AttributeError, IndexError, KeyError, TypeError, ValueError):
                self._read_inputs(self._family, args, kwargs, model_pass, device)
        if can_time(device):
            model_pass.stopwatch = Stopwatch(device)
            model_pass.stopwatch.start()
        # An interrupt leaves its pass behind.
        stale = self._own_pass()
        model_pass.outer = stale.outer if stale else current.model_pass
        current.model_pass = model_pass

    def _read_inputs(
        self,
        family: Family,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        model_pass: PipelinePass,
        device: torch.device,
    ) -> None:
        given, generation = self._named(args, kwargs), model_pass.generation
        sigma, sigmas = self._sigmas(args, kwargs)
        if sigmas and generation.settings.forecast and not generation.forecast:
            shares_left = sigmas[sigmas.index(sigma) :]
            generation.forecast = StepForecast(generation, self.patch.scheduler(), shares_left, self.patch.boundary)
        model_pass.step = model_pass.run.step(sigma, sigmas)
        # Without a schedule, the next pass may be of another video.
        if sigmas:
            latent = _tensors(given[self._parameters[0].name])[0]
            model_pass.orders = model_pass.run.orders.begin_pass(model_pass.step, device, latent, window=id(self))
            model_pass.head_shares = model_pass.run.head_shares(model_pass.step, id(self))
        if self.patch.settings.references == "exact":
            model_pass.references = family.references(self.model.config, given)
        # Last, because nothing is skipped without it.
        model_pass.layout = family.layout(self.model.config, given)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = {x.name: x.default for x in self._parameters if x.default is not x.empty}
        return given | {x.name: value for x, value in zip(self._parameters, args, strict=False)} | kwargs

    def _sigmas(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[float, list[float]]:
        assert self._family
        timestep = torch.as_tensor(self._family.timestep(self._named(args, kwargs)))
        return as_sigmas(float(timestep.max()), self.patch.scheduler())

    def _is_of_this_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        sigma, sigmas = self._sigmas(args, kwargs)
        return bool(sigmas) and sigmas.index(sigma) == self.patch.scheduler().step_index

    def _end(self, args: tuple[Any, ...], output: Any) -> None:
        for processor in self._processors:
            processor.end()
        if not (model_pass := self._own_pass()):
            return
        current.model_pass = model_pass.outer
        # The output is None after an error.
        if output is None:
            model_pass.generation.end()
            return
        if model_pass.stopwatch:
            model_pass.stopwatch.stop()
        if model_pass.orders:
            model_pass.orders.commit()
        model_pass.generation.add_pass(model_pass.stopwatch, _tensors(output))
        if forecast := model_pass.generation.forecast:
            forecast.after_pass(self._outer() or self.model, output, self._is_of_this_step)
        elif model_pass.generation.settings.forecast:
            model_pass.generation.warn(NO_FORECAST)
        # A cache may skip every block of a later pass.
        if model_pass.was_called:
            self._called_in = model_pass.generation
        self._judge(model_pass.generation)

    def _judge(self, generation: Generation) -> None:
        name, settings = type(self.model).__name__, generation.settings
        if self._called_in is not generation:
            problem = NEVER_CALLED.format(name)
        elif not (reasons := verdict.why_mode_unused(generation)):
            return
        elif settings.mode == "sla":
            problem = f"sla skipped nothing in {name}: {reasons}."
        else:
            problem = f"{name} ran exact attention only: {reasons}."
        # `auto` names no kernel.
        if settings.strict and (settings.mode != "auto" or self._called_in is not generation):
            raise KernelError(problem)
        generation.warn(problem)

    def _attend(self, caller: Caller, call: Folded | Refusal, on_torch: Callable[[], Tensor]) -> Tensor:
        # Gradient checkpointing, and whoever calls `forward` itself, run attention outside a pass.
        model_pass = self._own_pass() or PipelinePass(self.patch.generation, self._blocks, id(self))
        return model_pass.attend(caller, call, on_torch)

    def _own_pass(self) -> PipelinePass | None:
        model_pass = current.model_pass
        return model_pass if isinstance(model_pass, PipelinePass) and model_pass.model_id == id(self) else None


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]
