"""Reads from sigma where a pass lies in the whole schedule, so that split samplers agree with a single one."""

from __future__ import annotations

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
MOST_STEPS = 1000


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
        self.before: Sequence[float] | None = None
        self.after: Sequence[float] | None = None
        """The sigmas of the steps that other samplers run, where the host knows them."""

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
        share = budget.exact_share(mean, *self._part_of_curve(bounds, number))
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

    def _part_of_curve(self, bounds: Sequence[float], number: int) -> tuple[float, float]:
        """Each sparse step of the whole schedule has an equal part."""
        first, last = self._position(bounds[0]), self._position(bounds[-1])
        stride = max((last - first) / (len(bounds) - 1), 1 / MOST_STEPS)
        before = self._sparse_steps(self.before, 0, first, stride)
        own = [self._is_sparse(sigma) for sigma in bounds[:-1]]
        count = max(before + sum(own) + self._sparse_steps(self.after, last, 1, stride), 1)
        # Heun's method also evaluates at its last sigma, where the next sampler's first step starts, if there is one.
        index = min(before + sum(own[:number]), count - 1)
        return index / count, (index + 1) / count

    def _sparse_steps(self, sigmas: Sequence[float] | None, first: float, last: float, stride: float) -> int:
        """Of another sampler. If its sigmas are not known, its steps are taken to be as long as this one's."""
        if sigmas is not None:
            return sum(map(self._is_sparse, sigmas))
        steps = round((last - first) / stride)
        positions = (first + (last - first) * step / steps + 1 / MOST_STEPS for step in range(steps))
        return sum(self._settings.sparse_start <= position < self._settings.sparse_end for position in positions)
