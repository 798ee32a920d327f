"""PSNR against the dense render, over sparsity, of the demo's model in a real ComfyUI. The plot needs matplotlib."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from tools.shapes import render

SPARSITIES = (0.5, 0.7, 0.8, 0.9, 0.95)
SETTINGS: dict[str, dict[str, Any]] = {
    "drop": {"skipped": "drop", "regroup": False},
    "summarize": {"skipped": "summarize", "regroup": False},
    "drop, regroup": {"skipped": "drop", "regroup": True},
    "summarize, regroup (default)": {"skipped": "summarize", "regroup": True},
}
SCHEDULES = {"First fifth of the steps dense (default)": 0.2, "Every step sparse": 0.0}
FINE_TUNED = "SLA fine-tune at 0.9"
CLIP = render.Clip(videos=16)


def measure(fine_tuned: Path) -> dict[str, Any]:
    """Each video's PSNR, by schedule, setting and sparsity."""
    with render.serve(fine_tuned) as comfyui:
        dense = render.pictures(comfyui, CLIP, mode="dense")

        def psnr(**patch: Any) -> list[float]:
            return render.psnr(render.pictures(comfyui, CLIP, strict=True, **patch), dense).tolist()

        def curve(**patch: Any) -> list[list[float]]:
            return [psnr(mode="sla", sparsity=sparsity, **patch) for sparsity in SPARSITIES]

        curves = {
            schedule: {name: curve(sparse_start=start, **patch) for name, patch in SETTINGS.items()}
            for schedule, start in SCHEDULES.items()
        }
        curves["Every step sparse"][FINE_TUNED] = curve(model=fine_tuned.name)
        return {"sage2": psnr(mode="sage2"), "curves": curves}


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, ceiling = Figure((10, 4), dpi=100, layout="constrained"), float(torch.tensor(results["sage2"]).mean())
    panels = figure.subplots(1, len(SCHEDULES), sharey=True)
    for panel, (schedule, curves) in zip(panels, results["curves"].items(), strict=True):
        for name, curve in curves.items():
            values = torch.tensor(curve)
            errors = values.std(1) / values.shape[1] ** 0.5
            panel.errorbar(SPARSITIES, values.mean(1), errors, marker="o", capsize=2, label=name)
        panel.axhline(ceiling, color="grey", linestyle="--", label="sage2, nothing skipped")
        panel.set(title=schedule, xlabel="sparsity", xticks=SPARSITIES)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("PSNR against dense, dB")
    figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fine_tuned", type=Path, help="from python -m tools.shapes.train --sla")
    parser.add_argument("plot", type=Path, help="the PNG file to write")
    parser.add_argument("--json", type=Path, help="also write every video's PSNR here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("The benchmark needs a GPU, and torch found none.")
    results = measure(arguments.fine_tuned)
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
