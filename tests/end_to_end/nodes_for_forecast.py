"""A ComfyUI pack for the tests of forecasting."""

import gc
import itertools
import math

import comfy.model_sampling
import torch
from aiohttp import web
from comfy.patcher_extension import WrappersMP
from server import PromptServer


class ModelNode:
    RETURN_TYPES, FUNCTION, INPUTS = ("MODEL",), "patch", ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), **dict(cls.INPUTS)}}

    def patch(self, model, **inputs):
        self.change(model := model.clone(), **inputs)
        return (model,)


class PredictsNoise(ModelNode):
    """The same denoiser, with Stable Diffusion's sigmas and scaling."""

    def change(self, model):
        class Sampling(comfy.model_sampling.ModelSamplingDiscrete, comfy.model_sampling.EPS):
            def timestep(self, sigma):
                return 1000 * sigma / (1 + sigma)

            def calculate_input(self, sigma, noise):
                return noise / (1 + sigma.view(-1, 1, 1, 1, 1))

            def calculate_denoised(self, sigma, model_output, model_input):
                sigma = sigma.view(-1, 1, 1, 1, 1)
                return (model_input - sigma * model_output) / (1 + sigma)

        model.add_object_patch("model_sampling", Sampling())


class KnownVelocity(ModelNode):
    """Random weights have no smooth path, so their output gives way to one."""

    INPUTS = (("rough_audio", ("BOOLEAN",)),)

    def change(self, model, rough_audio):
        def denoise(executor, x, t, *arguments, latent_shapes, **keywords):
            executor(x, t, *arguments, latent_shapes=latent_shapes, **keywords)
            denoised = x * (1 - t) / ((1 - t) ** 2 + t**2)
            audio = denoised[..., math.prod(latent_shapes[0][1:]) :]
            audio += rough_audio * 0.2 * torch.randn_like(audio)
            return denoised

        model.add_wrapper(WrappersMP.APPLY_MODEL, denoise)


class SkipsBlocksAtTimes(ModelNode):
    """A cache that does not call itself one."""

    def change(self, model):
        passes = [itertools.count()]

        def run_block(given, extra):
            return given if next(passes[0]) % 2 else extra["original_block"](given)

        def sample(executor, *arguments, **keywords):
            passes[0] = itertools.count()
            return executor(*arguments, **keywords)

        model.set_model_patch_replace(run_block, "dit", "double_block", 3)
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, sample)


@PromptServer.instance.routes.get("/tests/forecast_tensors")
async def forecast_tensors(_):
    forecasters = [x for x in gc.get_objects() if type(x).__name__ == "Forecaster"]
    assert forecasters
    return web.json_response(sum(len(x._velocities) + (x.offset is not None) + bool(x.parts) for x in forecasters))


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (PredictsNoise, KnownVelocity, SkipsBlocksAtTimes)}
