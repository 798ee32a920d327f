"""Counts a sampler's attention calls, and times a sample of them without waiting for the device.

Timing a call costs the host more than the rest of the hook. So of each kind of call the first few are timed, and then
a share of the others, which stand for those between them.
"""

from __future__ import annotations

import math
import random
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch

from ...kernels.record import Measurement
from .sparse_work import SparseWork
from .stopwatch import Stopwatch, can_time
from .unpatched import Baseline

Row = tuple[str, str | None]
"""A kernel, and the reason why it is not simply the chosen mode's."""
Ticket = tuple[Hashable, Stopwatch | None]
"""Of a call that has started: its kind, and its stopwatch if it is timed."""

ALWAYS_TIMED = 8
TIMED_SHARE = 1 / 7
"""Drawn at random: any fixed stride keeps meeting the same blocks in a model with some number of them."""
ENOUGH_TIMES = 32
LATE_TIMED_SHARE = 1 / 50
"""Once a kind has that many."""
EVENTS_IN_FLIGHT = 32


@dataclass
class _Series:
    """The calls of one kind that ended in one row."""

    kind: Hashable
    row: Row
    calls: int = 0
    times: dict[int, float] = field(default_factory=dict)
    """Seconds, by the index of the call."""
    baselines: list[Baseline] = field(default_factory=list)
    compares_at: float = 0
    """The count of calls at which the next baseline is due."""

    def seconds(self) -> float | None:
        """Of all its calls. The first may compile its kernel, so it counts as the mean of the next few."""
        early = [time for index, time in self.times.items() if 0 < index < ALWAYS_TIMED]
        late = [time for index, time in self.times.items() if index >= ALWAYS_TIMED]
        if not early and not late:
            return None
        early_calls = min(self.calls, ALWAYS_TIMED)
        return fmean(early or late) * early_calls + fmean(late or early) * (self.calls - early_calls)

    def unpatched_seconds(self) -> float | None:
        """Of all its calls, on the host's own attention."""
        times = [min(map(Stopwatch.seconds, one.stopwatches)) for one in self.baselines if one.stopwatches]
        return self.calls * fmean(times) if times else None

    def setup_seconds(self) -> float:
        timing = sum(watch.seconds() for one in self.baselines if one.is_new for watch in one.stopwatches)
        seconds = self.seconds()
        return timing + (max(self.times.get(0, 0) - seconds / self.calls, 0) if seconds else 0)


class CallStats:
    def __init__(self) -> None:
        self.calls: Counter[Row] = Counter()
        self.sparse_work: defaultdict[Row, SparseWork] = defaultdict(SparseWork)
        """For sla's rows."""
        self.loading_seconds = 0.0
        self.parallel_cards: set[torch.device] = set()
        """Those that run their passes at the same time, so that their calls' times overlap."""
        self._series: dict[tuple[Hashable, Row], _Series] = {}
        self._latest: dict[Hashable, _Series] = {}
        """By kind. A call's row is known only once it has run, and is nearly always that of the one before."""
        self._running: deque[tuple[_Series, int, Stopwatch]] = deque()
        self._spare: defaultdict[torch.device, list[Stopwatch]] = defaultdict(list)
        self._lock = threading.Lock()
        # Its own generator, because other nodes seed the global one and rely on its sequence.
        self._random = random.Random(0)

    def start(self, kind: Hashable, device: torch.device) -> Ticket:
        series = self._latest.get(kind)
        if series and series.calls >= ALWAYS_TIMED:
            share = TIMED_SHARE if len(series.times) < ENOUGH_TIMES else LATE_TIMED_SHARE
            if self._random.random() >= share:
                return kind, None
        if not can_time(device):
            return kind, None
        with self._lock:
            while len(self._running) > EVENTS_IN_FLIGHT and self._running[0][2].is_ready:
                self._read_oldest()
            spare = self._spare[device]
            stopwatch = spare.pop() if spare else Stopwatch(device)
        stopwatch.start()
        return kind, stopwatch

    def count(
        self, ticket: Ticket, row: Row, work: Measurement | float | None = None, planned_share: float | None = None
    ) -> None:
        """The last two are a sparse call's, as `SparseWork.unread` holds them."""
        kind, stopwatch = ticket
        if stopwatch:
            stopwatch.stop()
        with self._lock:
            series = self._latest.get(kind)
            if series is None or series.row != row:
                series = self._latest[kind] = self._series.setdefault((kind, row), _Series(kind, row))
            if stopwatch:
                self._running.append((series, series.calls, stopwatch))
            series.calls += 1
            self.calls[row] += 1
            if work is not None:
                self.sparse_work[row].unread.append((work, planned_share))

    def seconds(self, row: Row) -> float | None:
        """An estimate for all the row's calls, or None where nothing could be timed. Waits for the device."""
        with self._lock:
            self._read_all()
            own = [series for series in self._series.values() if series.row == row]
            kinds = {series.kind for series in own}
            # A rare fallback may miss every sample. It then counts as the other calls of its kind.
            timed = [series for series in own if series.times]
            timed = timed or [series for series in self._series.values() if series.kind in kinds and series.times]
            return _mean_seconds(timed) * self.calls[row] if timed else None

    def uncompared_row(self, kind: Hashable) -> Row | None:
        """The row of the latest call of this kind, while a call of `compare` is due for it."""
        series = self._latest.get(kind)
        return series.row if series and series.calls >= series.compares_at else None

    def compare(self, kind: Hashable, baseline: Baseline) -> None:
        series = self._latest[kind]
        series.baselines.append(baseline)
        wants_more = baseline.varies and len(series.baselines) < ENOUGH_TIMES
        series.compares_at = series.calls + self._random.expovariate(TIMED_SHARE) if wants_more else math.inf

    def baseline_names(self) -> set[str]:
        return {one.name for series in self._all_series() for one in series.baselines if one.name and one.stopwatches}

    def speed_up(self) -> float | None:
        """Over the host's attention. Calls that were not compared count as no faster. Waits for the device."""
        timed = [(own, series.unpatched_seconds()) for series in self._all_series() if (own := series.seconds())]
        if all(unpatched is None for _, unpatched in timed):
            return None
        return sum(own if unpatched is None else unpatched for own, unpatched in timed) / sum(own for own, _ in timed)

    def setup_seconds(self) -> float:
        """Spent on compiling and timing, and left out of `seconds`. Waits for the device."""
        return sum(series.setup_seconds() for series in self._all_series())

    def _all_series(self) -> list[_Series]:
        with self._lock:
            self._read_all()
            return list(self._series.values())

    def _read_all(self) -> None:
        while self._running:
            self._read_oldest()
        self._spare.clear()

    def _read_oldest(self) -> None:
        series, index, stopwatch = self._running.popleft()
        series.times[index] = stopwatch.seconds()
        self._spare[stopwatch.device].append(stopwatch)


def _mean_seconds(timed: Sequence[_Series]) -> float:
    """Of one call. First calls count only where there are no others."""
    totals = [(seconds, series.calls) for series in timed if (seconds := series.seconds()) is not None]
    if not totals:
        return fmean(series.times[0] for series in timed)
    return sum(seconds for seconds, _ in totals) / sum(calls for _, calls in totals)
