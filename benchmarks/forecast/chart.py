"""Draws a whole prompt's speed against its PSNR."""

from __future__ import annotations

import itertools
import operator
from pathlib import Path
from typing import Any


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 4.6), dpi=100, layout="constrained")
    panel = figure.subplots()
    for name, group in itertools.groupby(results["rows"], operator.itemgetter("curve")):
        rows = list(group)
        is_ours = any(row["forecast"] for row in rows)
        points = [(row["speed_up"], row["psnr"]) for row in rows]
        label = f"{name}, at each forecast" if is_ours else f"{name}, in sage2"
        (line,) = panel.plot(*zip(*points, strict=True), "o-" if is_ours else "s:", markersize=4, label=label)
        for point, row in zip(points, rows, strict=True):
            panel.annotate(row["value"], point, (4, 3), textcoords="offset points", fontsize=8, color=line.get_color())
    panel.set_xlabel("Speed of a whole prompt of Wan 1.3B, as a multiple of stock ComfyUI's")
    panel.set_ylabel("PSNR of a small model, dB (higher is closer to exact)")
    panel.grid(alpha=0.3)
    panel.legend(frameon=False)
    figure.savefig(path)
