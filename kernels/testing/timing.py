"""Times calls on the device's own clock, in interleaved rounds."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
MOST_REPEATS = 2000


def milliseconds(call: Call, repeats: int) -> float:
    """For each call. Where the host is slower than the card, this is the host's time."""
    if not torch.cuda.is_available():
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - started) * 1000 / repeats
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def repeats_for(call: Call, round_ms: float) -> int:
    once = milliseconds(call, 1)
    return max(1, min(MOST_REPEATS, int(round_ms / (milliseconds(call, 10) if once < 1 else once))))


def interleave(
    calls: dict[str, Call], rounds: int, round_ms: float, on_round: Callable[[], None] = lambda: None
) -> dict[str, list[float]]:
    repeats = {name: repeats_for(call, round_ms) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # The card's clock follows its power draw with a lag, so one kernel's heat would slow the next.
            if not times[name] or times[name][0] < 5 * round_ms:
                milliseconds(call, repeats[name])
            times[name].append(milliseconds(call, repeats[name]))
        on_round()
    return times


def kernel_milliseconds(call: Call, whole_ms: float, round_ms: float) -> float | None:
    """Of the kernel that takes longest in a call. Once the profiler has run, every launch in the process is slower."""
    repeats = max(1, min(20, int(round_ms / whole_ms)))
    milliseconds(call, min(MOST_REPEATS, int(round_ms / whole_ms)) or 1)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        milliseconds(call, repeats)
    return max((event.device_time_total for event in profiler.key_averages()), default=0) / 1000 / repeats or None
