"""Forecasting on the second small model: on each of ComfyUI's samplers, and against EasyCache. It needs no GPU."""

from __future__ import annotations

import argparse
import itertools
from dataclasses import replace

from tools.comfyui.server import ComfyUI
from tools.shapes import render, textures

from . import videos
from .videos import Setting

DENSE = {"mode": "dense"}
USUAL_SAMPLERS = ("euler", "uni_pc", "res_multistep", "dpmpp_2m")
CFGS = (1, 4)
STRENGTHS = [step / 20 for step in range(6, 21)]


def against_easy_cache(comfyui: ComfyUI, clips: list[render.Clip]) -> str:
    """At 0.5, and at the lowest forecast that takes no more passes than EasyCache at 0.1."""
    exact = [videos.sample(comfyui, clip, Setting(DENSE)) for clip in clips]

    def measure(strength: float = 0, easy_cache: float = 0) -> tuple[float, float, float]:
        row = videos.measure(comfyui, clips, exact, Setting(DENSE | {"forecast": strength}, easy_cache))
        return row["passes"], row["psnr"], row["worst_psnr"]

    easy = measure(easy_cache=0.1)
    low, high, level = 0, len(STRENGTHS), None
    while low < high:
        middle = (low + high) // 2
        if (row := measure(STRENGTHS[middle]))[0] <= easy[0]:
            high, level = middle, row
        else:
            low = middle + 1
    rows = {"0.5": measure(0.5), "EasyCache": easy} | ({f"{STRENGTHS[high]}": level} if level else {})
    return "; ".join("{}: {:.1f} passes, {:.1f} dB, worst {:.1f}".format(name, *row) for name, row in rows.items())


def on_its_own(comfyui: ComfyUI, clips: list[render.Clip]) -> str:
    setting = Setting(DENSE | {"forecast": 0.5})
    if reason := (videos.sample(comfyui, clips[0], setting).forecast or {})["reason"]:
        return reason
    row = videos.measure(comfyui, clips, [videos.sample(comfyui, clip, Setting(DENSE)) for clip in clips], setting)
    return "{passes:.1f} passes, {psnr:.1f} dB, worst {worst_psnr:.1f}".format(**row)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forecast.samplers", description=__doc__)
    parser.add_argument("--frames", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--pixels", type=int, default=32, help="a multiple of 4. Default: %(default)s")
    parser.add_argument("--videos", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the first video")
    arguments = parser.parse_args()
    prompts = zip(range(arguments.videos), itertools.cycle(textures.PROMPTS))
    size = render.Clip(arguments.frames, pixels=arguments.pixels)
    clips = [replace(size, seed=arguments.seed + number, prompt=prompt) for number, prompt in prompts]
    with render.serve() as comfyui:
        every_sampler = comfyui.ask("/object_info/KSampler")["KSampler"]["input"]["required"]["sampler_name"][0]
        cases = [(against_easy_cache, *case) for case in itertools.product(USUAL_SAMPLERS, CFGS)]
        cases += [(on_its_own, name, CFGS[-1]) for name in every_sampler if name not in USUAL_SAMPLERS]
        for measure, sampler, cfg in cases:
            result = measure(comfyui, [replace(clip, sampler=sampler, cfg=cfg) for clip in clips])
            print(f"{sampler:31} CFG {cfg}  {result}", flush=True)


if __name__ == "__main__":
    main()
