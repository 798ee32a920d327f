"""How much sooner sampling ended than it would have without the patch."""

from __future__ import annotations

from collections.abc import Sequence

from ..run import SamplingRun
from .forecast_report import seconds_saved


def facts_of(runs: Sequence[SamplingRun], is_known: bool) -> dict[str, float | None]:
    """It `is_known` if the host's attention was timed, or took every call."""
    own, saved = sum(map(steps_seconds, runs)), sum(map(_seconds_saved, runs))
    is_known = is_known and own > 0
    return {
        "seconds_saved": round(saved, 4) if is_known else None,
        "sampling_speed_up": round((own + saved) / own, 3) if is_known else None,
        "setup_seconds": round(sum(run.stats.setup_seconds() for run in runs), 4),
    }


def steps_seconds(run: SamplingRun) -> float:
    """As the next run will take them, with its model loaded and its kernels compiled."""
    return max(run.seconds - run.stats.loading_seconds - run.stats.setup_seconds(), _attention_seconds(run))


def _attention_seconds(run: SamplingRun) -> float:
    stats = run.stats
    return sum(stats.seconds(row) or 0 for row in stats.calls) / max(len(stats.parallel_cards), 1)


def _seconds_saved(run: SamplingRun) -> float:
    saved, forecaster = _attention_seconds(run) * ((run.stats.speed_up() or 1) - 1), run.forecaster
    if not forecaster or not forecaster.forecast_steps:
        return saved
    # Without the patch, a forecast step would have run the host's attention too.
    real_steps = forecaster.steps - len(forecaster.forecast_steps)
    return saved * forecaster.steps / real_steps + seconds_saved(forecaster)
