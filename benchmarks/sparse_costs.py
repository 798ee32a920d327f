"""Two costs of `sla`: `max_error` where nothing can be skipped, and routing at ten times a usual length."""

from __future__ import annotations

import argparse
import functools
from dataclasses import replace

import torch
from torch.profiler import ProfilerActivity, profile

from attention_patch import last_run
from attention_patch.cli.bench.cases import PRESETS, Case, parse_shape
from attention_patch.cli.bench.contenders import MODES, ours
from attention_patch.kernels.testing import timing

from .device import describe, find_device, timed

MAX_ERROR = 0.05
"""On unit-normal inputs, the dense kernel meets this and no sparsity does."""
ROUTING_KERNELS = ("rank_units", "select_units")
PROFILED_CALLS = 3


def bound_cost(case: Case, sparsity: float, device: torch.device) -> None:
    # It should skip nothing, so it is checked against exact attention.
    bounded = replace(ours("sla, max_error", sparsity=sparsity, max_error=MAX_ERROR, **MODES["sla"]), sparse=None)
    result = timed(case, [ours("sage2", **MODES["sage2"]), bounded], device)
    dense_row, bounded_row = result["rows"][-2:]
    if dense_row["status"] == bounded_row["status"] == "timed":
        bounded.attend(*case.make(device))
        run = last_run()
        assert run
        ratio = bounded_row["milliseconds"] / dense_row["milliseconds"]
        print(f"max_error {MAX_ERROR} takes {ratio:.3f} times as long as sage2, with {run.exact_share:.1%} exact.\n")


def routing_cost(case: Case, sparsity: float, device: torch.device) -> None:
    sparse = ours("sla", sparsity=sparsity, **MODES["sla"])
    result = timed(case, [sparse], device)
    if result["rows"][-1]["status"] != "timed" or device.type != "cuda":
        return
    kernels = kernel_milliseconds(functools.partial(sparse.attend, *case.make(device)))
    total = sum(kernels.values())
    for name, milliseconds in kernels.items():
        print(f"  {name[:40]:42}{milliseconds:9.3f} ms{milliseconds / total:8.1%}")
    if missing := [name for name in ROUTING_KERNELS if name not in kernels]:
        print(f"The profiler did not see {' or '.join(missing)}.")
        return
    share = sum(kernels[name] for name in ROUTING_KERNELS) / total
    print(f"Ranking and selection take {share:.1%} of the call's time on the card.")


def kernel_milliseconds(call: timing.Call) -> dict[str, float]:
    """Each kernel's time in one call, longest first."""
    timing.milliseconds(call, PROFILED_CALLS)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        timing.milliseconds(call, PROFILED_CALLS)
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    return {x.key: x.device_time_total / 1000 / PROFILED_CALLS for x in events if x.device_time_total}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparsity", type=float, default=0.9)
    parser.add_argument("--shape", type=parse_shape, default=PRESETS["wan-480p"], help="for max_error")
    parser.add_argument("--long-shape", type=parse_shape, default=replace(PRESETS["long"], heads=2), help="for routing")
    arguments = parser.parse_args()
    device = find_device()
    print("{card}, torch {torch}, sparsity {sparsity}\n".format(**describe(device), sparsity=arguments.sparsity))
    with torch.no_grad():
        bound_cost(arguments.shape, arguments.sparsity, device)
        # Last, because the profiler leaves every later launch slower.
        routing_cost(arguments.long_shape, arguments.sparsity, device)


if __name__ == "__main__":
    main()
