"""The templates for MiniMax H3, which differ only in where the video starts."""

from __future__ import annotations

from typing import Any

from . import model_files as files
from . import parts
from .graph import Group, Node, Template


def text_to_video() -> Template:
    return Template(
        "minimax_h3_text_to_video",
        "MiniMax H3",
        "Text to video, with sound",
        f"Describe the picture and the sound, and press **Run** for five seconds of video.\n\n{parts.TRY_FORECAST}",
        _columns([], prompt=parts.BOAT_WITH_SOUND, width=864, height=480),
    )


def image_to_video() -> Template:
    image = parts.first_frame(13)
    # H3's own node would stretch the picture to the video's shape.
    size = {"width": 640, "height": 640}
    cropped = Node(14, "ImageScale", "Video size", image=image, upscale_method="lanczos", crop="center", **size)
    measured = Node(15, "GetImageSize", image=cropped)
    return Template(
        "minimax_h3_image_to_video",
        "MiniMax H3",
        "Image to video, with sound",
        "Choose a first frame, describe what happens and how it sounds, and press **Run** for five seconds of video."
        " The prompt calls the picture `<Picture 1>`. It is cropped to **Video size**, whose sides must be multiples"
        f" of 32.\n\n{parts.TRY_FORECAST}",
        _columns(
            [Group("Image", image, cropped, measured)],
            prompt=f"The video opens on <Picture 1>. {parts.COMES_TO_LIFE_WITH_SOUND}",
            first_frame=cropped,
            width=measured[0],
            height=measured[1],
        ),
        collapsed={"GetImageSize"},
    )


def _columns(above_prompt: list[Group], **request: Any) -> list[list[Group]]:
    model = Node(1, "UNETLoader", unet_name=files.H3)
    patch = Node(2, "AttentionPatch", model=model)
    video_vae = Node(3, "VAELoader", "Video VAE", vae_name=files.H3_VIDEO_VAE)
    clip = Node(4, "CLIPLoader", clip_name=files.QWEN3_VL, type="minimax")
    start = Node(5, "MiniMaxH3ImageToVideo", "Prompt", clip=clip, vae=video_vae, length=124, **request)
    conditions = {"positive": start[0], "negative": start[0], "latent_image": start[1]}
    sampler = Node(6, "KSampler", model=patch, seed=1, cfg=1.0, sampler_name="res_multistep", **conditions)
    report = Node(7, "AttentionPatchReport", model=patch, samples=sampler)
    frames = Node(8, "VAEDecode", samples=report, vae=video_vae)
    audio_vae = Node(9, "VAELoader", "Audio VAE", vae_name=files.H3_AUDIO_VAE)
    sound = Node(10, "VAEDecodeAudio", samples=report, vae=audio_vae)
    return [
        [Group("Models", model, clip, video_vae, audio_vae)],
        [*above_prompt, Group("Prompt", start)],
        [Group("Attention", patch, report)],
        [Group("Sampling", sampler)],
        [Group("Video", frames, sound, *parts.save_video(11, images=frames, audio=sound, fps=24.0))],
    ]
