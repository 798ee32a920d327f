"""Draws the second model's material: drifting clouds, lava, ripples and hills, with detail at every scale.

A prompt is the random conditioning of one seed. A feature has the same size in pixels in a picture of any size.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

PROMPTS = {"clouds": 1, "lava": 3, "ripples": 4, "hills": 5}
NO_PROMPT = 2
PROMPT_TOKENS = 8
LARGEST_FEATURE = 48
"""In pixels."""


def conditioning(seed: int, width: int) -> Tensor:
    """What the node RandomConditioning gives."""
    return torch.randn(1, PROMPT_TOKENS, width, generator=torch.Generator().manual_seed(seed))


def draw(prompt: str, videos: int, frames: int, pixels: int, generator: torch.Generator) -> Tensor:
    """(videos, frames, 3, pixels, pixels), from 0 to 1."""
    device = generator.device
    time = torch.arange(frames, device=device).view(-1, 1, 1, 1)
    x = torch.arange(pixels, device=device) + 0.5
    y = x[:, None]

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(videos, 1, channels, 1, 1, generator=generator, device=device)

    def tint(*colour: float) -> Tensor:
        return torch.tensor(colour, device=device).view(3, 1, 1) + uniform(-0.12, 0.12, 3)

    def field(slope: float, speed: float = 3) -> Tensor:
        """Noise of unit variance, whose amplitude falls as this power of the frequency. It drifts."""
        across = torch.fft.fftfreq(2 * pixels, device=device)
        down = across[:, None]
        amplitude = (across**2 + down**2 + LARGEST_FEATURE**-2) ** (-slope / 2)
        waves = torch.randn(videos, 1, 1, *amplitude.shape, dtype=torch.cfloat, generator=generator, device=device)
        drift = 2j * math.pi * time * (across * uniform(-speed, speed) + down * uniform(-speed, speed))
        noise = torch.fft.ifft2(waves * amplitude * drift.exp(), norm="forward").real
        return noise[..., :pixels, :pixels] * 2**0.5 / amplitude.norm()

    if prompt == "clouds":
        picture = torch.lerp(tint(0.2, 0.45, 0.85), 0.85 + 0.08 * field(1.5), (2.5 * field(1.8)).sigmoid())
    elif prompt == "lava":
        picture = torch.lerp(tint(0.15, 0.1, 0.1) + 0.04 * field(1), tint(1, 0.55, 0.1), (-5 * field(2.5).abs()).exp())
    elif prompt == "ripples":
        distance = (x - uniform(0, pixels)).hypot(y - uniform(0, pixels)) + 2 * field(3, speed=1)
        crests = (distance * uniform(0.3, 0.6) - time * uniform(0.5, 1)).sin()
        picture = tint(0.15, 0.5, 0.5) + 0.22 * crests + 0.06 * field(2)
    else:
        picture = torch.lerp(tint(0.5, 0.3, 0.7), tint(1, 0.7, 0.4), (y / pixels).expand(-1, pixels))
        for height, colour in ((0.45, (0.35, 0.4, 0.5)), (0.7, (0.15, 0.4, 0.15))):
            ground = field(2.2, speed=5 * height)
            is_below = (y - pixels * height - 5 * ground[..., :1, :].mean(1, True)).clamp(0, 1)
            picture = torch.lerp(picture, tint(*colour) + 0.06 * ground, is_below)
    return picture.clamp(0, 1)
