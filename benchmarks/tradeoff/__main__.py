"""Error against time, for `sla` over its sparsities, plain top-k, `sage2` and comfy-kitchen where it can be imported.

Each part that is asked for replaces that part of the JSON file and leaves the others, so they can be measured apart.
The table and the chart come from that file alone, and need no GPU.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from attention_patch.cli.bench.cases import PRESETS, Case, parse_shape, recorded_case
from attention_patch.cli.bench.contenders import Contender
from attention_patch.kernels.call.validate import check_sparsity
from tools.shapes.render import Clip

from ..device import ROUND_MS, describe, find_device, timed
from ..head_errors import head_errors, print_errors
from . import output
from .curves import SPARSITIES, curves
from .small_wan import psnrs

FORMAT_VERSION = 1


def measure_errors(contenders: list[Contender], case: Case, device: torch.device) -> dict[str, Any]:
    rows = head_errors(contenders, case.make(device))
    print(case.title)
    print_errors(rows)
    print()
    return {"case": asdict(case), "rows": rows}


def measure_psnr(contenders: list[Contender], clip: Clip, device: torch.device) -> dict[str, Any]:
    print(f"The small Wan: mean PSNR of {clip.videos} videos against dense, in dB")
    rows = {}
    for name, row in psnrs(contenders, clip, device):
        rows[name] = row
        print(f"{name:34}", f"not measured: {row['reason']}" if "reason" in row else f"{row['mean']:.2f}", flush=True)
    print()
    return {"clip": asdict(clip), "rows": rows}


def add_parts(results: dict[str, Any], arguments: argparse.Namespace, recordings: list[Case]) -> Iterator[None]:
    """Pauses after each part, so that it can be saved before the next one starts."""
    device = find_device()
    found = curves(arguments.sparsities, peers=not arguments.no_peers)
    contenders = [contender for curve in found.values() for contender in curve]
    if not arguments.no_peers and all(contender.kind == "ours" for contender in contenders):
        print("comfy-kitchen's sol_attn cannot be imported, so it is left out.\n", flush=True)
    for name, curve in found.items():
        known = results["curves"].setdefault(name, [])
        known += [contender.name for contender in curve if contender.name not in known]
    if arguments.speed:
        results["speed"] = describe(device) | timed(arguments.shape, contenders, device, arguments.round_ms)
        yield
    for case in recordings:
        results["errors"][Path(case.inputs).stem] = describe(device) | measure_errors(contenders, case, device)
        yield
    if arguments.psnr:
        clip = Clip(arguments.frames, arguments.steps, arguments.videos, arguments.seed)
        results["psnr"] = describe(device) | measure_psnr(contenders, clip, device)
        yield


def read_results(path: Path) -> dict[str, Any]:
    empty: dict[str, Any] = {"format_version": FORMAT_VERSION, "curves": {}, "speed": None, "errors": {}, "psnr": None}
    if not path.parent.is_dir():
        raise ValueError(f"{path.parent} is not a folder")
    try:
        results = json.loads(path.read_text("utf-8")) if path.exists() else empty
    except (OSError, ValueError):
        results = None
    if not isinstance(results, dict) or results.keys() != empty.keys():
        raise ValueError(f"{path} exists, and this benchmark did not write it")
    return results


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tradeoff", description=__doc__)
    parser.add_argument("json", type=Path, help="the file of results to make, or to add to")
    parser.add_argument("--speed", action="store_true", help="check and time the whole call against cuDNN")
    parser.add_argument(
        "--recordings",
        type=Path,
        nargs="+",
        default=[],
        help="measure the error on these files from benchmarks.accuracy. Each file's name titles its panel",
    )
    parser.add_argument("--psnr", action="store_true", help="sample the small Wan, with the first fifth dense")
    parser.add_argument("--chart", type=Path, help="the PNG or SVG file to draw")
    parser.add_argument("--sparsities", type=float, nargs="+", default=SPARSITIES, help="of sla")
    parser.add_argument("--no-peers", action="store_true", help="leave out comfy-kitchen")
    speed = parser.add_argument_group("with --speed")
    speed.add_argument("--shape", type=parse_shape, default=PRESETS["wan-480p"], help="BATCH,HEADS,TOKENS,HEAD_DIM")
    speed.add_argument("--round-ms", type=float, default=ROUND_MS, help="for each contender in each round")
    psnr = parser.add_argument_group("with --psnr")
    for name in ("frames", "steps", "videos", "seed"):
        psnr.add_argument(f"--{name}", type=int, default=getattr(Clip(videos=16), name), help="default: %(default)s")
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    try:
        results = read_results(arguments.json)
        recordings = [recorded_case(path) for path in arguments.recordings]
        for sparsity in arguments.sparsities:
            check_sparsity(sparsity)
    except ValueError as error:
        parser.error(str(error))
    if arguments.speed or recordings or arguments.psnr:
        with torch.no_grad():
            for _ in add_parts(results, arguments, recordings):
                arguments.json.write_text(json.dumps(results, indent=1), "utf-8")
    elif not results["curves"]:
        parser.error(f"{arguments.json} has no results yet: give --speed, --recordings or --psnr")
    print(output.table(results))
    if arguments.chart:
        if not output.can_chart(results):
            raise SystemExit("The chart needs the speed, and either a recording's error or the PSNR.")
        output.chart(results, arguments.chart)


if __name__ == "__main__":
    main()
