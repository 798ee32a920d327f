"""Samples the demo's model in a real ComfyUI, and lays its frames side by side."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from attention_patch.cli.install import install
from attention_patch.runtime.settings import Settings

from ..comfyui import wan
from ..comfyui.server import ComfyUI
from . import scenes, textures
from .model import FILE, TEXT_WIDTH, TEXTURES_FILE

LABEL_WIDTH = 210


@dataclass(frozen=True)
class Clip:
    frames: int = scenes.FRAMES
    steps: int = 20
    videos: int = 1
    seed: int = 0
    pixels: int = scenes.PIXELS
    sampler: str = "euler"
    prompt: str | None = None
    """One of the second model's. Without one, the demo's model runs."""
    cfg: float = 1


def install_demo_model(base: Path, *more_models: Path) -> None:
    for file in (FILE, TEXTURES_FILE, *more_models):
        shutil.copy(file, base / "models" / "diffusion_models")


@contextlib.contextmanager
def serve(*more_models: Path, backend: str | None = None) -> Iterator[ComfyUI]:
    """A ComfyUI in a temporary folder, with the pack and the demo's model."""
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        wan.install_test_model(base)
        install_demo_model(base, *more_models)
        install(base)
        with ComfyUI(base, backend) as comfyui:
            yield comfyui


def workflow(clip: Clip, model: str = FILE.name, **patch: Any) -> dict[str, Any]:
    """A latent frame stands for four of Wan's, and a pixel for four."""
    # These models are trained, so they keep the bound.
    if patch:
        patch.setdefault("max_error", Settings.max_error)
    nodes = wan.workflow(wan.Video(4 * clip.pixels, 4 * clip.pixels, 4 * clip.frames - 3, clip.steps), **patch)
    nodes[wan.LOADER] = {
        "class_type": "AttentionPatchLoader",
        "inputs": {"unet_name": TEXTURES_FILE.name if clip.prompt else model, "weight_dtype": "default"},
    }
    nodes[wan.LATENT]["inputs"]["batch_size"] = clip.videos
    nodes[wan.SAMPLER]["inputs"] |= {"seed": clip.seed, "sampler_name": clip.sampler, "cfg": clip.cfg}
    for prompt in (wan.POSITIVE, wan.NEGATIVE):
        nodes[prompt]["inputs"] |= {"width": TEXT_WIDTH, "tokens": textures.PROMPT_TOKENS}
    nodes[wan.POSITIVE]["inputs"]["seed"] = textures.PROMPTS.get(clip.prompt or "", 1)
    nodes[wan.NEGATIVE]["inputs"]["seed"] = textures.NO_PROMPT
    nodes["save"]["inputs"]["samples"] = ["unscaled", 0]
    return nodes | {"unscaled": {"class_type": "WithoutVAEScaling", "inputs": {"samples": [wan.SAMPLER, 0]}}}


def pictures(comfyui: ComfyUI, clip: Clip, model: str = FILE.name, **patch: Any) -> Tensor:
    """(videos, frames, 3, height, width). Fails if a setting that asks for sparsity got none."""
    sample = wan.sample(comfyui, workflow(clip, model, **patch))
    if patch.get("mode") == "sla" and not any("exact_share" in row for row in sample.ran):
        raise SystemExit(f"{patch} was never sparse: {sample.ran}")
    return scenes.to_pictures(sample.latent)


def psnr(frames: Tensor, dense: Tensor) -> Tensor:
    """In dB, for each video."""
    return -10 * (frames - dense).square().flatten(1).mean(1).log10()


def contact_sheet(rows: dict[str, Tensor], path: Path) -> None:
    """A row for the first video of each setting. The first setting is what the others are measured against."""
    dense, size = next(iter(rows.values()))[:1], scenes.PIXELS + 2
    sheet = Image.new("RGB", (LABEL_WIDTH + dense.shape[1] * size, len(rows) * size), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for row, (name, videos) in enumerate(rows.items()):
        label = f"{name}\n{float(psnr(videos[:1], dense)):.1f} dB" if row else name
        draw.multiline_text((8, (row + 0.5) * size), label, "black", font, anchor="lm")
        for column, frame in enumerate((videos[0].permute(0, 2, 3, 1) * 255).round().byte().numpy()):
            sheet.paste(Image.fromarray(frame), (LABEL_WIDTH + column * size, row * size + 1))
    sheet.save(path, optimize=True)
