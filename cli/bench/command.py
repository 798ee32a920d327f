"""`attention-patch bench`: picks the cases, measures them, and prints or writes the results."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...kernels.call.validate import check_choice, check_sparsity
from ...kernels.cards import card_of
from ...kernels.planner.machine import forced_backend
from ..progress import show_progress
from . import measure, output
from .cases import SUITES, Case, parse_shape, recorded_case
from .contenders import MODES, contenders

FORMAT_VERSION = 1
DEFAULT_MODES = [name for name in MODES if name != "sla-summarize"]
LEGEND = """Whole calls, with preparation: the median of the rounds. "same" and "level with" mean within the spread.
Kernel ms is the longest kernel alone. Memory is the peak beyond the output, in sizes of Q.
TOPS and errors refer to exact attention, in fp64, so for a sparse kernel they include what it skips."""


def bench(arguments: argparse.Namespace) -> int:
    """Returns 1 if one of our own kernels was wrong, and 2 for a bad argument."""
    try:
        cases = _cases(arguments)
        _check(arguments)
    except ValueError as error:
        print(f"attention-patch: {error}", file=sys.stderr)
        return 2
    # torch warns at length about each kernel that cannot take a call, which the table already says.
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        report = _report(cases, arguments)
    tables = [f"{report['card']}, torch {report['torch']}, sparsity {arguments.sparsity}\n{LEGEND}"]
    tables += map(output.table, report["results"])
    print(json.dumps(report, indent=1) if arguments.json == Path("-") else "\n\n".join(tables))
    if arguments.json not in (None, Path("-")):
        arguments.json.write_text(json.dumps(report, indent=1), "utf-8")
    if arguments.chart:
        arguments.chart.write_text(output.chart(report), "utf-8")
    rows = [row for result in report["results"] for row in result["rows"]]
    return int(any((row["kind"], row["status"]) == ("ours", "wrong") for row in rows))


def _cases(arguments: argparse.Namespace) -> list[Case]:
    for name in arguments.suite:
        check_choice("--suite", name, tuple(SUITES))
    cases = [case for name in arguments.suite for case in SUITES[name]] + list(map(parse_shape, arguments.shape))
    drawn = [kind for kind in arguments.inputs if kind in ("normal", "uniform")]
    if cases and not drawn:
        raise ValueError("--inputs: a recording has its own shape, so it takes no --suite or --shape")
    cases = [replace(case, inputs=kind) for case in cases or SUITES["headline"] for kind in drawn]
    cases += [recorded_case(Path(kind)) for kind in arguments.inputs if kind not in drawn]
    changes = {name: value for name in ("dtype", "layout", "causal") if (value := getattr(arguments, name))}
    return [replace(case, **changes) for case in cases]


def _check(arguments: argparse.Namespace) -> None:
    for name in arguments.modes or ():
        check_choice("--modes", name, tuple(MODES))
    check_sparsity(arguments.sparsity)
    if arguments.rounds < 2 or not 0 < arguments.round_ms < 1e6:
        raise ValueError("--rounds must be at least 2, to show their spread, and --round-ms must be positive")
    for path in (arguments.json, arguments.chart):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{path} cannot be written: it must name a file in a folder that exists")
    if arguments.chart and arguments.chart.suffix.lower() != ".svg":
        raise ValueError(f"--chart {arguments.chart}: the chart is an SVG, so its name must end in .svg")
    if not (torch.cuda.is_available() or forced_backend()):
        raise ValueError("the benchmark needs an NVIDIA card, and torch found none")


def _report(cases: list[Case], arguments: argparse.Namespace) -> dict[str, Any]:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    profiled = device.type == "cuda" and not arguments.no_kernel_times
    total, steps, results = len(cases) * (arguments.rounds + profiled), itertools.count(1), []
    options = (device, arguments.modes or DEFAULT_MODES, arguments.sparsity, not arguments.no_peers)

    def advance() -> None:
        show_progress("bench", next(steps), total)

    for case in cases:
        try:
            results.append(
                measure.measure(case, contenders(case, *options), device, arguments.rounds, arguments.round_ms, advance)
            )
        except torch.cuda.OutOfMemoryError:
            row = {"name": "every kernel", "kind": "torch", "status": "unavailable", "reason": "out of memory"}
            results.append({"title": case.title, "baseline": None, "rows": [row]})
    # Last, because the profiler leaves every later launch slower.
    for case, result in zip(cases, results, strict=True):
        if profiled and "case" in result:
            measure.add_kernel_times(result, case, contenders(case, *options), device, arguments.round_ms)
            advance()
    facts = {"format_version": FORMAT_VERSION, "card": card_of(device).name, "torch": str(torch.__version__)}
    return facts | {"sparsity": arguments.sparsity, "results": results}
