"""What forecasting did, as a report's `forecast` and as its line."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import Any

from ..forecast.forecaster import Forecaster
from .sparse_work import finite_mean


def facts_of(forecasters: Sequence[Forecaster]) -> dict[str, Any] | None:
    """Several samplers' steps are numbered on from each other."""
    if not forecasters:
        return None
    is_real = [step not in one.forecast_steps for one in forecasters for step in range(one.steps)]
    miss = finite_mean(miss for one in forecasters for miss in one.misses)
    return {
        "steps": len(is_real),
        "real_steps": [step for step, real in enumerate(is_real) if real],
        "measured_miss": None if miss is None else round(miss, 4),
        "seconds_saved": round(sum(map(seconds_saved, forecasters)), 4),
        "reason": "; ".join(dict.fromkeys(one.reason for one in forecasters)) if all(is_real) else None,
    }


def seconds_saved(forecaster: Forecaster) -> float:
    """By the median step, because the first also compiles."""
    return len(forecaster.forecast_steps) * median(forecaster.real_seconds or [0])


def sentence(facts: dict[str, Any]) -> str:
    if facts["reason"]:
        return f"No step was forecast: {facts['reason']}."
    count, miss = facts["steps"] - len(facts["real_steps"]), facts["measured_miss"]
    missed = "" if miss is None else f", at a measured miss of {miss:.3f}"
    return f"Forecast {count} of {facts['steps']} steps{missed}. The real ones were {facts['real_steps']}."
