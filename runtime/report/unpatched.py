"""Times the host's own attention on one of the model's real calls, so that a speed-up is measured and not guessed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from ...kernels.errors import recover_memory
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


class Baseline(NamedTuple):
    """Of one call on the host's own attention."""

    stopwatches: Sequence[Stopwatch] = ()
    """Empty if it could not be timed."""
    name: str = ""
    """Of the host's function, where it has several."""
    varies: bool = False
    """Whether another layer's call of this shape may go to another function."""
    is_new: bool = False
    """Whether this run spent the time."""


_timings: dict[Hashable, tuple[float, list[Stopwatch]]] = {}
_lock = threading.Lock()


def stopwatches_for(call: Call) -> Baseline:
    """Of this call, or of a recent one of its shape on the same function. Never waits for the device."""
    q, mask, device = call.q, call.mask, call.q.device
    if not can_time(device) or not is_timed(device, machine_of(device)):
        return Baseline()
    name, varies = call.baseline() if hasattr(call, "baseline") else ("", False)
    shapes = q.shape, call.k.shape, None if mask is None else mask.shape
    key = call.fallback, name, device, q.dtype, shapes, call.causal, call.wants_exact
    timing = _timings.get(key)
    if timing and time.monotonic() - timing[0] <= SECONDS_BELIEVED:
        return Baseline(timing[1], name, varies)
    stopwatches = _time(device, call.unpatched)
    with _lock:
        keep_latest(_timings, key, (time.monotonic(), stopwatches))
    return Baseline(stopwatches, name, varies, is_new=True)


def _time(device: torch.device, attend: Callable[[], object]) -> list[Stopwatch]:
    stopwatches = [Stopwatch(device) for _ in range(RUNS)]
    try:
        # The host's attention may be our sageattention, whose record would pass for a call that missed the hook.
        with unrecorded():
            for stopwatch in stopwatches:
                stopwatch.start()
                attend()
                stopwatch.stop()
    except RuntimeError as error:
        # It may need more memory than the kernels, and the run can do without the figure.
        recover_memory(error, device)
        return []
    return stopwatches
