"""Samples the demo's model without ComfyUI, so that any kernel can stand in as its attention."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from attention_patch.cli.bench.contenders import Attend, Contender, first_line
from tools.shapes import scenes
from tools.shapes.model import FILE, SelfAttention, SmallWan
from tools.shapes.render import Clip, psnr

SHIFT = 8
DENSE_SHARE = 0.2
"""Of the steps. The first ones run on exact attention, whatever the contender."""


class StandIn(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Autocast would lower the precision of whatever a kernel prepares in torch.
        with torch.autocast(q.device.type, enabled=False):
            return self.attend(q, k, v)


def psnrs(contenders: Sequence[Contender], clip: Clip, device: torch.device) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each contender's PSNR against the dense render, in dB. One that cannot run has only a `reason`."""
    model = SmallWan.load(FILE).to(device)
    times = torch.linspace(1, 0, clip.steps + 1, device=device)
    sigmas = SHIFT * times / (1 + (SHIFT - 1) * times)
    dense_steps = round(DENSE_SHARE * clip.steps)
    start = _euler(model, scaled_dot_product_attention, _noise(clip).to(device), sigmas[: dense_steps + 1])

    def finish(attend: Attend) -> Tensor:
        return scenes.to_pictures(_euler(model, attend, start, sigmas[dense_steps:]))

    def measure(attend: Attend) -> dict[str, Any]:
        try:
            videos = psnr(finish(attend), dense)
        except Exception as error:  # A peer refuses a call in ways of its own.
            return {"reason": first_line(error)}
        if videos.isnan().any():
            return {"reason": "its video is not finite"}
        return {"mean": float(videos.mean()), "videos": videos.tolist()}

    dense = finish(scaled_dot_product_attention)
    for contender in contenders:
        yield contender.name, measure(contender.attend)


def _noise(clip: Clip) -> Tensor:
    """Drawn on the CPU, as ComfyUI's is, so that a seed gives the same videos in both."""
    side = scenes.PIXELS // 2
    return torch.randn(clip.videos, 16, clip.frames, side, side, generator=torch.Generator().manual_seed(clip.seed))


def _euler(model: SmallWan, attend: Attend, latent: Tensor, sigmas: Tensor) -> Tensor:
    for attention in [module for module in model.modules() if isinstance(module, SelfAttention)]:
        attention.attn_op["local_attn"] = StandIn(attend)
    for sigma, next_sigma in itertools.pairwise(sigmas):
        with torch.autocast(latent.device.type, torch.bfloat16):
            velocity = model(latent, sigma.expand(len(latent)))
        latent = latent + (next_sigma - sigma) * velocity.float()
    return latent
