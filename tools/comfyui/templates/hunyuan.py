"""The template for HunyuanVideo."""

from __future__ import annotations

from . import model_files as files
from . import parts
from .graph import Group, Node, Template


def text_to_video() -> Template:
    model = Node(1, "UNETLoader", unet_name=files.HUNYUAN)
    patch = Node(2, "AttentionPatch", model=model)
    shift = Node(3, "ModelSamplingSD3", model=patch, shift=7.0)
    clip = Node(4, "DualCLIPLoader", clip_name1=files.CLIP_L, clip_name2=files.LLAVA, type="hunyuan_video")
    text = parts.prompt(5, clip, parts.BOAT)
    guided = Node(6, "FluxGuidance", conditioning=text, guidance=6.0)
    latent = Node(7, "EmptyHunyuanLatentVideo", "Empty video", width=848, height=480, length=73)
    sampler = Node(8, "KSampler", model=shift, seed=1, cfg=1.0, positive=guided, negative=guided, latent_image=latent)
    report = Node(9, "AttentionPatchReport", model=shift, samples=sampler)
    vae = Node(10, "VAELoader", vae_name=files.HUNYUAN_VAE)
    frames = Node(11, "VAEDecodeTiled", samples=report, vae=vae, tile_size=256)
    return Template(
        "hunyuan_text_to_video",
        "HunyuanVideo",
        "Text to video",
        f"Write a prompt and press **Run** for three seconds of video at 480p.\n\n{parts.TRY_FORECAST}",
        [
            [Group("Models", model, clip)],
            [Group("Prompt", text, guided), Group("Video size", latent)],
            [Group("Attention", patch, report)],
            [Group("Sampling", shift, sampler)],
            [Group("Video", vae, frames, *parts.save_video(12, images=frames, fps=24.0))],
        ],
    )
