"""Chooses the real steps, by the error that the others would add. It sees only a sample of each velocity."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence

import numpy as np

from .path import Path, Vector

HISTORY = 4
"""The real steps that are kept."""
FIRST_REAL_STEPS = 3
"""Two to forecast from, and one that shows how well."""
TOLERANCE = 0.012
"""The error that one gap between real steps may add, with the slider at 0.5."""
SLIDER_POWER = 3.0
"""A gap's error grows about as this power of its length, so the passes fall evenly as the slider rises."""
LONGEST_GAP = 0.3
"""As a share of the steps. Much further out, a measured miss says little."""
SENSITIVITY, LEAST_SENSITIVITY = 1.5, 2.0
"""An error grows as this power of the signal that is still to come. Late ones do not grow, but stay in the details."""
OVERSHOOT = 1.2
"""A miss has also grown by the time that it is repaired."""
NOISES = (0.0, 0.003, 0.03)
"""How much of a change between steps may be noise, as from sparse attention. The best forecaster of late is used."""


class Planner:
    def __init__(self, strength: float, sigmas: Sequence[float], breaks: Collection[int] = ()) -> None:
        """`sigmas` are a flow model's, with the one at which the run ends. At `breaks`, the conditions change."""
        levels = np.minimum(sigmas, 1.0)
        self._tolerance = TOLERANCE * (2 * strength) ** SLIDER_POWER
        self._strides = np.diff(levels)
        self._costs = self._strides * ((1 - levels[1:] + 1e-6) ** -SENSITIVITY + LEAST_SENSITIVITY)
        self._paths = [Path(levels[:-1], noise) for noise in NOISES]
        self._ends = sorted({*(step - 1 for step in breaks), len(levels) - 2})
        """These are real, so that no forecast stays without its repair."""
        self.restart()

    def restart(self) -> None:
        self.known: deque[int] = deque(maxlen=HISTORY)
        self.samples: deque[Vector] = deque(maxlen=HISTORY)
        self._scores = np.zeros(len(self._paths))
        self._path = self._paths[0]
        self._roughness = np.inf
        """Of the worst part: its latest miss over the path's."""

    def add(self, step: int, sample: Vector) -> float | None:
        """`sample` has a row for each part. After forecast steps, it returns how far off this one's forecast was."""
        miss, known = None, list(self.known)
        if len(known) >= FIRST_REAL_STEPS - 1:
            weights = np.concatenate([path.weights(known, [step]) for path in self._paths])
            with np.errstate(all="ignore"):
                differences = np.einsum("pk,kij->pij", weights, np.stack(self.samples)) - sample
                misses = np.linalg.norm(differences, axis=2) / (np.linalg.norm(sample, axis=1) + 1e-12)
                self._scores = self._scores / 2 + np.log(misses + 1e-9).mean(1)
            if step > known[-1] + 1:
                miss = float(misses[self._paths.index(self._path)].max())
            best = int(self._scores.argmin())
            self._path = self._paths[best]
            self._roughness = float(misses[best].max()) / self._path.miss(known, step)
        self.known.append(step)
        self.samples.append(sample)
        return miss

    def next_real(self, known: Sequence[int] = ()) -> int:
        """The furthest step for which those before it can be interpolated within the tolerance."""
        known = list(known or self.known)
        step = known[-1] + 1
        end = next((end for end in self._ends if end >= known[-1]), step)
        while step < min(end, known[-1] + 1 + int(LONGEST_GAP * len(self._strides))):
            gap = range(known[-1] + 1, step + 1)
            error = self._roughness * self._path.added_error([*known, step + 1], gap, self._costs[gap])
            # Also true of NaN.
            if not error <= self._tolerance:
                break
            step += 1
        return step

    def expected_real_steps(self, step: int) -> list[int]:
        """From this real one on, if the run stays as smooth as it has been."""
        steps = [*self.known, step]
        while steps[-1] < self._ends[-1]:
            steps.append(self.next_real(steps[-HISTORY:]))
        return steps[len(self.known) :]

    def forecast_weights(self, step: int) -> Vector:
        """Of the known velocities."""
        return self._path.weights(list(self.known), [step])[0]

    def repair_weights(self, step: int) -> Vector:
        """Of the known velocities and this one: how far the latent would have moved, had the gap been interpolated."""
        known, gap = list(self.known), range(self.known[-1] + 1, step)
        missed = self._path.weights([*known, step], gap)
        missed[:, :-1] -= self._path.weights(known, gap)
        return OVERSHOOT * self._strides[gap] @ missed
