"""Checks and times every contender on a case."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ...kernels import last_run
from ...kernels.testing import timing
from .cases import Case
from .contenders import Contender, first_line
from .verify import allowed_error, check


def measure(
    case: Case,
    contenders: list[Contender],
    device: torch.device,
    rounds: int,
    round_ms: float,
    on_round: Callable[[], None],
) -> dict[str, Any]:
    inputs = case.make(device)
    rows = {contender.name: _checked(contender, case, inputs) for contender in contenders}
    calls: dict[str, timing.Call] = {
        x.name: functools.partial(x.attend, *inputs) for x in contenders if rows[x.name]["status"] == "timed"
    }
    times = timing.interleave(calls, rounds, round_ms, on_round)
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    # cuDNN; or torch's fastest where that cannot run, or where each way of batching is as fair as another.
    of_torch = [name for name in times if rows[name]["kind"] == "torch"]
    baseline = (
        "cuDNN" if "cuDNN" in times and not case.lengths else min(of_torch, key=medians.__getitem__, default=None)
    )
    for name, samples in times.items():
        level_with = [other for other, theirs in times.items() if other != name and within_noise(samples, theirs)]
        rows[name] |= {
            "milliseconds": medians[name],
            "rounds": samples,
            "spread": (max(samples) - min(samples)) / medians[name],
            "speed_up": medians[baseline] / medians[name] if baseline else None,
            "level_with": level_with,
            "tops": case.operations / medians[name] / 1e9,
            "kernel_milliseconds": None,
        }
    return {"title": case.title, "case": asdict(case), "baseline": baseline, "rows": list(rows.values())}


def within_noise(first: list[float], second: list[float]) -> bool:
    """A difference only counts if every round of one is faster than every round of the other."""
    return min(first) <= max(second) and min(second) <= max(first)


def add_kernel_times(
    result: dict[str, Any], case: Case, contenders: list[Contender], device: torch.device, round_ms: float
) -> None:
    inputs = case.make(device)
    for contender, row in zip(contenders, result["rows"], strict=True):
        if row["status"] == "timed":
            call = functools.partial(contender.attend, *inputs)
            row["kernel_milliseconds"] = timing.kernel_milliseconds(call, row["milliseconds"], round_ms)


def _checked(contender: Contender, case: Case, inputs: list[Tensor]) -> dict[str, Any]:
    row: dict[str, Any] = {"name": contender.name, "kind": contender.kind}
    try:
        # The first call compiles and self-tests, which is not part of its memory.
        contender.attend(*inputs)
        memory = _memory(contender, inputs)
        errors, own_error = check(contender, case, inputs)
    except Exception as error:  # A peer refuses a call in ways of its own.
        return row | {"status": "unavailable", "reason": first_line(error)}
    if not own_error <= allowed_error(contender):
        problem = "is not finite" if math.isnan(own_error) else f"is wrong by {own_error:.3f}"
        return row | {"status": "wrong", "reason": f"its output {problem}"}
    run = last_run() if contender.kind == "ours" else None
    return row | {
        "status": "timed",
        "ran_as": run and run.kernel,
        "memory": memory,
        "errors": errors,
        "own_error": own_error,
    }


def _memory(contender: Contender, inputs: list[Tensor]) -> float | None:
    """The peak beyond the output, in sizes of Q."""
    if not inputs[0].is_cuda:
        return None
    torch.cuda.reset_peak_memory_stats()
    out = contender.attend(*inputs)
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / out.nbytes
