"""The templates for LTX-2 and LTX-2.3."""

from __future__ import annotations

from . import model_files as files
from . import parts
from .graph import Group, Node, Output, Template

# The negative prompts and schedules that Lightricks gives for these models.
LTX2_UNWANTED = "blurry, low quality, still frame, frames, watermark, overlay, titles, has blurbox, has subtitles"
LTX2_REFINING_SIGMAS = "0.909375, 0.725, 0.421875, 0.0"
LTX23_UNWANTED = "pc game, console game, video game, cartoon, childish, ugly"
LTX23_DRAFT_SIGMAS = "1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0"
LTX23_REFINING_SIGMAS = "0.85, 0.725, 0.4219, 0.0"
ADVICE = (
    "The video is drafted at half size and then refined at 1280 x 704. For another length, give **Empty video**"
    f" and **Empty audio** the same number of frames.\n\n{parts.TRY_SLA}"
)
# These have nothing to set, or values that the two stages rely on.
COLLAPSED = {
    "CreateVideo",
    "GetImageSize",
    "ImageScaleBy",
    "ImageScaleToMaxDimension",
    "KSamplerSelect",
    "LTXVAudioVAEDecode",
    "LTXVConcatAVLatent",
    "LTXVConditioning",
    "LTXVImgToVideoInplace",
    "LTXVLatentUpsampler",
    "LTXVPreprocess",
    "LTXVSeparateAVLatent",
    "ManualSigmas",
    "SamplerCustomAdvanced",
    "VAEDecodeTiled",
}


def text_to_video() -> Template:
    fps, length = 24.0, 121
    checkpoint = Node(1, "CheckpointLoaderSimple", ckpt_name=files.LTX2)
    vae = checkpoint[2]
    patch = Node(2, "AttentionPatch", model=checkpoint)
    clip = Node(3, "LTXAVTextEncoderLoader", text_encoder=files.GEMMA, ckpt_name=files.LTX2)
    positive = parts.prompt(4, clip, parts.BOAT_WITH_SOUND)
    negative = parts.negative_prompt(5, clip, LTX2_UNWANTED)
    text = Node(6, "LTXVConditioning", positive=positive, negative=negative, frame_rate=fps)
    audio_vae = Node(7, "LTXVAudioVAELoader", ckpt_name=files.LTX2)
    video = Node(8, "EmptyLTXVLatentVideo", "Empty video (half size)", width=640, height=360, length=length)
    audio = Node(9, "LTXVEmptyLatentAudio", "Empty audio", frames_number=length, frame_rate=fps, audio_vae=audio_vae)

    latent = Node(10, "LTXVConcatAVLatent", video_latent=video, audio_latent=audio)
    noise = Node(11, "RandomNoise", noise_seed=1)
    guider = Node(12, "CFGGuider", model=patch, positive=text[0], negative=text[1], cfg=4.0)
    method = Node(13, "KSamplerSelect", sampler_name="euler_ancestral")
    # The latent's size sets the schedule's shift.
    sigmas = Node(14, "LTXVScheduler", steps=20, latent=latent)
    drafting = [latent, noise, guider, sigmas, _sampler(15, method, latent, noise, guider, sigmas)]

    lora = Node(22, "LoraLoaderModelOnly", model=patch, lora_name=files.LTX2_DISTILLED_LORA)
    upscaler = Node(23, "LatentUpscaleModelLoader", model_name=files.LTX2_UPSCALER)
    draft = Node(24, "LTXVSeparateAVLatent", av_latent=drafting[-1])
    enlarged = Node(25, "LTXVLatentUpsampler", samples=draft[0], upscale_model=upscaler, vae=vae)
    latent = Node(26, "LTXVConcatAVLatent", video_latent=enlarged, audio_latent=draft[1])
    noise = Node(27, "RandomNoise", noise_seed=0)
    guider = Node(28, "CFGGuider", model=lora, positive=text[0], negative=text[1], cfg=1.0)
    sigmas = Node(29, "ManualSigmas", sigmas=LTX2_REFINING_SIGMAS)
    refining = [latent, noise, guider, sigmas, _sampler(30, method, latent, noise, guider, sigmas)]

    report = Node(16, "AttentionPatchReport", model=lora, samples=refining[-1][1])
    result = Node(17, "LTXVSeparateAVLatent", av_latent=report)
    frames = Node(18, "VAEDecodeTiled", samples=result[0], vae=vae, temporal_size=4096)
    sound = Node(19, "LTXVAudioVAEDecode", samples=result[1], audio_vae=audio_vae)
    output = parts.save_video(20, images=frames, audio=sound, fps=fps)
    return Template(
        "ltx2_text_to_video",
        "LTX-2 19B",
        "Text to video, with sound",
        f"Describe the picture and the sound, and press **Run** for five seconds of video. {ADVICE}",
        [
            [Group("Models", checkpoint, clip, audio_vae)],
            [Group("Prompt", positive, negative, text), Group("Video size", video, audio)],
            [Group("Attention", patch, report)],
            [Group("Draft", method, *drafting), Group("Upscale", draft, upscaler, enlarged)],
            [Group("Refine", lora, *refining), Group("Video", result, frames, sound, *output)],
        ],
        collapsed={*COLLAPSED, *refining},
    )


def image_to_video() -> Template:
    # The picture's length is rounded down to 121, and the sound's is not.
    fps, length = 25.0, 126
    checkpoint = Node(1, "CheckpointLoaderSimple", ckpt_name=files.LTX23)
    vae = checkpoint[2]
    lora = Node(2, "LoraLoaderModelOnly", model=checkpoint, lora_name=files.LTX23_DISTILLED_LORA, strength_model=0.5)
    patch = Node(3, "AttentionPatch", model=lora)
    clip = Node(4, "LTXAVTextEncoderLoader", text_encoder=files.GEMMA, ckpt_name=files.LTX23)
    audio_vae = Node(5, "LTXVAudioVAELoader", ckpt_name=files.LTX23)
    upscaler = Node(6, "LatentUpscaleModelLoader", model_name=files.LTX23_UPSCALER)

    positive = parts.prompt(7, clip, parts.COMES_TO_LIFE_WITH_SOUND)
    negative = parts.negative_prompt(8, clip, LTX23_UNWANTED)
    text = Node(9, "LTXVConditioning", positive=positive, negative=negative, frame_rate=fps)
    image = parts.first_frame(10)
    size = {"width": 1280, "height": 720, "crop": "center"}
    cropped = Node(11, "ImageScale", "Video size", image=image, upscale_method="lanczos", **size)
    scaled = Node(35, "ImageScaleToMaxDimension", image=cropped, upscale_method="area", largest_size=1536)
    still = Node(12, "LTXVPreprocess", image=scaled, img_compression=18)
    halved = Node(36, "ImageScaleBy", image=cropped, scale_by=0.5)
    half = Node(37, "GetImageSize", image=halved)
    video = Node(13, "EmptyLTXVLatentVideo", "Empty video", width=half[0], height=half[1], length=length)
    audio = Node(14, "LTXVEmptyLatentAudio", "Empty audio", frames_number=length, frame_rate=fps, audio_vae=audio_vae)
    guider = Node(15, "CFGGuider", model=patch, positive=text[0], negative=text[1], cfg=1.0)
    method = Node(16, "KSamplerSelect", sampler_name="euler")

    def stage(id: int, video: Node, audio: Output, strength: float, seed: int, schedule: str) -> list[Node]:
        """Takes five ids, and ends with the sampler."""
        started = Node(id, "LTXVImgToVideoInplace", vae=vae, image=still, latent=video, strength=strength)
        latent = Node(id + 1, "LTXVConcatAVLatent", video_latent=started, audio_latent=audio)
        noise = Node(id + 2, "RandomNoise", noise_seed=seed)
        sigmas = Node(id + 3, "ManualSigmas", sigmas=schedule)
        return [started, latent, noise, sigmas, _sampler(id + 4, method, latent, noise, guider, sigmas)]

    drafting = stage(17, video, audio[0], strength=0.7, seed=1, schedule=LTX23_DRAFT_SIGMAS)
    draft = Node(22, "LTXVSeparateAVLatent", av_latent=drafting[-1])
    enlarged = Node(23, "LTXVLatentUpsampler", samples=draft[0], upscale_model=upscaler, vae=vae)
    refining = stage(24, enlarged, draft[1], strength=1.0, seed=42, schedule=LTX23_REFINING_SIGMAS)
    report = Node(29, "AttentionPatchReport", model=patch, samples=refining[-1])
    result = Node(30, "LTXVSeparateAVLatent", av_latent=report)
    tiles = {"tile_size": 768, "temporal_size": 4096, "temporal_overlap": 4}
    frames = Node(31, "VAEDecodeTiled", samples=result[0], vae=vae, **tiles)
    sound = Node(32, "LTXVAudioVAEDecode", samples=result[1], audio_vae=audio_vae)
    output = parts.save_video(33, images=frames, audio=sound, fps=fps)
    return Template(
        "ltx23_image_to_video",
        "LTX-2.3 22B",
        "Image to video, with sound",
        "Choose a first frame, describe what happens and how it sounds, and press **Run** for five seconds of video."
        f" The picture is cropped to **Video size**. {ADVICE}",
        [
            [Group("Models", checkpoint, clip, audio_vae)],
            [Group("Image", image, cropped, scaled, still, halved, half), Group("Prompt", positive, negative)],
            [Group("Attention", patch, report)],
            [Group("Length", video, audio), Group("Draft", lora, text, guider, method, *drafting)],
            [Group("Refine", draft, upscaler, enlarged, *refining), Group("Video", result, frames, sound, *output)],
        ],
        # At a CFG of 1 the negative prompt does nothing.
        collapsed={*COLLAPSED, negative, guider, *refining},
    )


def _sampler(id: int, method: Node, latent: Node, noise: Node, guider: Node, sigmas: Node) -> Node:
    inputs = {"noise": noise, "guider": guider, "sampler": method, "sigmas": sigmas, "latent_image": latent}
    return Node(id, "SamplerCustomAdvanced", **inputs)
