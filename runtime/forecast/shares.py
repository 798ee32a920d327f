"""Spreads the exact work of `sla` over the steps that really run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean

from ...kernels.call.units import MAX_SPARSE_SHARE

MOST_CHANGE = 2.0
"""A step gets at most this many times the share that it has without a forecast, or this many times less."""


class Shares:
    def __init__(self, usual: Mapping[int, float]) -> None:
        """`usual` has each sparse step's share of exact work, where nothing is forecast."""
        self._usual = usual
        self._previous = -1
        self._spent: list[float] = []
        self.share: float | None = None
        """Of the latest real step, where that differs from its usual one."""

    def allot(self, real_steps: Sequence[int]) -> None:
        """To the first of the real steps that are expected from now on.

        The mean over all that run stays the usual one. A step's error spreads to those that are forecast from it, so
        it counts for more the further its neighbours are.
        """
        step, around = real_steps[0], [self._previous, *real_steps, real_steps[-1] + 1]
        self._previous, self.share = step, None
        if step not in self._usual:
            return
        spans = {now: (after - before) / 2 for before, now, after in zip(around, around[1:], around[2:], strict=False)}
        claims = {number: self._usual[number] * span**0.5 for number, span in spans.items() if number in self._usual}
        share, passes = self._usual[step], len(self._spent) + len(claims)
        if passes < len(self._usual) and share <= MAX_SPARSE_SHARE:
            left = fmean(self._usual.values()) * passes - sum(self._spent)
            fair = left * claims[step] / sum(claims.values())
            self.share = share = min(max(fair, share / MOST_CHANGE), share * MOST_CHANGE, MAX_SPARSE_SHARE)
        self._spent.append(share)
