"""The velocity along a run as a random path, from which kriging gives weights between steps and the error to expect.

A sampler's velocity is rougher than a polynomial: its slope is soon forgotten. So the path's slope is an
Ornstein-Uhlenbeck process over the log of the signal-to-noise ratio. That extrapolates like a damped line, and
interpolates like a spline. Each real step may also carry noise of its own, as from sparse attention.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.floating]

FLOOR = 0.05
"""Added to signal and noise, it keeps their ratio finite at both ends of a run."""
MEMORY = 1.5
"""The change in that ratio's log over which the slope is forgotten."""


class Path:
    def __init__(self, sigmas: Vector, noise: float) -> None:
        """`sigmas` are a flow model's. `noise` is a variance, in units in which the slope's is about 1."""
        times = np.log((1 - sigmas + FLOOR) / (sigmas + FLOOR))
        distances = np.abs(times[:, None] - times) / MEMORY
        # Minus the variogram, which serves as a covariance wherever the weights add up to zero.
        self._covariance = -(distances + np.expm1(-distances)) * MEMORY**2
        self._noise = noise + 1e-9

    def weights(self, known: Sequence[int], steps: Sequence[int]) -> Vector:
        """For each of `steps`, those of the `known` steps' velocities."""
        count = len(known)
        system, targets = np.ones((count + 1, count + 1)), np.ones((count + 1, len(steps)))
        system[:count, :count] = self._covariance[np.ix_(known, known)] + self._noise * np.eye(count)
        system[count, count] = 0
        targets[:count] = self._covariance[np.ix_(known, steps)]
        return np.linalg.solve(system, targets)[:count].T

    def miss(self, known: Sequence[int], step: int) -> float:
        """The root mean square by which a real step differs from its forecast."""
        return self._deviation(known, [step], np.ones(1), own_noise=1)

    def added_error(self, known: Sequence[int], steps: Sequence[int], factors: Vector) -> float:
        """Of the sum of these steps' velocities times `factors`. Had they run, they would have had noise too."""
        return self._deviation(known, steps, factors, own_noise=-1)

    def _deviation(self, known: Sequence[int], steps: Sequence[int], factors: Vector, own_noise: int) -> float:
        taken, points = factors @ self.weights(known, steps), [*known, *steps]
        contrast = np.concatenate([-taken, factors])
        variance = contrast @ self._covariance[np.ix_(points, points)] @ contrast
        noise = self._noise * max(float(taken @ taken + own_noise * factors @ factors), 0)
        return float(np.sqrt(max(variance + noise, 1e-30)))
