"""Reads from a pass's timestep where it lies in the schedule, so that two experts agree with a single model."""

from __future__ import annotations

from typing import Any

from .families import TRAINING_TIMESTEPS

TIMESTEP_TOLERANCE = 8
"""Pipelines round the timestep to bf16, some of them twice."""


def share_left(share: float) -> float:
    """A run counts in sigmas. Here a step's sigma is the share of the schedule that is still to come."""
    return 1 - share


def as_sigmas(timestep: float, scheduler: Any) -> tuple[float, list[float]]:
    """This pass's and the whole schedule's.

    Where the scheduler is None, or is not the one that made this timestep, the noise level stands in for it.
    """
    listed = getattr(scheduler, "timesteps", None)
    timesteps = [] if listed is None else listed.tolist()
    if "MiniMaxH3" in type(scheduler).__name__:
        # It counts from 0 for pure noise up to 1.
        timesteps = [(1 - share) * TRAINING_TIMESTEPS for share in timesteps]
    index = _index_of(timestep, timesteps, scheduler)
    if index is None:
        return min(max(timestep, 1) / TRAINING_TIMESTEPS, 1), []
    sigmas = [share_left(number / len(timesteps)) for number in range(len(timesteps) + 1)]
    return sigmas[index], sigmas


def _index_of(timestep: float, timesteps: list[float], scheduler: Any) -> int | None:
    close = [index for index, listed in enumerate(timesteps) if abs(listed - timestep) <= TIMESTEP_TOLERANCE]
    # The first steps of a shifted schedule lie too close together for bf16, so the scheduler's own count comes first.
    counted = getattr(scheduler, "step_index", None)
    if counted is None:
        counted = getattr(scheduler, "begin_index", None)
    if counted in close:
        return counted
    return min(close, key=lambda index: abs(timesteps[index] - timestep), default=None)
