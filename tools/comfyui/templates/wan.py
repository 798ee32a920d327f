"""The templates for Wan."""

from __future__ import annotations

from . import model_files as files
from . import parts
from .graph import Group, Node, Template

# The negative prompt that Wan's makers give.
UNWANTED = (
    "色调艳丽 过曝 静态 细节模糊不清 字幕 风格 作品 画作 画面 静止 整体发灰 最差质量 低质量"
    " JPEG压缩残留 丑陋的 残缺的 多余的手指 画得不好的手部 画得不好的脸部 畸形的 毁容的"
    " 形态畸形的肢体 手指融合 静止不动的画面 杂乱的背景 三条腿 背景人很多 倒着走"
).replace(" ", "\N{FULLWIDTH COMMA}")
# TurboWan was trained on long prompts only.
LONG_BOAT = (
    f"{parts.BOAT} The boat is folded from glossy paper and rocks gently as it passes fallen yellow leaves. Raindrops"
    " make rings in the water around it. Behind it, warm shop windows and street lamps are reflected in the wet"
    " cobblestones, softly out of focus in the blue evening light."
)


def text_to_video() -> Template:
    model = Node(1, "UNETLoader", unet_name=files.WAN21)
    patch = Node(2, "AttentionPatch", model=model)
    shift = Node(3, "ModelSamplingSD3", model=patch, shift=8.0)
    clip = _text_encoder(4)
    positive = parts.prompt(5, clip, parts.BOAT)
    negative = parts.negative_prompt(6, clip, UNWANTED)
    latent = _empty_480p(7, length=33)
    conditions = {"positive": positive, "negative": negative, "latent_image": latent}
    sampler = Node(8, "KSampler", model=shift, seed=1, steps=30, cfg=6.0, sampler_name="uni_pc", **conditions)
    report = Node(13, "AttentionPatchReport", model=shift, samples=sampler)
    vae = Node(9, "VAELoader", vae_name=files.WAN_VAE)
    frames = Node(10, "VAEDecode", samples=report, vae=vae)
    return Template(
        "wan21_text_to_video",
        "Wan 2.1 1.3B",
        "Text to video",
        "Write a prompt and press **Run** for two seconds of video at 480p. For five seconds, set `length` to 81."
        f" A longer video gains more from the patch.\n\n{parts.TRY_FORECAST}",
        [
            [Group("Models", model, clip)],
            [Group("Prompt", positive, negative), Group("Video size", latent)],
            [Group("Attention", patch, report)],
            [Group("Sampling", shift, sampler)],
            [Group("Video", vae, frames, *parts.save_video(11, images=frames, fps=16.0))],
        ],
    )


def compare() -> Template:
    model = Node(1, "UNETLoader", unet_name=files.WAN21)
    shift = Node(2, "ModelSamplingSD3", model=model, shift=8.0)
    clip = _text_encoder(3)
    positive = parts.prompt(4, clip, parts.BOAT)
    negative = parts.negative_prompt(5, clip, UNWANTED)
    latent = _empty_480p(6, length=33)
    conditions = {"positive": positive, "negative": negative, "latent_image": latent}
    sampler = Node(
        7, "AttentionPatchCompare", model=shift, seed=1, steps=9, cfg=6.0, sampler_name="uni_pc", **conditions
    )
    return Template(
        "wan21_compare",
        "Wan 2.1 1.3B",
        "Compare the modes",
        "Set the size and length that you really use, and press **Run**. No video is saved.\n\n"
        "**Attention Compare** measures the speed and the error of every mode on your card. It recommends the fastest"
        " setting whose error is within `max_error`. Press its button to run with that setting.\n\n"
        "For another model, put Attention Compare in the place of that workflow's KSampler.",
        [
            [Group("Models", model, shift, clip)],
            [Group("Prompt", positive, negative), Group("Video size", latent)],
            [Group("Attention", sampler)],
        ],
    )


def sla_checkpoint() -> Template:
    model = Node(1, "AttentionPatchLoader", unet_name=files.TURBO_WAN)
    patch = Node(2, "AttentionPatch", model=model, mode="sla", sparsity=0.9)
    clip = _text_encoder(3)
    text = parts.prompt(4, clip, LONG_BOAT)
    method = Node(5, "KSamplerSelect", sampler_name="lcm")
    sigmas = Node(6, "ManualSigmas", sigmas="0.9877, 0.9338, 0.8529, 0.609, 0")
    latent = _empty_480p(7, length=81)
    conditions = {"positive": text, "negative": text, "latent_image": latent}
    sampler = Node(8, "SamplerCustom", model=patch, noise_seed=1, cfg=1.0, sampler=method, sigmas=sigmas, **conditions)
    report = Node(9, "AttentionPatchReport", model=patch, samples=sampler)
    vae = Node(10, "VAELoader", vae_name=files.WAN_VAE)
    frames = Node(11, "VAEDecode", samples=report, vae=vae)
    return Template(
        "wan21_sla_checkpoint",
        "TurboWan 2.1 1.3B",
        "Text to video in four steps",
        "Write a long prompt in English and press **Run** for five seconds of video at 480p.\n\n"
        "This model was trained with sparse attention. Leave **Attention Patch** in mode `sla` at sparsity 0.9, and"
        " keep this pack's loader: ComfyUI's own drops some of the trained weights.",
        [
            [Group("Models", model, clip)],
            [Group("Prompt", text), Group("Video size", latent)],
            [Group("Attention", patch, report)],
            [Group("Sampling", method, sigmas, sampler)],
            [Group("Video", vae, frames, *parts.save_video(12, images=frames, fps=16.0))],
        ],
        collapsed={sigmas},
    )


def image_to_video() -> Template:
    high_model = Node(1, "UNETLoader", "High-noise model", unet_name=files.WAN22_HIGH_NOISE)
    high_patch = Node(2, "AttentionPatch", "Attention Patch (high noise)", model=high_model)
    high_shift = Node(3, "ModelSamplingSD3", model=high_patch, shift=5.0)
    low_model = Node(4, "UNETLoader", "Low-noise model", unet_name=files.WAN22_LOW_NOISE)
    low_patch = Node(5, "AttentionPatch", "Attention Patch (low noise)", model=low_model)
    low_shift = Node(6, "ModelSamplingSD3", model=low_patch, shift=5.0)
    clip = _text_encoder(7)
    positive = parts.prompt(8, clip, parts.COMES_TO_LIFE)
    negative = parts.negative_prompt(9, clip, UNWANTED)
    vae = Node(10, "VAELoader", vae_name=files.WAN_VAE)
    image = parts.first_frame(11)
    size = {"width": 640, "height": 640, "length": 81}
    start = Node(12, "WanImageToVideo", positive=positive, negative=negative, vae=vae, start_image=image, **size)

    both = {"noise_seed": 1, "steps": 20, "cfg": 3.5, "positive": start[0], "negative": start[1]}
    first_half = both | {"end_at_step": 10, "return_with_leftover_noise": "enable"}
    second_half = both | {"add_noise": "disable", "start_at_step": 10, "end_at_step": 20}
    high = Node(13, "KSamplerAdvanced", "High-noise steps", model=high_shift, latent_image=start[2], **first_half)
    high_report = Node(14, "AttentionPatchReport", "Attention Report (high noise)", model=high_shift, samples=high)
    low = Node(15, "KSamplerAdvanced", "Low-noise steps", model=low_shift, latent_image=high_report, **second_half)
    low_report = Node(16, "AttentionPatchReport", "Attention Report (low noise)", model=low_shift, samples=low)
    frames = Node(17, "VAEDecode", samples=low_report, vae=vae)
    return Template(
        "wan22_image_to_video",
        "Wan 2.2 14B",
        "Image to video",
        "Choose a first frame, say what happens next, and press **Run** for five seconds of video.\n\n"
        f"Two models share the steps, and each has a patch of its own.\n\n{parts.TRY_FORECAST}",
        [
            [Group("Models", high_model, low_model, clip)],
            [Group("Prompt", positive, negative), Group("Image and video size", image, start, vae)],
            [Group("Attention", high_patch, low_patch)],
            [Group("Sampling", high_shift, high, low_shift, low)],
            [Group("Video", high_report, low_report, frames, *parts.save_video(18, images=frames, fps=16.0))],
        ],
        collapsed={negative, vae, "ModelSamplingSD3", "VAEDecode", "CreateVideo"},
    )


def _text_encoder(id: int) -> Node:
    return Node(id, "CLIPLoader", clip_name=files.UMT5, type="wan")


def _empty_480p(id: int, length: int) -> Node:
    return Node(id, "EmptyHunyuanLatentVideo", "Empty video", width=832, height=480, length=length)
