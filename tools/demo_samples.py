"""Posts the Wan workflow once without the patch and once for each mode, and prints what ran and how it compares.

Then it samples the trained model, to show what the modes do to a video.
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from attention_patch.cli.install import install
from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.cards import PV, card_of
from attention_patch.kernels.testing import fp64
from attention_patch.nodes import defaults

from .checkout import WORK
from .comfyui import wan
from .comfyui.server import ComfyUI
from .shapes import render

DEFAULT = f"sla {defaults.SPARSITY} (default)"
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


def compare(size: wan.Size, video: wan.Video, flags: Sequence[str] = (), patched: bool = True) -> None:
    """Fails unless each quantised mode ran on a bundled kernel or, without a GPU, on the reference."""
    on_gpu = torch.cuda.is_available()
    kernels = card_of(torch.device("cuda", 0)).architecture.kernels if on_gpu else {}
    backends = list(kernels) if on_gpu else ["reference"]
    lacks_plus_plus = on_gpu and PV.FP8_HALF not in kernels.get("mma", {})
    patches = {
        name: patch for name, patch in PATCHES.items() if patched and not (name == "sage2++" and lacks_plus_plus)
    }
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        wan.install_test_model(base, size)
        install(base)
        with ComfyUI(base, None if on_gpu else backends[0], flags) as comfyui:
            print(f"ComfyUI {comfyui.ask('/system_stats')['system']['comfyui_version']} at {comfyui.url}", *flags)
            print("Card:", comfyui.ask("/attention_patch/status")["card"]["label"])
            if not on_gpu:
                print("No GPU: the reference back end simulates the kernels in torch. Its times say nothing of theirs.")
            print(f"Wan with random weights: width {size.dim}, {size.layers} blocks, {video.tokens:,} tokens\n")
            print(f"{'':19}{'s/step':>8}{'speed-up':>10}{'difference':>12}  kernels")
            plain = timed_sample(comfyui, video)
            print(f"{'no patch':19}{plain.seconds_per_step:8.3f}{1:9.2f}x{'':12}  ComfyUI's attention", flush=True)
            for name, patch in patches.items():
                run = timed_sample(comfyui, video, **patch, strict=True)
                speed, difference = (
                    plain.seconds_per_step / run.seconds_per_step,
                    fp64.error(run.latent, plain.latent.double()),
                )
                ran = ", ".join(f"{row['kernel']} x {row['calls']}" for row in run.ran)
                print(f"{name:19}{run.seconds_per_step:8.3f}{speed:9.2f}x{difference:12.5f}  {ran}", flush=True)
                if name != "dense" and run.kernels.isdisjoint(f"{patch['mode']} on {backend}" for backend in backends):
                    raise SystemExit(f"{name} did not run on our kernel: {run.ran}")
                if not run.latent.isfinite().all():
                    raise SystemExit(f"{name} gave a result that is not finite.")
    print("\nThe difference is norm(patched - plain) / norm(plain) of the final latents.")


def show_shapes(clip: render.Clip) -> None:
    print(f"\nA small trained Wan: {clip.frames} frames of 1,024 tokens, {clip.steps} steps")
    with render.serve(backend=None if torch.cuda.is_available() else "reference") as comfyui:
        rows = {"dense": render.pictures(comfyui, clip, mode="dense")}
        for name in (DEFAULT, "sage2", "sla 0.9", "sla 0.9 drop"):
            rows[name] = render.pictures(comfyui, clip, **PATCHES[name], strict=True)
            print(f"{name:19}{float(render.psnr(rows[name], rows['dense'])):8.1f} dB against dense", flush=True)
    render.contact_sheet(rows, WORK / "contact-sheet.png")
    print(f"The frames are in {WORK / 'contact-sheet.png'}")


def main() -> None:
    try:
        if torch.cuda.is_available():
            compare(wan.Size(dim=1024, ffn=2048, layers=4), wan.Video(832, 480, 81, steps=6))
            show_shapes(render.Clip())
        else:
            compare(wan.Size(dim=256, ffn=256, layers=2), wan.Video(320, 256, 17, steps=3))
            show_shapes(render.Clip(frames=3, steps=10))
    except RunError as error:
        raise SystemExit(f"The demo failed: {error}") from None


if __name__ == "__main__":
    main()
