"""A ComfyUI pack for the tests: nodes that keep calls from the hook, or compile the model."""

import functools
import sys
import threading
import types
from unittest import mock

import comfy.ldm.modules.attention as host
import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import torch
from aiohttp import web
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_api.torch_helpers import set_torch_compile_wrapper
from server import PromptServer

HOSTS_OWN = host.optimized_attention


class ModelNode:
    RETURN_TYPES, FUNCTION, INPUTS = ("MODEL",), "apply", ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), **dict.fromkeys(cls.INPUTS, ("STRING",))}}


class WithoutOptions(torch.nn.Module):
    """Stands in a block's place for the time of a pass, and calls it without `transformer_options`."""

    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x, transformer_options=None, **rest):
        return self.run(x, **rest)


def replace_each_block(model, call):
    """`call` gets the block's number, the block and its arguments. Each card has its own copy of the blocks."""

    def run_model(executor, *arguments, **keywords):
        blocks = executor.class_obj.blocks
        stand_ins = [WithoutOptions(functools.partial(call, *numbered)) for numbered in enumerate(blocks)]
        with mock.patch.dict(executor.class_obj._modules, blocks=torch.nn.ModuleList(stand_ins)):
            return executor(*arguments, **keywords)

    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, run_model)


class Cache(ModelNode):
    """Runs Wan's blocks without `transformer_options`, as TeaCache and MagCache do."""

    INPUTS = ("skips",)

    def apply(self, model, skips):
        model = model.clone()
        replace_each_block(model, lambda number, block, x, **rest: x if str(number) in skips else block(x, **rest))
        return (model,)


class Bystanders(ModelNode):
    """Calls ComfyUI's attention between two blocks, and from another thread during one. Both must stay exact."""

    def apply(self, model):
        model, device = model.clone(), comfy.model_management.get_torch_device()
        x = torch.randn(1, 768, 128, generator=torch.Generator().manual_seed(0)).to(device)
        exact = HOSTS_OWN(x, x, x, 1)

        def is_exact():
            return torch.allclose(host.optimized_attention(x, x, x, 1), exact, rtol=0, atol=1e-3)

        def from_another_thread(*_):
            results = []
            (thread := threading.Thread(target=lambda: results.append(is_exact()))).start()
            thread.join()
            assert results == [True]

        def run_block(_, block, hidden, **rest):
            assert is_exact()
            with block.ffn.register_forward_hook(from_another_thread):
                return block(hidden, **rest)

        replace_each_block(model, run_block)
        return (model,)


class PlainFallback(ModelNode):
    """A hook that gets ComfyUI's own attention by calling it again, with no options."""

    def apply(self, model):
        def hook(_func, q, k, v, heads, *_, **__):
            return host.optimized_attention(q, k, v, heads)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = hook
        return (model,)


class OwnForward(ModelNode):
    """Replaces a layer's `forward` in some of Wan's blocks, as KJNodes' patches do."""

    INPUTS = ("layer", "blocks", "through")

    def apply(self, model, layer, blocks, through):
        def forward(self, x, other, **_):
            context = other if layer == "cross_attn" else x
            q, k, v = self.norm_q(self.q(x)), self.norm_k(self.k(context)), self.v(context)
            if through == "host":
                return self.o(host.optimized_attention(q, k, v, self.num_heads))
            attend = sageattn() if through == "sage" else torch.nn.functional.scaled_dot_product_attention
            out = attend(*(y.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for y in (q, k, v)))
            return self.o(out.transpose(1, 2).flatten(2))

        model = model.clone()
        for block in blocks:
            name = f"diffusion_model.blocks.{block}.{layer}"
            model.add_object_patch(f"{name}.forward", types.MethodType(forward, model.get_model_object(name)))
        return (model,)


def sageattn():
    from sageattention import sageattn

    return sageattn


class SageHook(ModelNode):
    """Takes the hook for `sageattention`, as KJNodes' Sage node does."""

    def apply(self, model):
        def hook(_func, q, k, v, heads, *_, **__):
            return sageattn()(*(x.unflatten(2, (heads, -1)) for x in (q, k, v)), tensor_layout="NHD").flatten(2)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = hook
        return (model,)


class TakesLateSteps(ModelNode):
    """As ComfyUI's sparse node, it takes the hook again at every step, and hands on the calls that it leaves dense."""

    def apply(self, model):
        def take_hook(_model, _timestep, model_options):
            def hook(func, q, k, v, *others, **keywords):
                is_own = q.shape == k.shape and keywords["transformer_options"]["sigmas"][0] < 0.999
                return func(q, k, v, *others, **keywords) if is_own else earlier(func, q, k, v, *others, **keywords)

            options = model_options["transformer_options"]
            if getattr(earlier := options["optimized_attention_override"], "__name__", "") != "hook":
                options["optimized_attention_override"] = hook

        model = model.clone()
        model.add_callback(CallbacksMP.ON_PREPARE_STATE, take_hook)
        return (model,)


class FullPrecision(ModelNode):
    """Makes every call ask for full precision."""

    def apply(self, model):
        model = model.clone()
        options = model.model_options["transformer_options"]
        earlier = options["optimized_attention_override"]
        options["optimized_attention_override"] = functools.partial(earlier, low_precision_attention=False)
        return (model,)


graphs = []


def counting_backend(graph, inputs, **_):
    graphs.append([str(node.target) for node in graph.graph.nodes])
    # Inductor needs a C++ compiler for the CPU.
    return torch._dynamo.lookup_backend("inductor" if torch.cuda.is_available() else "aot_eager")(graph, inputs)


class FullGraph(ModelNode):
    """Compiles the blocks or the whole model. Only the whole one leaves out guards, as TorchCompileModel does."""

    INPUTS = ("what",)

    def apply(self, model, what):
        # As TorchCompileModel does: Dynamo cannot trace the loading of weights on demand.
        model = model.clone(disable_dynamic=True)
        blocks = range(len(model.get_model_object("diffusion_model").blocks))
        keys = [f"diffusion_model.blocks.{block}" for block in blocks] if what == "blocks" else ["diffusion_model"]
        options = None if what == "blocks" else {"guard_filter_fn": without_guards_on_the_options}
        set_torch_compile_wrapper(model, counting_backend, options, fullgraph=True, dynamic=False, keys=keys)
        return (model,)


def without_guards_on_the_options(guards):
    return ["transformer_options" not in guard.name for guard in guards]


@PromptServer.instance.routes.post("/tests/graphs")
async def take_graphs(request):
    """For each graph that was compiled since the last request, how often it holds our operator."""
    counts = [sum("hooked_attention" in target for target in graph) for graph in graphs]
    graphs.clear()
    if (await request.json()).get("reset"):
        torch.compiler.reset()
    return web.json_response(counts)


@PromptServer.instance.routes.get("/tests/leftovers")
async def leftovers(_):
    """The modules whose attention is not ComfyUI's own, and the hooks on loaded models."""
    modules = {name: vars(module) for name, module in list(sys.modules.items()) if name.startswith("comfy.")}
    changed = [name for name, names in modules.items() if names.get("optimized_attention", HOSTS_OWN) is not HOSTS_OWN]
    layers = [layer for loaded in comfy.model_management.loaded_models() for layer in loaded.model.modules()]
    hooks = [type(layer).__name__ for layer in layers if layer._forward_pre_hooks or layer._forward_hooks]
    return web.json_response(changed + hooks)


class TinySeedVR2:
    RETURN_TYPES, FUNCTION = ("MODEL", "CONDITIONING", "LATENT"), "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    # With a card, ComfyUI would leave the weights unallocated until a file fills them.
    @mock.patch("comfy.memory_management.aimdo_enabled", False)
    def make(self):
        torch.manual_seed(0)
        kind, device = comfy.supported_models.SeedVR2, comfy.model_management.get_torch_device()
        size = dict(vid_dim=128, txt_in_dim=32, heads=1, num_layers=2, mm_layers=1, expand_ratio=1)
        config = kind(kind.unet_config | size | dict(norm_eps=1e-5, mlp_type="normal"))
        config.set_inference_dtype(torch.bfloat16 if device.type == "cuda" else torch.float32, None)
        model = config.get_model({})
        for weight in model.diffusion_model.parameters():
            weight.data.copy_(torch.randn(weight.shape) * weight[0].numel() ** -0.5)
        conditioning = [[torch.randn(1, 7, 32), {"condition": torch.randn(1, 17, 1, 32, 32)}]]
        patcher = comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))
        return patcher, conditioning, {"samples": torch.randn(1, 16, 1, 32, 32)}


NODES = (Cache, Bystanders, PlainFallback, OwnForward, SageHook, TakesLateSteps, FullPrecision, FullGraph, TinySeedVR2)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in NODES}
