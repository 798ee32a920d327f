"""A ComfyUI pack for the tests of a whole sparse run."""

import torch


class OneClipAtATime:
    """As a wrapper that cuts a video into tiles, and runs the model on each."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        def run(apply_model, given):
            parts = zip(
                *(x.split(1) for x in (given["input"], given["timestep"], given["c"]["c_crossattn"])), strict=True
            )
            return torch.cat([apply_model(x, t, **given["c"] | {"c_crossattn": text}) for x, t, text in parts])

        (model := model.clone()).set_model_unet_function_wrapper(run)
        return (model,)


class Seeded:
    """Train LoRA draws its first weights before it reads its seed. `run` only keeps ComfyUI from using its cache."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "seed"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "run": ("STRING",)}}

    def seed(self, model, run):
        torch.manual_seed(0)
        return (model,)


class SumOfLora:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "show", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"lora": ("LORA_MODEL",)}}

    def show(self, lora):
        return {"ui": {"sums": [float(x.double().square().sum()) for x in lora.values()]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (OneClipAtATime, Seeded, SumOfLora)}
