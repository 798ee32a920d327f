"""The templates for MiniMax H3, which differ only in where the video starts and ends."""

from __future__ import annotations

from typing import Any

from . import model_files as files
from . import parts
from .graph import Group, Node, Template

# That release loads the VAE's INT8 weights without their scales.
ON_OLDER_COMFYUI = "ComfyUI 0.30.0 cannot read the INT8 video VAE. Update it, or load `minimax_h3_video_vae_fp16`."
ADVICE = f"{parts.TRY_FORECAST}\n\n{ON_OLDER_COMFYUI}"
FROM_TEXT: dict[str, Any] = {"prompt": parts.BOAT_WITH_SOUND, "width": 864, "height": 480}


def text_to_video() -> Template:
    return Template(
        "minimax_h3_text_to_video",
        "MiniMax H3",
        "Text to video, with sound",
        f"Describe the picture and the sound, and press **Run** for five seconds of video.\n\n{ADVICE}",
        _columns([], **FROM_TEXT),
    )


def image_to_video() -> Template:
    image = parts.first_frame(13)
    scaled = Node(14, "ImageScale", "Video size", image=image, upscale_method="lanczos", width=640, height=640)
    measured = Node(15, "GetImageSize", image=scaled)
    return Template(
        "minimax_h3_image_to_video",
        "MiniMax H3",
        "Image to video, with sound",
        "Choose a first frame, describe what happens and how it sounds, and press **Run** for five seconds of video."
        " The prompt calls the picture `<Picture 1>`. It is stretched to **Video size**, whose sides must be multiples"
        f" of 32. To crop it instead, set `crop` to `center`.\n\n{ADVICE}",
        _columns(
            [Group("Image", image, scaled, measured)],
            prompt=f"The video opens on <Picture 1>. {parts.COMES_TO_LIFE_WITH_SOUND}",
            first_frame=scaled,
            width=measured[0],
            height=measured[1],
        ),
        collapsed={"GetImageSize"},
    )


def sweep() -> Template:
    return Template(
        "minimax_h3_sweep",
        "MiniMax H3",
        "Find the best settings",
        "Write a prompt and press **Run**. **Attention Sweep** renders it without the patch and with up to six"
        " settings, and shows the seconds and the PSNR of each. Higher PSNR is closer to the unpatched video.\n\n"
        "The saved video has the unpatched one beside the recommended one. Its sound takes one more render, with the"
        " patch as it is.\n\n"
        "Watch any two side by side, and press **Apply** on the one that you like. That sets the patch and bypasses"
        f" the sweep, so the next run saves a plain video.\n\n{ON_OLDER_COMFYUI}",
        _columns([], with_sweep=True, **FROM_TEXT),
        collapsed={"CreateVideo", "VAEDecode", "VAEDecodeAudio"},
    )


def _columns(above_prompt: list[Group], with_sweep: bool = False, **request: Any) -> list[list[Group]]:
    model = Node(1, "UNETLoader", unet_name=files.H3)
    patch = Node(2, "AttentionPatch", model=model)
    video_vae = Node(3, "VAELoader", "Video VAE", vae_name=files.H3_VIDEO_VAE)
    clip = Node(4, "CLIPLoader", clip_name=files.QWEN3_VL, type="minimax")
    start = Node(5, "MiniMaxH3ImageToVideo", "Prompt", clip=clip, vae=video_vae, length=124, **request)
    conditions = {"positive": start[0], "negative": start[0], "latent_image": start[1]}
    sampler = Node(6, "KSampler", model=patch, seed=1, cfg=1.0, sampler_name="res_multistep", **conditions)
    report = Node(7, "AttentionPatchReport", model=patch, samples=sampler)
    samples = sampler if with_sweep else report
    frames = Node(8, "VAEDecode", samples=samples, vae=video_vae)
    audio_vae = Node(9, "VAELoader", "Audio VAE", vae_name=files.H3_AUDIO_VAE)
    sound = Node(10, "VAEDecodeAudio", samples=samples, vae=audio_vae)
    # Once it is bypassed, the frames pass through it.
    compared = Node(13, "AttentionPatchSweep", images=frames, audio=sound)
    output = parts.save_video(11, images=compared if with_sweep else frames, audio=sound, fps=24.0)
    if with_sweep:
        return [
            [Group("Models", model, audio_vae)],
            [Group("Prompt", clip, start), Group("Attention", patch)],
            [Group("Sampling", sampler), Group("Video", video_vae, frames, sound, *output)],
            [Group("Sweep", compared)],
        ]
    return [
        [Group("Models", model, clip)],
        [*above_prompt, Group("Prompt", start)],
        [Group("Attention", patch, report)],
        [Group("Sampling", sampler)],
        [Group("Video", video_vae, audio_vae, frames, sound, *output)],
    ]
