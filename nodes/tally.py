"""Counts a sampler's attention calls and times them on the device, without waiting for it."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict, deque

import torch

Row = tuple[str, str | None]
"""A kernel, and the reason why it is not simply the chosen mode's."""
EVENTS_IN_FLIGHT = 512


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        # Other accelerators have no events to time with, and a graph's capture must not hold any.
        self.works = device.type == "cpu" or (device.type == "cuda" and not torch.cuda.is_current_stream_capturing())
        self._events: list[torch.cuda.Event] = []
        self._clock: list[float] = []
        self.click()

    def click(self) -> None:
        """Starts it, and then stops it."""
        self._clock.append(time.perf_counter())
        if self._stream is not None and self.works:
            self._events.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))

    @property
    def is_ready(self) -> bool:
        return not self._events or self._events[1].query()

    def seconds(self) -> float:
        """Waits for the device, unless it is ready."""
        if not self._events:
            return self._clock[1] - self._clock[0]
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1000


class Tally(Counter[Row]):
    """Calls, by row."""

    def __init__(self) -> None:
        super().__init__()
        self.exact_work: dict[Row, float] = {}
        """For sla's rows: the sum of their calls' exact shares."""
        self._seconds: defaultdict[Row, list[float]] = defaultdict(list)
        self._running: deque[tuple[Row, Stopwatch]] = deque()
        self._lock = threading.Lock()

    def count(self, row: Row, stopwatch: Stopwatch, exact_share: float | None = None) -> None:
        stopwatch.click()
        with self._lock:
            self[row] += 1
            if exact_share is not None:
                self.exact_work[row] = self.exact_work.get(row, 0) + exact_share
            if stopwatch.works:
                self._running.append((row, stopwatch))
            while len(self._running) > EVENTS_IN_FLIGHT and self._running[0][1].is_ready:
                self._read_oldest()

    def seconds(self, row: Row) -> float | None:
        """Waits for the device. A row's first call may compile its kernel, so it counts as the mean of the others."""
        with self._lock:
            while self._running:
                self._read_oldest()
        times = self._seconds[row][1:] or self._seconds[row]
        return sum(times) / len(times) * self[row] if times else None

    def _read_oldest(self) -> None:
        row, stopwatch = self._running.popleft()
        self._seconds[row].append(stopwatch.seconds())
