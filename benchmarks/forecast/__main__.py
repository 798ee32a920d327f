"""A whole prompt's speed against its PSNR, for pairs of the two sliders, for EasyCache and for fewer steps.

The PSNR is that of the demo's model. Random weights say nothing about which steps to forecast, so Wan 1.3B is timed
with the real steps of the small model's most typical video. The rest of the mean count is added at a real step's time.
"""

from __future__ import annotations

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from attention_patch.kernels.planner.machine import forced_backend
from tools.comfyui import wan
from tools.comfyui.server import ComfyUI
from tools.shapes import render

from .. import prompt
from ..device import describe, find_device
from . import videos
from .chart import chart
from .videos import Setting

SAGE2 = {"mode": "sage2"}
CURVES: dict[str, dict[float, Setting]] = {
    "sage2": {x: Setting(SAGE2 | {"forecast": x}) for x in (0, 0.35, 0.5, 0.65, 0.8, 1)},
    "sla 0.6": {x: Setting({"mode": "sla", "sparsity": 0.6, "forecast": x}) for x in (0, 0.5, 0.65, 0.8)},
    "sla 0.8": {x: Setting({"mode": "sla", "sparsity": 0.8, "forecast": x}) for x in (0, 0.5, 0.65, 0.8)},
    "EasyCache": {x: Setting(SAGE2, easy_cache=x) for x in (0.05, 0.1, 0.2)},
    "Fewer steps": {x: Setting(SAGE2, steps=x) for x in (14, 8)},
}


def seconds_of(comfyui: ComfyUI, setting: Setting, row: dict[str, Any]) -> float:
    """EasyCache is timed as so many steps, which leaves out its own cost."""
    real_steps = row["forecast"]["real_steps"] if row["forecast"] else range(round(row["passes"]))
    video = prompt.VIDEO if row["forecast"] else replace(prompt.VIDEO, steps=len(real_steps))
    timed = prompt.timed_prompt(comfyui, video, setting.patch, real_steps=" ".join(map(str, real_steps)))
    step_seconds = [after - before for before, after in itertools.pairwise(timed["step_ends"])]
    real = median(seconds for step, seconds in enumerate(step_seconds, 1) if step in real_steps)
    forecast = [seconds for step, seconds in enumerate(step_seconds, 1) if step not in real_steps]
    row |= {"real_step_seconds": real, "forecast_step_seconds": median(forecast) if forecast else None}
    return timed["seconds"] + (row["passes"] - len(real_steps)) * real


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forecast", description=__doc__)
    parser.add_argument("json", type=Path, help="the results, which are written as they come")
    parser.add_argument("--chart", type=Path, help="also draw them, with matplotlib")
    parser.add_argument("--videos", type=int, default=16, help="default: %(default)s")
    arguments = parser.parse_args()
    settings = [(name, value, setting) for name, curve in CURVES.items() for value, setting in curve.items()]
    results: dict[str, Any] = {**describe(find_device()), "rows": []}
    clips = [render.Clip(seed=seed) for seed in range(arguments.videos)]
    with render.serve(backend=forced_backend()) as comfyui:
        exact = [videos.sample(comfyui, clip, Setting({"mode": "dense"})) for clip in clips]
        for name, value, setting in settings:
            # Without strict, so small a model might run more exactly than the one that is timed.
            row = videos.measure(comfyui, clips, exact, replace(setting, patch=setting.patch | {"strict": True}))
            results["rows"].append({"curve": name, "value": value} | row)
            print(f"{name:12}{value:5}{row['passes']:6.1f} passes{row['psnr']:6.1f} dB, worst {row['worst_psnr']:.1f}")
            arguments.json.write_text(json.dumps(results), "utf-8")
        wan.install_test_model(comfyui.base, prompt.WAN_1_3B)
        print(wan.NO_BOUND)
        prompt.warm_up(comfyui, [SAGE2, {"mode": "sla"}], prompt.VIDEO)
        results["stock_seconds"] = prompt.timed_prompt(comfyui, prompt.VIDEO, {})["seconds"]
        for (name, value, setting), row in zip(settings, results["rows"], strict=True):
            row["speed_up"] = results["stock_seconds"] / seconds_of(comfyui, setting, row)
            print(f"{name:12}{value:5}{row['speed_up']:6.2f}x", flush=True)
            arguments.json.write_text(json.dumps(results), "utf-8")
    if arguments.chart:
        chart(results, arguments.chart)


if __name__ == "__main__":
    main()
