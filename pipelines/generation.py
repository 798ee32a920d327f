"""One call of a pipeline, as a sampling run. diffusers tells of neither its start nor its end, only of its passes."""

from __future__ import annotations

import logging
import threading
from typing import Any

import torch
from torch import Tensor

from ..kernels.cards import card_of
from ..runtime import token_orders
from ..runtime.report import verdict
from ..runtime.report.nan_trace import UNTRACED, is_finite
from ..runtime.report.run_report import report
from ..runtime.report.stopwatch import Stopwatch
from ..runtime.run import SamplingRun
from ..runtime.settings import Settings
from .forecasting import StepForecast
from .timesteps import share_left

MAX_UNREAD_PASSES = 256
"""Times and measured errors stay on the device until they are read, and a bare model's generation never ends."""


class Generation(SamplingRun):
    def __init__(self, settings: Settings, device: torch.device, timesteps: Tensor | None = None) -> None:
        super().__init__(settings, device, share_left, host="torch")
        self.timesteps = timesteps
        """The scheduler's, which it makes anew for each generation."""
        self.passes = 0
        self.forecast: StepForecast | None = None
        self.measures_speed_up = True
        if self.gathers_units and timesteps is not None and len(timesteps) > 1:
            # The first step shows how many passes there really are.
            self.orders = token_orders.TokenOrders(token_orders.MAX_BYTES, cfg_passes=2)
        self._stopwatches: list[Stopwatch] = []
        self._outputs: list[Tensor] = []
        """Of the latest pass. NaN from any earlier one has reached them through the latent."""
        self._lock = threading.Lock()
        # Before the first pass, the CPU stands for a card that is not known yet.
        if device.type != "cpu" or not settings.gathers_units:
            for warning in verdict.max_error_warnings(self):
                self.warn(warning)

    def add_pass(self, stopwatch: Stopwatch | None, outputs: list[Tensor]) -> None:
        with self._lock:
            self.passes += 1
            self._outputs = [x.detach() for x in outputs]
            if stopwatch:
                self._stopwatches.append(stopwatch)
            if self.passes % MAX_UNREAD_PASSES == 0:
                self._read()

    def end(self) -> None:
        """Lets go of what only a later step could use."""
        self.orders.clear()
        if self.forecast:
            self.forecast.end()

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            logging.getLogger("attention_patch").warning("%s", text)

    def report(self, *warnings: str) -> dict[str, Any]:
        with self._lock:
            self._read()
            broken = [] if is_finite(*self._outputs) else [UNTRACED]
        return report(card_of(self.device), self.settings, [self], *warnings, *broken)

    def _read(self) -> None:
        """Waits for the device."""
        self.seconds += sum(stopwatch.seconds() for stopwatch in self._stopwatches)
        self._stopwatches = []
        for work in list(self.stats.sparse_work.values()):
            work.errors()
