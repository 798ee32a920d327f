"""diffusers' own models and pipelines, tiny and random, with inputs for them."""

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

TEXT, PROMPT = 40, 25
"""The text's tokens, and those of them that are not padding."""
FRAMES, SIDE = 4, 16
FRAME = SIDE * SIDE
VIDEO = FRAMES * FRAME
HEADS = {"num_attention_heads": 1, "attention_head_dim": 32}


def text(width=16, tokens=TEXT):
    return torch.randn(1, tokens, width)


def text_mask():
    return (torch.arange(TEXT) < PROMPT)[None]


def latent():
    return torch.randn(1, 4, FRAMES, 2 * SIDE, 2 * SIDE)


def usual_inputs(hidden_states, timestep=500.0):
    return {"hidden_states": hidden_states, "encoder_hidden_states": text(), "timestep": torch.tensor([timestep])}


def image_ids(axes):
    """The last frame is a reference image."""
    ids = torch.cartesian_prod(torch.arange(FRAMES * SIDE), torch.arange(SIDE)).float()
    return torch.cat([(torch.arange(VIDEO) >= VIDEO - FRAME)[:, None], ids, torch.zeros(VIDEO, axes - 3)], 1)


def timestep_of_each_token():
    """The first frame is given."""
    return 500.0 * (torch.arange(VIDEO) >= FRAME)[None]


def wan(kind="WanTransformer3DModel", layers=2, **options):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "num_layers": layers}
    return getattr(diffusers, kind)(**HEADS, **sizes, **options), usual_inputs(latent())


def wan_from_image():
    model, inputs = wan()
    return model, inputs | {"timestep": timestep_of_each_token()}


def vace():
    model, inputs = wan("WanVACETransformer3DModel", vace_layers=[0], vace_in_channels=4)
    return model, inputs | {"control_hidden_states": latent()}


def wan_animate_2(side):
    """With the inputs of the pass over the poses, and of a step."""
    sizes = {"in_dim": 8, "out_dim": 4, "dim": 32, "num_heads": 1, "ffn_dim": 32, "freq_dim": 16, "text_dim": 16}
    model = diffusers.WanAnimate2Transformer3DModel(**sizes, text_len=TEXT, num_layers=1, use_img_emb=False)
    cache = diffusers.models.transformers.transformer_wan_animate_2.WanAnimate2KVCache(1)

    def inputs(frames, mode):
        x, condition = torch.randn(2, 1, 4, frames, 2 * side, 2 * side)
        others = {"condition_latents": list(condition), "seq_len": frames * side * side, "kv_cache_mode": mode}
        return usual_inputs(list(x)) | others | {"kv_cache": cache}

    grid = torch.tensor([[FRAMES - 1, side, side]])
    step = {"reference_grid_sizes": grid, "origin_len": 4 * FRAMES - 7, "origin_area": [16 * side] * 2}
    return model, [inputs(FRAMES - 1, "extract") | {"offset_grid_sizes": grid}, inputs(FRAMES, "cached") | step]


def hunyuan(**options):
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 16, "pooled_projection_dim": 8}
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    model = diffusers.HunyuanVideoTransformer3DModel(**HEADS, **sizes, **layers, rope_axes_dim=(8, 12, 12), **options)
    others = {"pooled_projections": torch.randn(1, 8), "guidance": torch.tensor([6000.0])}
    return model, usual_inputs(latent()) | others | {"encoder_attention_mask": text_mask()}


def hunyuan_15():
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 16, "text_embed_2_dim": 8, "image_embed_dim": 8}
    model = diffusers.HunyuanVideo15Transformer3DModel(
        **HEADS, **sizes, num_layers=2, num_refiner_layers=1, patch_size=2, rope_axes_dim=(8, 12, 12)
    )
    others = {"encoder_hidden_states_2": text(8, 7), "encoder_attention_mask_2": torch.ones(1, 7)}
    return model, usual_inputs(latent()) | others | {"encoder_attention_mask": text_mask(), "image_embeds": text(8, 5)}


def ltx(kind="LTXVideoTransformer3DModel", **options):
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 16, "num_layers": 2}
    others = {"num_frames": FRAMES, "height": SIDE, "width": SIDE, "timestep": timestep_of_each_token()}
    inputs = usual_inputs(torch.randn(1, VIDEO, 4)) | others | {"encoder_attention_mask": text_mask()}
    return getattr(diffusers, kind)(**HEADS, **sizes, **options), inputs


def ltx_2():
    """Its audio is as long as its video, so lengths cannot tell their calls apart."""
    sizes = HEADS | {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32}
    model, inputs = ltx("LTX2VideoTransformer3DModel", **{f"audio_{name}": size for name, size in sizes.items()})
    audio = {"hidden_states": torch.randn(1, VIDEO, 4), "encoder_hidden_states": text(), "num_frames": VIDEO}
    audio["timestep"] = torch.tensor([500.0])
    return model, inputs | {f"audio_{name}": value for name, value in audio.items()}


def cogvideox():
    sizes = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 16, "text_embed_dim": 16, "num_layers": 2}
    model = diffusers.CogVideoXTransformer3DModel(**HEADS, **sizes, max_text_seq_length=TEXT, sample_frames=5)
    return model, usual_inputs(latent().transpose(1, 2))


def mochi():
    sizes = {"in_channels": 4, "pooled_projection_dim": 16, "text_embed_dim": 16, "time_embed_dim": 16}
    model = diffusers.MochiTransformer3DModel(**HEADS, **sizes, num_layers=2)
    return model, usual_inputs(latent()) | {"encoder_attention_mask": text_mask()}


def flux():
    sizes = {"in_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 8, "axes_dims_rope": (8, 12, 12)}
    model = diffusers.FluxTransformer2DModel(**HEADS, **sizes, num_layers=1, num_single_layers=1)
    others = {"pooled_projections": torch.randn(1, 8), "img_ids": image_ids(3), "txt_ids": torch.zeros(TEXT, 3)}
    return model, usual_inputs(torch.randn(1, VIDEO, 4), 0.5) | others


def flux_2():
    sizes = {"in_channels": 4, "joint_attention_dim": 16, "axes_dims_rope": (8, 8, 8, 8), "guidance_embeds": False}
    model = diffusers.Flux2Transformer2DModel(**HEADS, **sizes, num_layers=1, num_single_layers=1)
    ids = {"img_ids": image_ids(4)[None], "txt_ids": torch.zeros(1, TEXT, 4)}
    return model, usual_inputs(torch.randn(1, VIDEO, 4), 0.5) | ids


def qwen_image():
    sizes = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 16, "axes_dims_rope": (8, 12, 12)}
    shapes = [[(1, (FRAMES - 1) * SIDE, SIDE), (1, SIDE, SIDE)]]
    others = {"encoder_hidden_states_mask": text_mask(), "img_shapes": shapes}
    model = diffusers.QwenImageTransformer2DModel(**HEADS, **sizes, num_layers=2)
    return model, usual_inputs(torch.randn(1, VIDEO, 4), 0.5) | others


def z_image():
    sizes = {"in_channels": 4, "dim": 32, "n_heads": 1, "n_kv_heads": 1, "cap_feat_dim": 16, "axes_dims": [8, 12, 12]}
    model = diffusers.ZImageTransformer2DModel(**sizes, n_layers=2, n_refiner_layers=0)
    return model, {"x": [torch.randn(4, 1, 4 * SIDE, 4 * SIDE)], "t": torch.tensor([0.5]), "cap_feats": [text()[0]]}


def h3(kind="MiniMaxH3Transformer3DModel"):
    """The words, a given frame, the audio, and then the video."""
    sizes = {"hidden_size": 32, "ffn_dim": 32, "in_channels": 1, "text_dim": 16, "freq_dim": 16, "rope_freq_dim": 4}
    sizes |= {"time_embed_hidden_dim": 16, "time_embed_dim": 16, "num_layers": 2, "num_refiner_layers": 1}
    counts = torch.tensor([TEXT, FRAME, 0 if "Image" in kind else 30, VIDEO - FRAME])
    words, frame, audio, video = torch.arange(counts.sum()).split(counts.tolist())
    inputs = usual_inputs(torch.randn(1, VIDEO, 4)) | {"timestep": torch.tensor([0.5, 0.8, 1.0]), "text_indices": words}
    inputs["timestep_indices"] = torch.tensor([0, 2, 1, 0]).repeat_interleave(counts)
    inputs["token_tags"] = torch.tensor([1, 0, 2, 0]).repeat_interleave(counts)
    inputs["position_ids"] = torch.rand(counts.sum(), 3)
    if "Image" in kind:
        inputs |= {"image_indices": torch.cat([frame, video]), "pdd_step_index": 0}
    else:
        inputs |= {"video_indices": torch.cat([frame, video]), "audio_indices": audio}
        inputs["audio_hidden_states"] = text(32, 30)
    return getattr(diffusers, kind)(**HEADS, **sizes), inputs


def qwen_image_21():
    """A reference lies among the words. Each of its slots there stands for four tokens."""
    sizes = {"in_channels": 4, "out_channels": 4, "context_in_dim": 16, "axes_dims_rope": (8, 12, 12)}
    counts = torch.tensor([PROMPT, FRAME // 4, TEXT - PROMPT, (VIDEO - FRAME) // 4])
    inputs = usual_inputs(torch.randn(1, VIDEO, 4), 0.5) | {"encoder_hidden_states": text(16, TEXT + FRAME // 4)}
    inputs["img_mask"] = torch.tensor([False, True, False, True]).repeat_interleave(counts)[None]
    inputs["img_shapes"] = [[(1, SIDE, SIDE), (1, (FRAMES - 1) * SIDE, SIDE)]]
    return diffusers.QwenImage21Transformer2DModel(**HEADS, **sizes, num_layers=2), inputs


def flux_3():
    sizes = {"in_channels": 4, "cond_in_channels": 4, "joint_attention_dim": 16, "axes_dims_rope": (8, 8, 8, 8)}
    model = diffusers.Flux3Transformer2DModel(**HEADS, **sizes, num_layers=1, num_single_layers=2)
    ids = dict(zip(("img_ids", "image_cond_ids"), image_ids(4).split(VIDEO - FRAME), strict=True))
    others = {"txt_ids": torch.zeros(TEXT, 4), "image_cond_hidden_states": torch.randn(1, FRAME, 4)}
    return model, usual_inputs(torch.randn(1, VIDEO - FRAME, 4), 0.5) | ids | others


def krea_2():
    sizes = {"in_channels": 4, "num_key_value_heads": 1, "intermediate_size": 32, "axes_dims_rope": (8, 12, 12)}
    sizes |= {"text_hidden_dim": 16, "text_num_attention_heads": 1, "text_num_key_value_heads": 1}
    model = diffusers.Krea2Transformer2DModel(**HEADS, **sizes, text_intermediate_size=16, num_layers=2)
    others = {"encoder_hidden_states": torch.randn(1, TEXT, 12, 16), "encoder_attention_mask": text_mask()}
    return model, usual_inputs(torch.randn(1, VIDEO, 4), 0.5) | others | {"position_ids": torch.rand(TEXT + VIDEO, 3)}


def pan2():
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 16, "rope_axes_dim": (8, 12, 12)}
    return diffusers.PAN2Transformer3DModel(**HEADS, **sizes, num_layers=2, num_refiner_layers=1), usual_inputs(
        latent()
    )


MODELS = {
    "Wan": wan_from_image,
    "VACE": vace,
    "HunyuanVideo": lambda: hunyuan(image_condition_type="token_replace"),
    "HunyuanVideo 1.5": hunyuan_15,
    "LTX": ltx,
    "LTX-2": ltx_2,
    "CogVideoX": cogvideox,
    "Mochi": mochi,
    "Flux": flux,
    "Flux 2": flux_2,
    "Qwen-Image": qwen_image,
    "Z-Image": z_image,
    "H3": h3,
    "H3 Image": lambda: h3("MiniMaxH3ImageTransformer2DModel"),
    "Qwen-Image 2.1": qwen_image_21,
    "Flux 3": flux_3,
    "Krea 2": krea_2,
    "PAN2": pan2,
}


def _pipeline(kind, transformer, absent, scheduler=None, **parts):
    scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    pipeline = getattr(diffusers, kind)(
        transformer=transformer,
        scheduler=scheduler,
        **dict.fromkeys(["vae", "text_encoder", "tokenizer", *absent]),
        **parts,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def wan_pipeline(experts=1, layers=2):
    second = {"transformer_2": wan(layers=layers)[0], "boundary_ratio": 0.875} if experts == 2 else {}
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5)
    inputs = {"prompt_embeds": text(), "num_frames": 13, "height": 256, "width": 256, "guidance_scale": 1}
    return _pipeline("WanPipeline", wan(layers=layers)[0], [], scheduler, **second), inputs


def hunyuan_pipeline():
    inputs = {"prompt_embeds": text(), "pooled_prompt_embeds": torch.randn(1, 8), "prompt_attention_mask": text_mask()}
    inputs |= {"num_frames": 13, "height": 256, "width": 256}
    return _pipeline("HunyuanVideoPipeline", hunyuan()[0], ["text_encoder_2", "tokenizer_2"]), inputs


def ltx_pipeline():
    inputs = {"prompt_embeds": text(), "prompt_attention_mask": text_mask(), "guidance_scale": 1}
    return _pipeline("LTXPipeline", ltx()[0], []), inputs | {"num_frames": 25, "height": 512, "width": 512}


def flux_pipeline():
    inputs = {"prompt_embeds": text(), "pooled_prompt_embeds": torch.randn(1, 8), "height": 512, "width": 512}
    return _pipeline("FluxPipeline", flux()[0], ["text_encoder_2", "tokenizer_2"]), inputs


PIPELINES = {
    "Wan": wan_pipeline,
    "Wan with two experts": lambda: wan_pipeline(experts=2),
    "HunyuanVideo": hunyuan_pipeline,
    "LTX": ltx_pipeline,
    "Flux": flux_pipeline,
}


def generate(pipeline, inputs, steps):
    generator = torch.Generator().manual_seed(0)
    return pipeline(**inputs, num_inference_steps=steps, generator=generator, output_type="latent", return_dict=False)[
        0
    ]
