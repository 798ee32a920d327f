"""PSNR against the dense render, over sparsity, of the demo's model in a real ComfyUI. The plot needs matplotlib."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from attention_patch.kernels.planner.machine import forced_backend
from tools.shapes import render

from .device import find_device

SPARSITIES = (0.5, 0.7, 0.8, 0.9, 0.95)
DEFAULT = "summarize, regroup (default)"
SETTINGS: dict[str, dict[str, Any]] = {
    DEFAULT: {"skipped": "summarize", "regroup": True},
    "summarize": {"skipped": "summarize", "regroup": False},
    "drop": {"skipped": "drop", "regroup": False},
}
EVERY_STEP = "Every step sparse"
DENSE_START = "First fifth of the steps dense"
FINE_TUNED = "SLA fine-tune at 0.9"
CLIP = render.Clip(videos=16)
NO_FILE = Path("-")


def measure(fine_tuned: Path | None) -> dict[str, Any]:
    """Each video's PSNR, by schedule, setting and sparsity."""
    more_models = [fine_tuned] if fine_tuned else []
    with render.serve(*more_models, backend=forced_backend()) as comfyui:
        dense = render.pictures(comfyui, CLIP, mode="dense")

        def psnr(**patch: Any) -> list[float]:
            return render.psnr(render.pictures(comfyui, CLIP, strict=True, **patch), dense).tolist()

        def curve(**patch: Any) -> list[list[float]]:
            return [psnr(mode="sla", sparsity=sparsity, **patch) for sparsity in SPARSITIES]

        ceiling = psnr(mode="sage2")
        curves = {
            EVERY_STEP: {name: curve(sparse_start=0.0, **patch) for name, patch in SETTINGS.items()},
            DENSE_START: {DEFAULT: curve(sparse_start=0.2, **SETTINGS[DEFAULT])},
        }
        if fine_tuned:
            curves[EVERY_STEP][FINE_TUNED] = curve(sparse_start=0.0, model=fine_tuned.name)
        return {"sage2": ceiling, "sparsities": SPARSITIES, "curves": curves}


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 5), dpi=100, layout="constrained")
    panel = figure.subplots()
    for schedule, curves in results["curves"].items():
        for name, curve in curves.items():
            values = torch.tensor(curve)
            errors = values.std(1) / values.shape[1] ** 0.5
            label = name if schedule == EVERY_STEP else f"{name.removesuffix(' (default)')}; {schedule.lower()}"
            style = "o-" if schedule == EVERY_STEP else "o:"
            panel.errorbar(results["sparsities"], values.mean(1), errors, fmt=style, capsize=2, label=label)
    ceiling = float(torch.tensor(results["sage2"]).mean())
    panel.axhline(ceiling, color="grey", linestyle="--", label="sage2, nothing skipped")
    panel.set(xlabel="sparsity, mean over the sparse steps", xticks=results["sparsities"])
    panel.set_ylabel("PSNR against dense, dB")
    panel.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fine_tuned", type=Path, help="from python -m tools.shapes.train --sla, or - to leave it out")
    parser.add_argument("plot", type=Path, help="the PNG file to write")
    parser.add_argument("--json", type=Path, help="also write every video's PSNR here")
    arguments = parser.parse_args()
    fine_tuned = None if arguments.fine_tuned == NO_FILE else arguments.fine_tuned
    if fine_tuned and not fine_tuned.is_file():
        parser.error(f"{fine_tuned} is not a file")
    find_device()
    results = measure(fine_tuned)
    if arguments.json:
        arguments.json.write_text(json.dumps(results), "utf-8")
    print(f"Mean PSNR of {CLIP.videos} videos, in dB. sage2 has {torch.tensor(results['sage2']).mean():.1f}.")
    for schedule, curves in results["curves"].items():
        print(f"\n{schedule:42}", *(f"{sparsity:6}" for sparsity in SPARSITIES))
        for name, curve in curves.items():
            print(f"  {name:40}", *(f"{value:6.1f}" for value in torch.tensor(curve).mean(1)))
    plot(results, arguments.plot)


if __name__ == "__main__":
    main()
