"""A ComfyUI pack for the tests: stand-ins for the text encoders and VAEs that the H3 and LTX templates load.

They give tensors of the real ones' shapes, so every other node of a template can run as it is.
"""

from types import SimpleNamespace

import comfy.model_management
import comfy.model_patcher
import torch
from torch.nn import functional

SAMPLE_RATE = 16000


class TextEncoder:
    def tokenize(self, text, **_):
        return len(text)

    def encode_from_tokens_scheduled(self, tokens):
        return [[torch.randn(1, 19, 32, generator=torch.Generator().manual_seed(tokens)), {}]]


class VideoVAE:
    """The first three channels of a latent are its picture, shrunk."""

    def __init__(self, channels, scale, count_frames):
        self.channels, self.scale, self.count_frames = channels, scale, count_frames
        self.downscale_index_formula = (None, scale, scale)
        statistics = SimpleNamespace(normalize=torch.clone, un_normalize=torch.clone)
        self.first_stage_model = SimpleNamespace(per_channel_statistics=statistics)

    def encode(self, image):
        small = functional.avg_pool2d(image.movedim(3, 1), self.scale)
        return small[:, torch.arange(self.channels) % 3, None]

    def decode(self, latent, **_):
        _, _, frames, height, width = latent.shape
        size = (self.count_frames(frames), height * self.scale, width * self.scale)
        return functional.interpolate(latent[:, :3].float(), size).clamp(0, 1).movedim(1, 4)

    decode_tiled = decode

    def spacial_compression_decode(self):
        return self.scale

    def temporal_compression_decode(self):
        return None


class AudioVAE:
    latent_channels, audio_sample_rate = 8, SAMPLE_RATE

    def __init__(self, time_axis, latents_per_second):
        self.time_axis, self.latents_per_second = time_axis, latents_per_second
        self.first_stage_model = SimpleNamespace(
            latent_frequency_bins=16,
            output_sample_rate=SAMPLE_RATE,
            num_of_latents_from_frames=lambda frames, fps: round(frames / fps * latents_per_second),
        )

    def decode(self, latent):
        loudness = latent.float().movedim(self.time_axis, 1).flatten(2)[..., :2].tanh()
        return loudness.repeat_interleave(SAMPLE_RATE // self.latents_per_second, 1)


class TinyCodecs:
    RETURN_TYPES, FUNCTION = ("CLIP", "VAE", "VAE"), "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": (["h3", "ltx-2"],)}}

    def make(self, family):
        if family == "h3":
            return TextEncoder(), VideoVAE(24, 16, lambda frames: (frames - 2) // 5 * 17 + 5), AudioVAE(3, 40)
        return TextEncoder(), VideoVAE(128, 32, lambda frames: (frames - 1) * 8 + 1), AudioVAE(2, 25)


class TinyUpscaler:
    """ComfyUI's own class, with random weights."""

    RETURN_TYPES, FUNCTION = ("LATENT_UPSCALE_MODEL",), "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def make(self):
        from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler

        model = LatentUpsampler(torch.nn, mid_channels=32, num_blocks_per_stage=1)
        model.get_dtype = lambda: torch.float32
        device = comfy.model_management.get_torch_device()
        return (comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu")),)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (TinyCodecs, TinyUpscaler)}
