"""A ComfyUI pack for the tests of the default mode."""

import sys

import torch
from aiohttp import web
from comfy_execution.graph_utils import GraphBuilder
from server import PromptServer

import nodes


class DescribeModel:
    """What a model holds, once the sampler has used it."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "describe", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "samples": ("LATENT",)}}

    def describe(self, model, samples):
        wrappers = [f"{kind} {key}" for kind, by_key in model.wrappers.items() for key in by_key]
        hooks = sum(len(module._forward_pre_hooks) for module in model.model.modules())
        return {"ui": {"holds": [repr(model.model_options), *model.attachments, *wrappers, *model.callbacks, hooks]}}


class SampleWithGradients(nodes.KSampler):
    """ComfyUI's LoRA trainer also leaves inference mode, and then calls a guider."""

    def sample(self, **inputs):
        with torch.inference_mode(False):
            return super().sample(**inputs)


class ExpandsIntoSampler(nodes.KSampler):
    def sample(self, **inputs):
        graph = GraphBuilder()
        sampler = graph.node("KSampler", **inputs)
        return {"result": (sampler.out(0),), "expand": graph.finalize()}


class ExpandsIntoAnything(ExpandsIntoSampler):
    RETURN_TYPES = ("*",)


@PromptServer.instance.routes.get("/tests/patched")
async def patched(_):
    """ComfyUI's functions and methods whose code is the pack's."""
    found = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("comfy", "comfy_execution", "execution", "nodes", "server"):
            for owner in (module, *(x for x in list(vars(module).values()) if isinstance(x, type))):
                functions = {key: x for key, x in list(vars(owner).items()) if isinstance(x, type(patched))}
                found += [key for key, x in functions.items() if "attention-patch" in x.__code__.co_filename]
    # ComfyUI itself imports these, from the stand-in.
    found = [key for key in found if not key.startswith("sageattn")]
    return web.json_response(found)


NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (DescribeModel, SampleWithGradients, ExpandsIntoSampler, ExpandsIntoAnything)
}
