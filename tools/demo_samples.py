"""Posts the Wan workflow once without the patch and once for each mode, and prints what ran and how it compares.

Then it samples the trained model, to show what the modes do to a video.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from attention_patch.cli.install import install
from attention_patch.cli.progress import show_progress
from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.cards import PV, card_of
from attention_patch.kernels.testing import fp64
from attention_patch.runtime.settings import Settings

from .checkout import WORK
from .comfyui import wan
from .comfyui.server import ComfyUI
from .shapes import render

NO_PATCH = "no patch"
DEFAULT = f"sla {Settings.sparsity} (default)"
FORECAST = "sage2, forecast 0.5"
PATCHES: dict[str, dict[str, Any]] = {
    DEFAULT: {"mode": "sla"},
    "dense": {"mode": "dense"},
    "sage2": {"mode": "sage2"},
    "sage2++": {"mode": "sage2++"},
    "int8": {"mode": "int8"},
    "sla 0.9": {"mode": "sla", "sparsity": 0.9},
    "sla 0.9 drop": {"mode": "sla", "sparsity": 0.9, "skipped": "drop", "regroup": False},
}


def timed_sample(comfyui: ComfyUI, video: wan.Video, **patch: Any) -> wan.Sample:
    """On a card, one step comes first to compile the kernels."""
    if torch.cuda.is_available():
        wan.sample(comfyui, wan.workflow(replace(video, steps=1), **patch))
    return wan.sample(comfyui, wan.workflow(video, **patch))


def compare(size: wan.Size, video: wan.Video) -> None:
    """Fails unless each quantised mode ran on a bundled kernel or, without a GPU, on the reference."""
    on_gpu = torch.cuda.is_available()
    kernels = card_of(torch.device("cuda", 0)).architecture.kernels if on_gpu else {}
    backends = list(kernels) if on_gpu else ["reference"]
    lacks_plus_plus = on_gpu and PV.FP8_HALF not in kernels.get("mma", {})
    patches = {name: patch for name, patch in PATCHES.items() if not (name == "sage2++" and lacks_plus_plus)}
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        wan.install_test_model(base, size)
        install(base)
        print("Starting ComfyUI", flush=True)
        with ComfyUI(base, None if on_gpu else backends[0]) as comfyui:
            print(f"ComfyUI {comfyui.ask('/system_stats')['system']['comfyui_version']} at {comfyui.url}")
            print("Card:", comfyui.ask("/attention_patch/status")["card"]["label"])
            if not on_gpu:
                print(
                    "No GPU: the kernels are simulated in torch, so the demo shows their results but not their speed."
                )
            print(f"Wan with random weights: width {size.dim}, {size.layers} blocks, {video.tokens:,} tokens")
            print(wan.NO_BOUND)
            samples = {}
            for name in with_progress([NO_PATCH, *patches]):
                if name == NO_PATCH:
                    samples[name] = timed_sample(comfyui, video)
                else:
                    samples[name] = timed_sample(comfyui, video, **patches[name], strict=True)
                    _check(name, samples[name], backends)
    print("\n" + table(samples, shows_times=on_gpu))
    print("\nThe difference is norm(patched - plain) / norm(plain) of the final latents.")


def _check(name: str, sample: wan.Sample, backends: Sequence[str]) -> None:
    mode = PATCHES[name]["mode"]
    if mode != "dense" and sample.kernels.isdisjoint(f"{mode} on {backend}" for backend in backends):
        raise SystemExit(f"{name} did not run on our kernel: {sample.ran}")
    if not sample.latent.isfinite().all():
        raise SystemExit(f"{name} gave a result that is not finite.")


def table(samples: dict[str, wan.Sample], shows_times: bool) -> str:
    plain = samples[NO_PATCH]
    headings = f"{'s/step':>8}{'speed-up':>10}" if shows_times else ""
    lines = [f"{'':19}{headings}{'difference':>12}  kernels"]
    for name, sample in samples.items():
        seconds = sample.seconds_per_step
        times = f"{seconds:8.3f}{plain.seconds_per_step / seconds:9.2f}x" if shows_times else ""
        difference = "" if sample is plain else f"{fp64.error(sample.latent, plain.latent.double()):.5f}"
        ran = ", ".join(f"{row['kernel']} x {row['calls']}" for row in sample.ran) or "ComfyUI's attention"
        lines.append(f"{name:19}{times}{difference:>12}  {ran}")
    return "\n".join(lines)


def with_progress(names: Sequence[str]) -> Iterator[str]:
    sys.stdout.flush()
    for done, name in enumerate(names):
        show_progress(f"{name:19}", done, len(names))
        yield name
    show_progress(f"{'done':19}", len(names), len(names))


def show_shapes(clip: render.Clip) -> None:
    print(f"\nA small trained Wan: {clip.frames} frames of 1,024 tokens, {clip.steps} steps", flush=True)
    with render.serve(backend=None if torch.cuda.is_available() else "reference") as comfyui:
        patches = PATCHES | {FORECAST: {"mode": "sage2", "forecast": 0.5}}
        names = ("dense", DEFAULT, "sage2", "sla 0.9", "sla 0.9 drop", FORECAST)
        rows = {name: render.pictures(comfyui, clip, **patches[name], strict=True) for name in with_progress(names)}
        forecast = comfyui.ask("/attention_patch/status")["reports"][wan.PATCH]["report"]["forecast"]
    for name in names[1:]:
        print(f"{name:19}{float(render.psnr(rows[name], rows['dense'])):8.1f} dB against exact attention")
    print(f"With the forecast, the model ran at {len(forecast['real_steps'])} of {forecast['steps']} steps.")
    render.contact_sheet(rows, WORK / "contact-sheet.png")
    print(f"The frames are in {WORK / 'contact-sheet.png'}")


def main() -> None:
    try:
        if torch.cuda.is_available():
            compare(wan.Size(dim=1024, ffn=2048, layers=4), wan.Video(832, 480, 81, steps=6))
            show_shapes(render.Clip())
        else:
            compare(wan.Size(dim=256, ffn=256, layers=2), wan.Video(320, 256, 17, steps=3))
            show_shapes(render.Clip(frames=2, steps=16))
    except RunError as error:
        raise SystemExit(f"The demo failed: {error}") from None


if __name__ == "__main__":
    main()
