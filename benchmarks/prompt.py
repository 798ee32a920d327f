"""A whole prompt in a real ComfyUI, with a newly added node: its speed against stock, beside its quality.

The speed is that of Wan 2.1 1.3B (random weights and so no max_error, 832 x 480 x 81, 20 steps, no CFG), from the
prompt's start to its end on the server's clock, with the model loaded and the kernels compiled.
The PSNR is the small Wan's against dense.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from attention_patch.kernels.call.validate import check_sparsity
from attention_patch.kernels.planner.machine import forced_backend
from tools.comfyui import wan
from tools.comfyui.server import ComfyUI
from tools.shapes import render

from .device import describe, find_device

WAN_1_3B = wan.Size(dim=1536, ffn=8960, layers=30)
VIDEO = wan.Video(832, 480, 81, steps=20)
NODE_SPARSITY = wan.workflow(VIDEO, mode="sla")[wan.PATCH]["inputs"]["sparsity"]
CLIP = render.Clip(videos=16)
WARM_UP_STEPS = 3
"""Enough for a step that is sparse and one that reuses its order, even after a dense one."""

Patches = dict[str, dict[str, Any]]


def patches_for(sparsities: Sequence[float]) -> Patches:
    sparse = {f"sla {x}": {"mode": "sla", "sparsity": x} for x in sorted(sparsities)}
    return {"sage2": {"mode": "sage2"}} | sparse


def psnrs(comfyui: ComfyUI, patches: Patches, clip: render.Clip) -> dict[str, dict[str, Any]]:
    dense = render.pictures(comfyui, clip, mode="dense")
    rows = {}
    for name, patch in patches.items():
        # Without strict, so small a model might run more exactly than the one that is timed.
        strict: dict[str, Any] = patch | {"strict": True}
        videos = render.psnr(render.pictures(comfyui, clip, **strict), dense)
        rows[name] = {"mean": float(videos.mean()), "videos": videos.tolist()}
        print(f"{name:12}{clip.steps:3} steps{videos.mean():7.2f} dB", flush=True)
    return rows


def warm_up(comfyui: ComfyUI, patches: Iterable[dict[str, Any]], video: wan.Video) -> None:
    """The first prompt of each mode loads the model, or compiles."""
    wan.sample(comfyui, wan.workflow(replace(video, steps=1)))
    for patch in {patch["mode"]: patch for patch in patches}.values():
        wan.sample(comfyui, wan.workflow(replace(video, steps=WARM_UP_STEPS), **patch))


def speeds(comfyui: ComfyUI, patches: Patches, video: wan.Video) -> Iterator[tuple[str, dict[str, Any]]]:
    print(wan.NO_BOUND)
    warm_up(comfyui, patches.values(), video)
    stock = timed_prompt(comfyui, video, {})
    for name, patch in [("stock", dict[str, Any]()), *patches.items()]:
        row = timed_prompt(comfyui, video, patch) if patch else stock
        row["speed_up"] = stock["seconds"] / row["seconds"]
        ran = ", ".join(f"{x['kernel']} x {x['calls']}" for x in row["ran"])
        print(f"{name:12}{row['seconds']:7.2f} s{row['speed_up']:6.2f}x  {ran}", flush=True)
        yield name, row


def timed_prompt(comfyui: ComfyUI, video: wan.Video, patch: dict[str, Any], real_steps: str = "") -> dict[str, Any]:
    nodes = wan.workflow(video, **patch)
    nodes["timer"]["inputs"]["real_steps"] = real_steps
    sample = wan.sample(comfyui, nodes)
    if not sample.latent.isfinite().all():
        raise SystemExit(f"{patch or 'Stock'} gave a result that is not finite.")
    if patch and not any(kernel.startswith(f"{patch['mode']} on ") for kernel in sample.kernels):
        raise SystemExit(f"{patch} did not run on its kernel: {sample.ran}")
    (entry,) = comfyui.ask("/history?max_items=1").values()
    milliseconds = {event: details["timestamp"] for event, details in entry["status"]["messages"]}
    seconds = (milliseconds["execution_success"] - milliseconds["execution_start"]) / 1000
    return {"seconds": seconds, "step_ends": [end - sample.step_ends[0] for end in sample.step_ends], "ran": sample.ran}


def add_results(results: dict[str, Any], comfyui: ComfyUI, arguments: argparse.Namespace) -> Iterator[None]:
    """Pauses after each result, so that it can be saved. Each model's prompts run together, so that it loads once."""
    print(f"{results['card']}, torch {results['torch']}", flush=True)
    patches = patches_for(arguments.sparsities or [NODE_SPARSITY])
    for steps in arguments.psnr_steps:
        results["psnr"][str(steps)] = psnrs(comfyui, patches, replace(CLIP, steps=steps, seed=arguments.seed))
        yield
    if not arguments.no_speed:
        wan.install_test_model(comfyui.base, WAN_1_3B)
        for name, row in speeds(comfyui, patches, VIDEO):
            results["speed"][name] = row
            yield


def table(results: dict[str, Any]) -> str:
    rows = {"speed": {name: f"{row['speed_up']:.2f}" for name, row in results["speed"].items() if name != "stock"}}
    for steps, found in results["psnr"].items():
        rows[f"PSNR, {steps} steps"] = {name: f"{row['mean']:.1f}" for name, row in found.items()}
    names = max(rows.values(), key=len)
    lines = [f"{'':16}" + "".join(f"{name:>10}" for name in names)]
    lines += [f"{title:16}" + "".join(f"{row[name]:>10}" for name in names) for title, row in rows.items() if row]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sparsities", type=float, nargs="*", help="of sla. By default, the node's")
    parser.add_argument("--psnr-steps", type=int, nargs="*", default=[CLIP.steps], help="as in 20 8 4, or none")
    parser.add_argument("--seed", type=int, default=CLIP.seed, help="of the small Wan's videos")
    parser.add_argument("--no-speed", action="store_true", help="measure the PSNR alone")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    try:
        for sparsity in arguments.sparsities:
            check_sparsity(sparsity)
    except ValueError as error:
        parser.error(str(error))
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"{arguments.json.parent} is not a folder")
    results: dict[str, Any] = {**describe(find_device()), "seed": arguments.seed, "speed": {}, "psnr": {}}
    with render.serve(backend=forced_backend()) as comfyui:
        for _ in add_results(results, comfyui, arguments):
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1), "utf-8")
    print(f"\n{table(results)}")


if __name__ == "__main__":
    main()
