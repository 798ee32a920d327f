"""Forecasts a pipeline's steps. It stands in for the scheduler's `step`, which gets the velocity after CFG.

In a forecast step the pipeline still calls its model, which then gives its last output at no cost, to be thrown away.
Both stand-ins last for one step, and give way to any call that is not of this generation.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from ..runtime.forecast.forecaster import OTHER_CACHE
from ..runtime.run import SamplingRun

NO_FLOW = "only a flow model's scheduler can be forecast, as that of Wan, HunyuanVideo, LTX-Video or Flux"
SEVERAL_OUTPUTS = "this model also makes audio, which has a scheduler of its own"
CALL = "_compiled_call_impl"
"""What a module's call runs in place of its hooks, its offloading and its graph."""

IsOwnCall = Callable[[tuple[Any, ...], dict[str, Any]], bool]


class StepForecast:
    def __init__(self, run: SamplingRun, scheduler: Any, shares_left: list[float], boundary: float | None) -> None:
        """`shares_left` are of this step and the later ones. At the timestep `boundary`, a second expert takes over."""
        self._scheduler, self._timesteps = scheduler, scheduler.timesteps
        count, config = len(shares_left) - 1, scheduler.config
        is_flow = "FlowMatch" in type(scheduler).__name__ or config.get("use_flow_sigmas")
        sigmas = scheduler.sigmas.tolist()[-count - 1 :] if is_flow else shares_left
        # Mochi counts from 0 to 1, and so has its velocities the other way round.
        self._sign = -1 if config.get("invert_sigmas") else 1
        sigmas = [1 - sigma for sigma in sigmas] if self._sign < 0 else sigmas
        breaks = [int((self._timesteps[-count:] >= boundary).sum())] if boundary else []
        self.forecaster = run.start_forecast(shares_left, sigmas, set(breaks) - {0, count})
        if not is_flow:
            self.forecaster.stand_down(NO_FLOW)
        self._last_pass: tuple[Module, Any, IsOwnCall] | None = None
        self._is_forecast = False
        self._undo: list[Callable[[], object]] = []

    def after_pass(self, module: Module, output: Any, is_own_call: IsOwnCall) -> None:
        """`module` is what the pipeline calls, and `is_own_call` says whether arguments are of the scheduler's step."""
        if sum(isinstance(x, Tensor) for x in tree_leaves(output)) > len(self._batch_of(output)):
            self.forecaster.stand_down(SEVERAL_OUTPUTS)
        if getattr(module, "is_cache_enabled", False):
            self.forecaster.stand_down(OTHER_CACHE.format("enable_cache"))
        if self._is_forecast:
            # Another model than the one that was stood in for.
            self.forecaster.forecast_steps.pop()
            self.forecaster.restart()
        self.end_step()
        if self.forecaster.is_active:
            self._last_pass = module, output, is_own_call
            self._stand_in(self._scheduler, "step", types.MethodType(self._step, self._scheduler))
        else:
            self.end()

    def end_step(self) -> None:
        self._is_forecast = False
        while self._undo:
            self._undo.pop()()

    def end(self) -> None:
        self.end_step()
        self.forecaster.end()
        self._last_pass = None

    @staticmethod
    def _batch_of(output: Any) -> list[Any]:
        """Z-Image gives a list of pictures."""
        return output[0] if isinstance(output[0], list) else [output[0]]

    def _stand_in(self, owner: object, name: str, value: object) -> None:
        own = vars(owner)
        self._undo.append(partial(own.__setitem__, name, own[name]) if name in own else partial(own.pop, name))
        own[name] = value

    def _step(
        self, scheduler: Any, model_output: Tensor, timestep: Any, sample: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        forecaster, is_forecast = self.forecaster, self._is_forecast
        if scheduler is not self._scheduler:
            return type(scheduler).step(scheduler, model_output, timestep, sample, *args, **kwargs)
        self.end_step()
        if scheduler.timesteps is not self._timesteps:
            self.end()
            return scheduler.step(model_output, timestep, sample, *args, **kwargs)

        if forecaster.offset is not None:
            sample = (sample - forecaster.offset).to(sample.dtype)
        if forecaster.step < 0:
            forecaster.begin(forecaster.sigmas[0], sample)
        if is_forecast:
            model_output = forecaster.forecast().mul_(self._sign).to(model_output.dtype)
        else:
            forecaster.record(model_output * self._sign)
        result = scheduler.step(model_output, timestep, sample, *args, **kwargs)

        latent, offset = result[0], forecaster.offset
        if forecaster.step + 1 >= forecaster.steps:
            self.end()
        elif forecaster.begin(forecaster.sigmas[forecaster.step + 1], latent):
            self._skip_the_model()
        if offset is None:
            return result
        latent = (latent + offset).to(latent.dtype)
        return (latent, *result[1:]) if isinstance(result, tuple) else type(result)(**{**result, "prev_sample": latent})

    def _skip_the_model(self) -> None:
        assert self._last_pass
        module, output, is_own_call = self._last_pass

        def call(*args: Any, **kwargs: Any) -> Any:
            if self._scheduler.timesteps is self._timesteps and is_own_call(args, kwargs):
                return tree_map_only(Tensor, Tensor.clone, output)
            self.end()
            return module(*args, **kwargs)

        self._is_forecast = True
        self._stand_in(module, CALL, call)
        self._stand_in(self._scheduler, "step", types.MethodType(self._step, self._scheduler))
