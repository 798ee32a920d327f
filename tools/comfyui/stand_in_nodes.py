"""A ComfyUI pack of its own, which lets the Wan workflow run without a text encoder or a VAE, and times it."""

from __future__ import annotations

import functools
import sys
import time
from typing import Any
from unittest import mock

import torch
from comfy.latent_formats import Wan21
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import ComfyExtension, io

_step_ends: list[float] = []
_start: list[float] = []


class RandomConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Int.Input("seed"), io.Int.Input("width", default=4096, max=4096, optional=True)]
        inputs.append(io.Int.Input("tokens", default=512, optional=True))
        return io.Schema("RandomConditioning", inputs=inputs, outputs=[io.Conditioning.Output()])

    @classmethod
    def execute(cls, seed: int, width: int = 4096, tokens: int = 512) -> io.NodeOutput:
        return io.NodeOutput([[torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(seed)), {}]])


class WithoutVAEScaling(io.ComfyNode):
    """The latent as the model made it, before the sampler scaled it for Wan's VAE."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("WithoutVAEScaling", inputs=[io.Latent.Input("samples")], outputs=[io.Latent.Output()])

    @classmethod
    def execute(cls, samples: Any) -> io.NodeOutput:
        return io.NodeOutput({"samples": Wan21().process_in(samples["samples"])})


class LatentAsImages(io.ComfyNode):
    """The small models' latents are their pictures, two pixels by two to a cell."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("LatentAsImages", inputs=[io.Latent.Input("samples")], outputs=[io.Image.Output()])

    @classmethod
    def execute(cls, samples: Any) -> io.NodeOutput:
        frames = torch.pixel_shuffle(samples["samples"].transpose(1, 2).flatten(0, 1), 2)
        return io.NodeOutput((frames[:, :3].movedim(1, 3) / 2 + 0.5).clamp(0, 1))


class TimeSteps(io.ComfyNode):
    """`run` only keeps ComfyUI from answering out of its cache. `real_steps` overrule those that a forecast chooses."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.String.Input("run"), io.String.Input("real_steps", optional=True)]
        return io.Schema("TimeSteps", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: Any, run: str, real_steps: str = "") -> io.NodeOutput:
        timed = model.clone()
        timed.add_wrapper(WrappersMP.OUTER_SAMPLE, _time_steps)
        timed.add_wrapper(WrappersMP.SAMPLER_SAMPLE, _time_start)
        if real_steps:
            timed.add_wrapper(WrappersMP.OUTER_SAMPLE, functools.partial(_keep_to, list(map(int, real_steps.split()))))
        return io.NodeOutput(timed)


def _keep_to(real_steps: list[int], executor: Any, *args: Any, **kwargs: Any) -> Any:
    """The planner still does all its work, so that its time counts."""
    (module,) = (module for name, module in list(sys.modules.items()) if name.endswith(".runtime.forecast.planner"))
    plan = module.Planner.next_real

    def next_real(planner: Any, known: Any = ()) -> int:
        planned = plan(planner, known)
        return next((step for step in real_steps if step > (known or planner.known)[-1]), planned)

    with mock.patch.object(module.Planner, "next_real", next_real):
        return executor(*args, **kwargs)


def _time_start(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """By now the model is loaded."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    _start[:] = [time.perf_counter()]
    return executor(*args, **kwargs)


def _time_steps(executor: Any, *args: Any, **kwargs: Any) -> Any:
    def after_step(*step: object) -> None:
        args[5](*step)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        _step_ends.append(time.perf_counter())

    _step_ends.clear()
    # The sampler's callback is the sixth argument.
    return executor(*args[:5], after_step, *args[6:], **kwargs)


class CopyInput(io.ComfyNode):
    """EasyCache adds to the model's input in place. In fp32, as on a CPU, that is ComfyUI's own latent."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("CopyInput", inputs=[io.Model.Input("model")], outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: Any) -> io.NodeOutput:
        model = model.clone()
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda run, x, *args, **kwargs: run(x.clone(), *args, **kwargs))
        return io.NodeOutput(model)


class StepEnds(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema("StepEnds", inputs=[io.Latent.Input("samples")], is_output_node=True)

    @classmethod
    def execute(cls, samples: Any) -> io.NodeOutput:
        return io.NodeOutput(ui={"seconds": list(_step_ends), "start": list(_start)})


class StandIns(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [RandomConditioning, WithoutVAEScaling, LatentAsImages, TimeSteps, CopyInput, StepEnds]


async def comfy_entrypoint() -> StandIns:
    return StandIns()
