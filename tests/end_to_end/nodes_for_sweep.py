"""A ComfyUI pack for the tests of Attention Sweep."""

import collections
import gc
import time

import torch
from aiohttp import web
from comfy.patcher_extension import WrappersMP
from server import PromptServer

passed = collections.Counter()


class Tap:
    """Counts the values that pass it."""

    RETURN_TYPES, FUNCTION = ("*",), "tap"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",), "name": ("STRING",)}}

    def tap(self, value, name):
        passed[name] += 1
        return (value,)


class PacedModel:
    """Each pass takes so long, and the first of a sampler's node much longer, as when it loads or compiles."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "seconds": ("FLOAT",), "first": ("FLOAT",)}}

    def patch(self, model, seconds, first):
        seen = []

        def wait(executor, *arguments, **keywords):
            patcher = executor.class_obj.current_patcher
            time.sleep(seconds if patcher in seen else first)
            seen.append(patcher)
            return executor(*arguments, **keywords)

        (model := model.clone()).add_wrapper(WrappersMP.APPLY_MODEL, wait)
        return (model,)


class FailsIn:
    """Raises in one mode, and gives NaN in another."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "raises": ("STRING",), "spoils": ("STRING",)}}

    def patch(self, model, raises, spoils):
        def run(executor, *arguments, **keywords):
            patch = executor.class_obj.current_patcher.attachments.get("attention_patch")
            mode = patch.settings.mode if patch else "none"
            if mode == raises:
                raise torch.OutOfMemoryError("<b>no room</b> for /home/someone/secret.safetensors")
            return executor(*arguments, **keywords) * (torch.nan if mode == spoils else 1)

        (model := model.clone()).add_wrapper(WrappersMP.APPLY_MODEL, run)
        return (model,)


class Enlarged:
    """To any size and number of frames."""

    RETURN_TYPES, FUNCTION = ("IMAGE",), "enlarge"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"images": ("IMAGE",), **dict.fromkeys(("frames", "height", "width"), ("INT",))}}

    def enlarge(self, images, frames, height, width):
        volume = torch.nn.functional.interpolate(images.movedim(3, 0)[None], (frames, height, width))
        return (volume[0].movedim(0, 3),)


class ImagesAsAudio:
    RETURN_TYPES, FUNCTION = ("AUDIO",), "convert"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"images": ("IMAGE",)}}

    def convert(self, images):
        return ({"waveform": images.reshape(1, 2, -1) - 0.5, "sample_rate": 8000},)


@PromptServer.instance.routes.get("/tests/passed")
async def count_passed(_):
    return web.json_response(passed)


@PromptServer.instance.routes.get("/tests/frames_held/{height}")
async def frames_held(request):
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.ndim == 4]
    return web.json_response([list(x.shape) for x in tensors if x.shape[1] == int(request.match_info["height"])])


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (Tap, PacedModel, FailsIn, Enlarged, ImagesAsAudio)}
