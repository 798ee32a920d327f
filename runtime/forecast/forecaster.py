"""Follows a sampler's evaluations of the model: forecasts the velocity of some, and repairs that at the next real one.

Sigmas, latents and velocities are a flow model's. A repair never goes through the sampler, because a multistep one
would keep it in its history. It adds up in `offset`, by which the true latent differs from the sampler's.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from torch import Tensor

from .parts import Parts
from .path import Vector
from .planner import FIRST_REAL_STEPS, HISTORY, Planner
from .shares import Shares

FEW_STEPS = f"the first {FIRST_REAL_STEPS} steps and the last are always real"
ODD_SIGMAS = "the noise level does not fall at every step"
OWN_EVALUATIONS = "this sampler runs the model more than once in a step, or between its steps"
CHANGING_SHAPE = "the latent changes its shape during the run"
FRESH_NOISE = "this sampler adds fresh noise at its steps"
NOT_SMOOTH = "any forecast would have added more error than the slider allows"
NEVER_ASKED = "the sampler's steps did not reach the patch"
OTHER_CACHE = "another cache skips work between steps ({}), and the two would spoil each other"
SIGMA_TOLERANCE = 1e-3
FRESH_NOISE_SHARE = 0.5
"""Of a step of the latent. Any sampler makes its steps of the velocities, and what those cannot explain is noise."""
NOISY_STEPS = 3
"""After so many in a row, every later step counts as noisy: a long stride would hide its noise."""


class Forecaster:
    def __init__(self, strength: float, sigmas: Sequence[float], breaks: Collection[int] = ()) -> None:
        """`sigmas` end with the one at which the run does. At the steps in `breaks`, the conditions change."""
        self.sigmas, self.steps, self.step = sigmas, len(sigmas) - 1, -1
        self.parts: Parts | None = None
        """A host sets them if they are not simply the items of the batch."""
        self.shares: Shares | None = None
        self.offset: Tensor | None = None
        self.forecast_steps: list[int] = []
        self.real_seconds: list[float] = []
        self.misses: list[float] = []
        self.reason = NEVER_ASKED
        """Why nothing has been forecast, if nothing has."""
        self._breaks, self._next_real, self._started = breaks, 0, 0.0
        self._noisy_steps = 0
        self._velocities: deque[Tensor] = deque()
        self._latents: deque[Vector] = deque(maxlen=3)
        self._planner: Planner | None = None
        if self.steps <= FIRST_REAL_STEPS + 1:
            self.reason = FEW_STEPS
        elif not all(1 + SIGMA_TOLERANCE >= high > low >= 0 for high, low in itertools.pairwise(sigmas)):
            self.reason = ODD_SIGMAS
        else:
            self._planner = Planner(strength, sigmas, breaks)

    @property
    def is_active(self) -> bool:
        return self._planner is not None

    def stand_down(self, reason: str) -> None:
        """Every later step is real."""
        if self._planner:
            self.reason = reason
        self.end()

    def end(self) -> None:
        """Lets go of every tensor."""
        self._planner = self.shares = self.parts = self.offset = None
        self._velocities.clear()
        self._latents.clear()

    def begin(self, sigma: float, latent: Tensor) -> bool:
        """Whether this evaluation is forecast. `latent` is the sampler's own, without the offset."""
        self.step += 1
        if self.step >= self.steps or not math.isclose(sigma, self.sigmas[self.step], rel_tol=SIGMA_TOLERANCE):
            self.stand_down(OWN_EVALUATIONS)
        if self.parts and latent.shape != self.parts.shape:
            self.stand_down(CHANGING_SHAPE)
        if not (planner := self._planner):
            return False
        self.parts = self.parts or Parts(latent)
        if self.step == 0:
            self.reason = NOT_SMOOTH
        is_noisy = self._has_fresh_noise(self.parts.sample(latent), planner.samples)
        if is_noisy:
            self.reason = FRESH_NOISE
        if self.step in self._breaks:
            self.restart()
        elif self.step < self._next_real and not is_noisy:
            self.forecast_steps.append(self.step)
            return True
        if self.shares:
            self.shares.allot(range(self.step, self.steps) if is_noisy else planner.expected_real_steps(self.step))
        self._started = time.perf_counter()
        return False

    def restart(self) -> None:
        """This step is real, and earlier velocities say nothing about it."""
        if self._planner:
            self._planner.restart()
        self._velocities.clear()

    def forecast(self) -> Tensor:
        """This step's velocity, as a new tensor."""
        assert self._planner
        return self._add(self._planner.forecast_weights(self.step), None)

    def record(self, velocity: Tensor) -> None:
        """Takes a real step's, which must not change afterwards. The model must have seen the offset."""
        if not (planner := self._planner):
            return
        assert self.parts
        self._velocities.append(velocity)
        if planner.known and planner.known[-1] < self.step - 1:
            self.offset = self._add(planner.repair_weights(self.step), self.offset)
        if len(self._velocities) > HISTORY:
            self._velocities.popleft()
        if (miss := planner.add(self.step, self.parts.sample(velocity))) is not None:
            self.misses.append(miss)
        self._next_real = planner.next_real()
        self.real_seconds.append(time.perf_counter() - self._started)

    def _add(self, weights: Vector, total: Tensor | None) -> Tensor:
        """In fp32, and in place."""
        for weight, velocity in zip(weights.tolist(), self._velocities, strict=True):
            total = velocity.float() * weight if total is None else total.add_(velocity, alpha=weight)
        assert total is not None
        return total

    def _has_fresh_noise(self, latent: Vector, velocities: Iterable[Vector]) -> bool:
        """A forecast knows nothing of such noise, and would leave it in the picture."""
        self._latents.append(latent)
        if len(self._latents) < 3:
            return False
        before, now = np.nan_to_num(np.diff(self._latents, axis=0), posinf=0, neginf=0)
        # The step before stands for what a mask blends in.
        known = np.nan_to_num(np.stack([before, *velocities], axis=1), posinf=0, neginf=0)
        weights = (
            np.linalg.pinv(np.einsum("pin,pjn->pij", known, known)) @ np.einsum("pin,pn->pi", known, now)[..., None]
        )
        unexplained = now - (weights * known).sum(1)
        has_jumped = (np.linalg.norm(unexplained, axis=1) > FRESH_NOISE_SHARE * np.linalg.norm(now, axis=1)).any()
        self._noisy_steps = self._noisy_steps + 1 if has_jumped or self._noisy_steps >= NOISY_STEPS else 0
        return self._noisy_steps > 0
