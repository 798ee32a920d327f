"""Times work on its device's own clock, without waiting for it."""

from __future__ import annotations

import time

import torch


def can_time(device: torch.device) -> bool:
    """Other accelerators have no events to time with, and a graph's capture must not hold any."""
    return device.type == "cpu" or (device.type == "cuda" and not torch.cuda.is_current_stream_capturing())


class Stopwatch:
    """Once it has been read, it can be started again. Off CUDA, it reads the host's clock."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._started = self._stopped = 0.0

    def start(self) -> None:
        if self._events:
            self._stream = torch.cuda.current_stream(self.device)
            self._events[0].record(self._stream)
        else:
            self._started = time.perf_counter()

    def stop(self) -> None:
        if self._events:
            self._events[1].record(self._stream)
        else:
            self._stopped = time.perf_counter()

    @property
    def is_ready(self) -> bool:
        return not self._events or self._events[1].query()

    def seconds(self) -> float:
        """Waits for the device, unless it is ready."""
        if not self._events:
            return self._stopped - self._started
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1000
