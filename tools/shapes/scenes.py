"""Draws a red disc, a green square and a blue triangle that drift over a shaded background.

A latent is the picture itself: its 16 channels are the red, green, blue and grey of 2 x 2 pixels, from -1 to 1.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

PIXELS = 128
FRAMES = 8
"""8 frames of 32 x 32 tokens are 8,192 tokens."""
COLOURS = ((1.0, 0.2, 0.15), (0.2, 0.9, 0.3), (0.3, 0.5, 1.0))


def draw(videos: int, frames: int, generator: torch.Generator) -> Tensor:
    """(videos, frames, 3, PIXELS, PIXELS), from 0 to 1."""
    device = generator.device

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(videos, 1, channels, 1, 1, generator=generator, device=device)

    time = torch.arange(frames, device=device).view(-1, 1, 1, 1)
    x = torch.arange(PIXELS, device=device) + 0.5
    y = x[:, None]
    picture = torch.lerp(uniform(0, 0.3, 3), uniform(0, 0.3, 3), (y / PIXELS).expand(-1, PIXELS))
    for kind, colour in enumerate(COLOURS):
        radius, heading, speed = uniform(15, 21), uniform(0, 2 * math.pi), uniform(3, 6)
        room = PIXELS - 2 * radius
        # Folding the path makes the shape bounce off the edges.
        dx, dy = (
            axis - radius - ((uniform(0, 2) * room + time * speed * step) % (2 * room) - room).abs()
            for axis, step in ((x, heading.cos()), (y, heading.sin()))
        )
        outside = (
            dx.hypot(dy) - radius,
            dx.abs().maximum(dy.abs()) - 0.85 * radius,
            (0.866 * dx.abs() - 0.5 * dy).maximum(dy) - 0.6 * radius,
        )[kind]
        paint = torch.stack([x.new_full((1, 1), value) for value in colour])
        picture = torch.lerp(picture, paint, (0.5 - outside).clamp(0, 1))
    return picture


def to_latent(pictures: Tensor) -> Tensor:
    """(videos, 16, frames, height, width), as the model sees it."""
    return pixel_unshuffle(torch.cat([pictures, pictures.mean(2, keepdim=True)], 2) * 2 - 1, 2).transpose(1, 2)


def to_pictures(latent: Tensor) -> Tensor:
    return (pixel_shuffle(latent.transpose(1, 2), 2)[:, :, :3] / 2 + 0.5).clamp(0, 1)
