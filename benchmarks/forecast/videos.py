"""Samples a small model one video at a time, as users do, so that each video chooses its own real steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from tools.comfyui import wan
from tools.comfyui.server import ComfyUI
from tools.shapes import render, scenes
from tools.shapes.model import BLOCKS


@dataclass(frozen=True)
class Setting:
    patch: dict[str, Any] = field(default_factory=dict)
    easy_cache: float = 0
    """The threshold of ComfyUI's EasyCache, where that node is added."""
    steps: int | None = None
    """Where they are fewer than the exact video's."""


class Video(NamedTuple):
    pictures: Tensor
    passes: int
    forecast: dict[str, Any] | None


def sample(comfyui: ComfyUI, clip: render.Clip, setting: Setting) -> Video:
    nodes = render.workflow(replace(clip, steps=setting.steps or clip.steps), **setting.patch)
    if setting.easy_cache:
        inputs = {"reuse_threshold": setting.easy_cache, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
        nodes["copy"] = {"class_type": "CopyInput", "inputs": {"model": [wan.SHIFT, 0]}}
        nodes["cache"] = {"class_type": "EasyCache", "inputs": inputs | {"model": ["copy", 0]}}
        nodes["timer"]["inputs"]["model"] = ["cache", 0]
    latent = wan.sample(comfyui, nodes).latent
    report = comfyui.ask("/attention_patch/status")["reports"][wan.PATCH]["report"]
    # Each block calls attention twice. With CFG, these small models take both prompts in one pass.
    passes = sum(row["calls"] for row in report["kernels"]) // (2 * BLOCKS)
    return Video(scenes.to_pictures(latent), passes, report["forecast"])


def measure(comfyui: ComfyUI, clips: Sequence[render.Clip], exact: Sequence[Video], setting: Setting) -> dict[str, Any]:
    videos = [sample(comfyui, clip, setting) for clip in clips]
    psnrs = [float(render.psnr(own.pictures, other.pictures)) for own, other in zip(videos, exact, strict=True)]
    passes = fmean(video.passes for video in videos)
    typical = min(videos, key=lambda video: abs(video.passes - passes))
    return {"passes": passes, "psnr": fmean(psnrs), "worst_psnr": min(psnrs), "forecast": typical.forecast}
