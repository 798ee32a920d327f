"""A ComfyUI pack for the tests: tiny random models from ComfyUI's own classes, and nodes that watch or disturb them."""

import contextlib
import dataclasses
import importlib.util
import itertools
import logging
import os
import sys
import threading
import time
from unittest import mock

import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import folder_paths
import torch
from aiohttp import web
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_execution.graph_utils import GraphBuilder
from server import PromptServer

import nodes

TEXT = 19
WAN = dict(image_model="wan2.1", model_type="t2v", dim=128, ffn_dim=8, num_heads=1, num_layers=3, text_dim=32)
FLUX = dict(vec_in_dim=8, context_in_dim=32, hidden_size=128, mlp_ratio=1, num_heads=1, depth=1, depth_single_blocks=2)
FLUX |= dict(axes_dim=[16, 56, 56], theta=256, qkv_bias=True, guidance_embed=False, in_channels=16, out_channels=16)
HUNYUAN = dict(patch_size=[1, 2, 2], byt5=False, meanflow=False, meanflow_sum=False, use_cond_type_embedding=False)
LTX = dict(num_layers=3, num_attention_heads=1, attention_head_dim=64, cross_attention_dim=64, caption_channels=32)
LTX_AUDIO = dict(audio_num_attention_heads=1, audio_attention_head_dim=64, audio_cross_attention_dim=64)
LTX_AUDIO |= dict(connector_num_layers=0, caption_channels=16)
H3 = dict(
    hidden_size=64, num_layers=3, token_refiner_num_layers=1, num_attention_heads=1, ffn_hidden_size=8, text_dim=32
)
MOCHI = dict(in_channels=12, hidden_size_x=192, hidden_size_y=32, depth=3, num_heads=2, t5_feat_dim=32, use_t5=True)
MOCHI |= dict(mlp_ratio_x=64, mlp_ratio_y=1.5, learn_sigma=False, use_extended_posenc=True, qk_norm=True)
MOCHI |= dict(posenc_preserve_area=True)
COG = dict(num_attention_heads=1, attention_head_dim=64, in_channels=16, text_embed_dim=32, num_layers=3)
QWEN = dict(num_layers=3, num_attention_heads=1, joint_attention_dim=32)
FLUX_2 = dict(in_channels=128, out_channels=128, patch_size=1, txt_ids_dims=[3], axes_dim=[32] * 4, vec_in_dim=None)
FLUX_2 |= dict(global_modulation=True, mlp_silu_act=True, ops_bias=False, default_ref_method="index")
CHROMA = dict(in_channels=64, out_channels=64, in_dim=64, out_dim=128, hidden_dim=16, n_layers=1)
CHROMA |= {key: value for key, value in FLUX.items() if key not in (*CHROMA, "guidance_embed", "vec_in_dim")}
LUMINA = dict(in_channels=16, dim=256, n_layers=3, n_refiner_layers=0, n_heads=2, n_kv_heads=1, cap_feat_dim=32)
LUMINA |= dict(axes_dims=[32, 48, 48], ffn_dim_multiplier=0.1, qk_norm=True)
Z_IMAGE = LUMINA | dict(z_image_modulation=True, pad_tokens_multiple=32, siglip_feat_dim=8)
KREA = dict(features=128, txtdim=16, txtlayers=2, heads=1, kvheads=1, txtheads=1, txtkvheads=1, multiplier=1, layers=3)
KANDINSKY = dict(in_text_dim=32, in_text_dim2=8, time_dim=16, model_dim=64, ff_dim=8, num_visual_blocks=3)
COSMOS = dict(max_img_h=64, max_img_w=64, max_frames=8, in_channels=16, out_channels=16, patch_spatial=2)
COSMOS |= dict(patch_temporal=1, model_channels=128, num_blocks=3, num_heads=1, crossattn_emb_channels=32)
COSMOS |= dict(pos_emb_cls="rope3d", use_adaln_lora=True, adaln_lora_dim=8, mlp_ratio=1)
COSMOS_1 = dict(block_x_format="THWBD", extra_per_block_abs_pos_emb=True, extra_per_block_abs_pos_emb_type="learnable")
SD3 = dict(in_channels=16, depth=3, input_size=None, pos_embed_max_size=32, num_patches=32 * 32, adm_in_channels=8)
SD3 |= dict(context_embedder_config=dict(target="torch.nn.Linear", params=dict(in_features=32, out_features=192)))
AURA = dict(dim=64, n_layers=3, n_double_layers=1, n_heads=1, global_conddim=64, cond_seq_dim=32)
VIDEO, PICTURE = (1, 16, 3, 30, 34), (1, 16, 55, 57)

MODELS = {
    "wan": ("WAN21_T2V", WAN | dict(in_dim_ref_conv=16), [VIDEO]),
    "scail-2": ("WAN21_SCAIL2", WAN | dict(model_type="scail2", in_dim=20), [VIDEO]),
    "hunyuan": ("HunyuanVideo", FLUX | HUNYUAN | dict(vision_in_dim=None), [VIDEO]),
    "ltx": ("LTXV", LTX, [(1, 128, 5, 12, 13)]),
    "ltx-2": ("LTXAV", LTX | LTX_AUDIO, [(1, 128, 5, 12, 13), (1, 8, 800, 16)]),
    "h3": ("MiniMaxH3", H3 | dict(time_embed_hidden_size=16, time_embed_dim=16), [(1, 24, 3, 30, 34), (1, 32, 2, 70)]),
    "mochi": ("GenmoMochi", MOCHI, [(1, 12, 3, 30, 34)]),
    "cogvideox": (
        "CogVideoX_T2V",
        COG | dict(patch_size_t=2, use_rotary_positional_embeddings=True),
        [(1, 16, 5, 30, 34)],
    ),
    "kandinsky": ("Kandinsky5", KANDINSKY, [VIDEO]),
    "cosmos": ("CosmosT2V", COSMOS | COSMOS_1, [VIDEO]),
    "cosmos-2": ("CosmosT2IPredict2", COSMOS, [VIDEO]),
    "flux": ("Flux", FLUX | dict(patch_size=2, txt_ids_dims=[]), [PICTURE]),
    "flux-2": ("Flux2", FLUX | FLUX_2, [(1, 128, 27, 29)]),
    "chroma": ("Chroma", CHROMA | dict(patch_size=2, txt_ids_dims=[], vec_in_dim=None), [PICTURE]),
    "lumina": ("Lumina2", LUMINA, [PICTURE]),
    "z-image": ("ZImage", Z_IMAGE, [PICTURE]),
    "z-image with refiners": ("ZImage", Z_IMAGE | dict(n_refiner_layers=1), [PICTURE]),
    "krea": ("Krea2", KREA | dict(default_ref_method="index"), [(1, 16, 1, 55, 57)]),
    "sd3": ("SD3", SD3, [PICTURE]),
    "auraflow": ("AuraFlow", AURA, [(1, 4, 55, 57)]),
    "qwen": ("QwenImage", QWEN, [(1, 16, 1, 55, 57)]),
}
IS_OLD_HOST = not importlib.util.find_spec("comfy.memory_management")
"""As ComfyUI 0.3.64 is. It lacks some of the models, and refuses these options and those that are None here."""
LATER_OPTIONS = ("txt_ids_dims", "meanflow_sum", "use_cond_type_embedding")


def references(family, latent):
    """The conditions that add tokens to the sequence, or turn some of the latent's into references."""
    frame = torch.randn_like(latent[:, :, :1] if latent.ndim == 5 else latent[..., :20, :20])
    guides = torch.randint(8, (1, 3, 12 * 13) if IS_OLD_HOST else (1, 3, 12 * 13, 2))
    return {
        "wan": {"reference_latents": [frame], "context_latents": [frame[..., :10, :10]]},
        "scail-2": {"reference_latents": [frame], "pose_video_latent": torch.randn_like(latent[..., :14, :16])},
        "hunyuan": {"ref_latent": frame},
        "ltx": {"keyframe_idxs": guides},
        "ltx-2": {"keyframe_idxs": guides},
        "h3": {"minimax_keyframes": [{"latent": frame, "resolved_frame_index": 0}]},
    }.get(family, {"reference_latents": [frame[..., :20, :20]]})


class TinyModel:
    """`seed` changes the video's latent, and nothing else."""

    RETURN_TYPES, FUNCTION = ("MODEL", "CONDITIONING", "LATENT"), "make"

    @classmethod
    def INPUT_TYPES(cls):
        numbers = dict.fromkeys(("seed", "text"), ("INT",)) | dict.fromkeys(("referring", "subclass"), ("BOOLEAN",))
        families = [family for family, (name, *_) in MODELS.items() if hasattr(comfy.supported_models, name)]
        return {"required": {"family": (families,), **numbers}}

    def make(self, family, seed, text, referring, subclass):
        torch.manual_seed(0)
        name, options, shapes = MODELS[family]
        if IS_OLD_HOST:
            options = {key: value for key, value in options.items() if key not in LATER_OPTIONS and value is not None}
        kind = getattr(comfy.supported_models, name)
        config = kind(kind.unet_config | options)
        device = comfy.model_management.get_torch_device()
        config.set_inference_dtype(torch.bfloat16 if device.type == "cuda" else torch.float32, None)
        # With a card, ComfyUI would leave the weights unallocated until a file fills them.
        with contextlib.nullcontext() if IS_OLD_HOST else mock.patch("comfy.memory_management.aimdo_enabled", False):
            model = config.get_model({})
        weights = model.diffusion_model.state_dict()
        for key, x in weights.items():
            weights[key] = (
                torch.randn(x.shape) * x[0].numel() ** -0.5
                if x.ndim > 1
                else torch.full(x.shape, 1.0 * ("weight" in key or key.endswith("_norm.scale")))
            )
        # Some models keep a few layers in fp32.
        types = {key: x.dtype for key, x in model.diffusion_model.state_dict().items()}
        model.diffusion_model.load_state_dict({key: x.to(types[key]) for key, x in weights.items()})
        if subclass:
            model.diffusion_model.__class__ = type("NextYearsModel", (type(model.diffusion_model),), {})

        video, *audio = (torch.randn(shape) for shape in shapes)
        conditions = references(family, video) if referring else {}
        conditions |= {"pooled_output": torch.randn(1, 8)}
        if family in ("hunyuan", "mochi", "ltx"):
            conditions["attention_mask"] = (torch.arange(text) < text - 2)[None].long()
        if family == "lumina":
            conditions["attention_mask"] = torch.ones(1, text, dtype=torch.long)
        guided = "keyframe_idxs" in conditions
        changing = video[:, :, :-1] if guided else video
        changing.copy_(torch.randn(changing.shape, generator=torch.Generator().manual_seed(seed)))
        latent = {"samples": video}
        if audio:
            from comfy.nested_tensor import NestedTensor

            latent = {"samples": NestedTensor([video, *audio])}
        if guided:
            latent["noise_mask"] = (torch.arange(5) < 4).float().view(1, 1, 5, 1, 1)
        patcher = comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))
        return patcher, [[torch.randn(1, text, 32), conditions]], latent


class Witness:
    """Saves each attention call's inputs and output. It hands every call to the attention node before it."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "watch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "file": ("STRING",)}}

    def watch(self, model, file):
        model, calls = model.clone(), []
        options = model.model_options["transformer_options"]
        earlier = options["optimized_attention_override"]

        @torch.compiler.disable
        def witness(func, q, k, v, heads, mask=None, **keywords):
            out = earlier(func, q, k, v, heads, mask, **keywords)
            are_split = [keywords.get("skip_reshape")] * 3 + [keywords.get("skip_output_reshape")]
            tensors = [
                x if is_split else x.flatten(2).unflatten(2, (heads, -1)).transpose(1, 2)
                for x, is_split in zip((q, k, v, out), are_split, strict=True)
            ]
            calls.append([x if x is None else x.to("cpu", copy=True) for x in (*tensors, mask)])
            return out

        def save(executor, *arguments, **keywords):
            result = executor(*arguments, **keywords)
            torch.save(calls, os.path.join(folder_paths.get_output_directory(), file))
            return result

        options["optimized_attention_override"] = witness
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, save)
        return (model,)


class OtherAttention:
    """Behaves as other packs' attention nodes do."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "manner": ("STRING",)}}

    def patch(self, model, manner):
        model, own = model.clone(), set()

        def take_the_hook(options):
            earlier = options.get("optimized_attention_override")

            def hook(func, q, k, *arguments, **keywords):
                declines = earlier and manner != "replace" and q.shape != k.shape
                return earlier(func, q, k, *arguments, **keywords) if declines else func(q, k, *arguments, **keywords)

            def in_chunks(func, q, k, v, heads, *arguments, **keywords):
                """The tiny models have one head, so each chunk is all of it."""
                return [earlier(func, q, k, v, heads, *arguments, **keywords) for _ in range(4)][-1]

            if earlier not in own:
                own.add(hook)
                options["optimized_attention_override"] = in_chunks if manner == "four chunks" else hook

        def without_the_hook(executor, x, t, concat, text, control, options, **keywords):
            options = {key: value for key, value in options.items() if key != "optimized_attention_override"}
            return executor(x, t, c_concat=concat, c_crossattn=text, transformer_options=options, **keywords)

        if manner == "leave the hook unused":
            model.add_wrapper(WrappersMP.APPLY_MODEL, without_the_hook)
        else:
            take_the_hook(model.model_options["transformer_options"])
        if "each step" in manner:
            model.add_callback(CallbacksMP.ON_PREPARE_STATE, lambda _, __, x: take_the_hook(x["transformer_options"]))
        return (model,)


def pack_modules(suffix):
    return [module for name, module in list(sys.modules.items()) if "attention-patch" in name and name.endswith(suffix)]


class Spoil:
    """Makes a Wan's run go wrong in one place."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "spoil"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "where": ("STRING",)}}

    def spoil(self, model, where):
        model = model.clone()
        block = model.get_model_object("diffusion_model").blocks[-1]

        passes = itertools.count()

        def stop(*_):
            if where == "interrupt at the third pass" and next(passes) == 2:
                comfy.model_management.interrupt_current_processing()
                comfy.model_management.throw_exception_if_processing_interrupted()
            logging.warning("waiting to be interrupted" if where == "interrupt" else "not spoiling")
            while where == "interrupt":
                comfy.model_management.throw_exception_if_processing_interrupted()
                time.sleep(0.05)
            if where == "error":
                raise RuntimeError("spoiled")

        def sample(executor, noise, *arguments, **keywords):
            layers = {"attention inputs": block.self_attn.v, "model": block.ffn}
            with contextlib.ExitStack() as undo:
                undo.enter_context(block.register_forward_hook(stop))
                if where in layers:
                    undo.enter_context(layers[where].register_forward_hook(lambda _, __, out: out * torch.inf))
                for module in pack_modules("nodes.hook.call") if where == "attention" else ():
                    merge = module.HookCall.as_result
                    undo.enter_context(
                        mock.patch.object(module.HookCall, "as_result", lambda *x, f=merge: f(*x) * torch.nan)
                    )
                out = executor(noise * torch.nan if where == "model inputs" else noise, *arguments, **keywords)
            return out * torch.nan if where == "sampler" else out

        model.add_wrapper(WrappersMP.OUTER_SAMPLE, sample)
        return (model,)


class WatchOrders:
    """Saves the memory that ComfyUI was asked for, each sparse call's token orders, and what the run left behind."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "watch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "file": ("STRING",)}}

    def watch(self, model, file):
        model, seen = model.clone(), {"given": [], "bytes": [], "threads": []}
        override, (dispatch,) = model.attachments["attention_patch"], pack_modules("kernels.dispatch")
        attempt, load = dispatch.attempt, comfy.model_management.load_models_gpu

        def watch_call(spec, inputs):
            if spec.sparsity:
                seen["given"].append(inputs.order is not None)
                seen["bytes"].append(override.run.orders.bytes)
                seen["threads"].append((threading.get_ident(), inputs.order is not None))
            return attempt(spec, inputs)

        def watch_load(models, **keywords):
            seen["memory_required"] = keywords["minimum_memory_required"]
            return load(models, **keywords)

        def sample(executor, *arguments, **keywords):
            with (
                mock.patch.object(dispatch, "attempt", watch_call),
                mock.patch.object(comfy.model_management, "load_models_gpu", watch_load),
            ):
                try:
                    return executor(*arguments, **keywords)
                finally:
                    hooks = sum(len(module._forward_pre_hooks) for module in model.model.modules())
                    seen["left"] = override.run.orders.bytes, hooks, "memory_required" in vars(model.model)
                    torch.save(seen, os.path.join(folder_paths.get_output_directory(), file))

        # First, so that it ends after the patch's own wrapper.
        model.wrappers[WrappersMP.OUTER_SAMPLE] = {"watch": [sample], **model.wrappers[WrappersMP.OUTER_SAMPLE]}
        return (model,)


class SecondCard:
    """ComfyUI's own sampling on two cards, with a thread for each. Both are the CPU, under two names."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "split"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def split(self, model):
        from comfy import multigpu

        devices = [model.load_device, torch.device("cpu", 1)]
        with mock.patch.object(comfy.model_management, "get_all_torch_devices", return_value=devices):
            return (multigpu.create_multigpu_deepclones(model, max_gpus=2),)


pretence = contextlib.ExitStack()


@PromptServer.instance.routes.post("/tests/card")
async def pretend_to_have_a_card(request):
    """An empty body ends the pretence."""
    pretence.close()
    if facts := await request.json():
        pretence.enter_context(mock.patch.dict(os.environ, ATTENTION_PATCH_BACKEND=""))
        for module in pack_modules("planner.machine") + pack_modules("reporting.status"):
            card = dataclasses.replace(module.card_of(torch.device("cpu")), multiprocessors=100, **facts)
            pretence.enter_context(mock.patch.object(module, "card_of", lambda _, card=card: card))
    return web.Response()


@PromptServer.instance.routes.post("/tests/timing")
async def pretend_that_times_count(_):
    """As they do on a card. /tests/card ends the pretence."""
    for module in pack_modules("report.unpatched"):
        pretence.enter_context(mock.patch.object(module, "is_timed", lambda *_: True))
    return web.Response()


class SampleThrice(nodes.KSampler):
    """As a node for stages or tiles does: by itself, with NaN in the first stage, or by expanding into samplers."""

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": super().INPUT_TYPES()["required"] | {"expands": ("BOOLEAN",)}}

    def sample(self, expands, latent_image, **inputs):
        if not expands:
            for factor in (torch.nan, 1, 1):
                samples = super().sample(latent_image={"samples": latent_image["samples"] * factor}, **inputs)
            return samples
        graph = GraphBuilder()
        for _ in range(3):
            latent_image = graph.node("KSampler", latent_image=latent_image, **inputs).out(0)
        return {"result": (latent_image,), "expand": graph.finalize()}


class Finish:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "finish", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def finish(self, samples):
        return ()


NODES = (TinyModel, Witness, OtherAttention, Spoil, WatchOrders, SecondCard, SampleThrice, Finish)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in NODES}
