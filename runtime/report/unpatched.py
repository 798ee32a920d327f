"""Times the host's own attention on one of the model's real calls, so that a speed-up is measured and not guessed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from ...kernels.errors import clear_last_error
from ...kernels.planner.machine import machine_of
from ...kernels.record import unrecorded
from ...kernels.tuning.tuner import is_timed
from ..bounded import keep_latest
from ..request import Call
from .stopwatch import Stopwatch, can_time

RUNS = 2
"""The first may include the choice of a kernel."""
SECONDS_BELIEVED = 15 * 60
"""A card that was busy or cold must not flatter or slight every later run."""


class _Timing(NamedTuple):
    taken_at: float
    stopwatches: list[Stopwatch]


_timings: dict[Hashable, _Timing] = {}
_lock = threading.Lock()


def stopwatches_for(call: Call) -> list[Stopwatch]:
    """Of this call, or of a recent one of its shape. Empty if it cannot be timed. Never waits for the device."""
    q, mask, device = call.q, call.mask, call.q.device
    if not can_time(device) or not is_timed(device, machine_of(device)):
        return []
    shape = call.fallback, device, q.dtype, q.shape, call.k.shape, call.causal, None if mask is None else mask.shape
    timing = _timings.get(shape)
    if timing is None or time.monotonic() - timing.taken_at > SECONDS_BELIEVED:
        timing = _Timing(time.monotonic(), _time(device, call.unpatched))
        with _lock:
            keep_latest(_timings, shape, timing)
    return timing.stopwatches


def _time(device: torch.device, attend: Callable[[], object]) -> list[Stopwatch]:
    stopwatches = [Stopwatch(device) for _ in range(RUNS)]
    try:
        # The host's attention may be our sageattention, whose record would pass for a call that missed the hook.
        with unrecorded():
            for stopwatch in stopwatches:
                stopwatch.start()
                attend()
                stopwatch.stop()
    except RuntimeError:
        # It may need more memory than the kernels, and the run can do without the figure.
        clear_last_error(device)
        return []
    return stopwatches
