"""Reads from sigma where a pass lies in the whole schedule, so that split samplers agree with a single one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..kernels.call.units import MAX_SPARSE_SHARE
from . import budget
from .settings import Settings

DENSE_BLOCK = "listed in dense_blocks"
OUTSIDE_SCHEDULE = "outside sparse_start to sparse_end"
EARLY_STEP = "early steps get the most exact work, and these skip nothing"
SIGMA_TOLERANCE = 1e-6
"""A step's sigma is fp32 and a boundary is fp64, and the usual step counts land right on the boundary."""
BISECTIONS = 24


class Step(NamedTuple):
    """One evaluation of the model. Its CFG passes share it, and some samplers make several in a step."""

    sparsity: float
    why_dense: str | None = None
    number: int = 0
    """Of the sampler's step."""
    position: float = 0
    """In the whole schedule, from 0 to 1, as `sparse_start` counts."""
    next_position: float | None = None
    """Of the sampler's next step, if that is sparse."""


class Schedule:
    def __init__(self, settings: Settings, to_sigma: Callable[[float], float], falls: bool) -> None:
        """With `falls`, the sparsity that was set is the mean over the sparse steps."""
        self._settings, self._to_sigma, self._falls = settings, to_sigma, falls
        self._positions: dict[float, float] = {}

    def at(self, sigma: float, run: Sequence[float]) -> Step:
        """`run` holds the sigmas of the sampler's own steps, and the one at which it ends."""
        bounds = sorted(set(run), reverse=True)
        number = sum(bound >= sigma * (1 - SIGMA_TOLERANCE) for bound in bounds[1:])
        if self._settings.mode != "sla":
            return Step(0.0, None, number)
        position, sparsity = self._position(sigma), self._settings.sparsity
        if not self._is_sparse(sigma):
            return Step(0.0, OUTSIDE_SCHEDULE, number, position)
        goes_on = number + 2 < len(bounds) and self._is_sparse(bounds[number + 1])
        step = Step(sparsity, None, number, position, self._position(bounds[number + 1]) if goes_on else None)
        # A budget cannot be spread over steps that are not known.
        if not self._falls or len(bounds) < 2:
            return step
        mean = 1 - sparsity
        share = budget.exact_share(mean, *self._part_of_curve(*self._interval(position, bounds, number)))
        if mean <= MAX_SPARSE_SHARE < share or mean < share == 1:
            return step._replace(sparsity=0.0, why_dense=EARLY_STEP)
        return step._replace(sparsity=round(1 - share, 6))

    def _is_sparse(self, sigma: float) -> bool:
        start, end = self._to_sigma(self._settings.sparse_start), self._to_sigma(self._settings.sparse_end)
        return bool(start >= sigma * (1 - SIGMA_TOLERANCE) > end)

    def _position(self, sigma: float) -> float:
        """Models map only the other way."""
        if sigma not in self._positions:
            low, high = 0.0, 1.0
            for _ in range(BISECTIONS):
                middle = (low + high) / 2
                if self._to_sigma(middle) > sigma:
                    low = middle
                else:
                    high = middle
            self._positions[sigma] = round(low, 5)
        return self._positions[sigma]

    def _interval(self, position: float, bounds: Sequence[float], number: int) -> tuple[float, float]:
        """The positions at which the step starts and ends."""
        if number + 1 < len(bounds):
            return self._position(bounds[number]), self._position(bounds[number + 1])
        # Heun's method also evaluates at its last sigma, where the next sampler's first step starts.
        return position, min(2 * position - self._position(bounds[-2]), 1)

    def _part_of_curve(self, first: float, last: float) -> tuple[float, float]:
        start, end = self._settings.sparse_start, self._settings.sparse_end
        if last > first:
            # Whole steps are sparse. Another sampler may run some of them, so they are taken to be as long as this one.
            steps = round(1 / (last - first))
            start, end = (math.ceil(bound * steps - 1e-3) / steps for bound in (start, end))
        start, end = min(start, first), max(end, last)
        length = max(end - start, 1e-9)
        return (first - start) / length, (last - start) / length
