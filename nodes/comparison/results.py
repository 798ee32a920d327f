"""Turns the profiler's measurements into Attention Compare's JSON, its table and its recommendation."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ...runtime.report.summary import duration, error_verdict, is_simulated, times
from ...runtime.settings import Settings
from ..models.linear_branches import SPARSITY
from .profiler import CANDIDATES, NO_PATCH, Measurements, Workload

FORMAT_VERSION = 1
SAME_SPEED = 1.03
"""A setting must be this much faster to be worth any more error."""


def comparison(
    measurements: Mapping[str, Measurements], max_error: float, is_trained: bool, workload: Workload
) -> dict[str, Any]:
    def finite(error: float) -> float | None:
        return round(error, 5) if math.isfinite(error) else None

    rows: list[dict[str, Any]] = [
        {
            "setting": name,
            "milliseconds": round(1000 * statistics.fmean(found.seconds), 4),
            "speed_up": round(sum(measurements[NO_PATCH].seconds) / sum(found.seconds), 3),
            "error": finite(sum(found.errors) / len(found.errors)),
            "worst_error": finite(max(found.errors) + 0 * sum(found.errors)),
            "kernels": sorted(found.kernels),
            "reasons": sorted(found.reasons),
        }
        for name, found in measurements.items()
    ]
    best = next(row for row in rows if row["setting"] == f"sla {SPARSITY}") if is_trained else _best(rows, max_error)
    settings = CANDIDATES.get(best["setting"])
    inputs = settings and {"mode": settings.mode} | ({"sparsity": settings.sparsity} if settings.mode == "sla" else {})
    if is_trained:
        why = "It is what this model was trained with, and errors are measured against that."
    elif best["error"] is None:
        why = "No setting gave a finite result, so the model's own q, k or v are probably not finite."
    elif best["error"] > max_error:
        why = f"No setting's error is within {max_error:g}, and this is the most exact."
    else:
        why = f"No setting with an error within {max_error:g} is clearly faster."
    words = ", ".join(f"{name} {value}" for name, value in inputs.items()) if inputs else NO_PATCH
    saving = _saving(best, rows, workload)
    sentences = [f"Recommended: {words}.", _speed(saving, settings), why]
    if not is_trained:
        sentences += _on_the_default_sla(best, rows)
    recommended = {"setting": best["setting"], "inputs": inputs, "settings": _as_measured(settings), **saving}
    recommended |= {"summary": " ".join(sentences[:2]), "text": " ".join(sentences)}
    return {"format_version": FORMAT_VERSION, "max_error": max_error, "rows": rows, "recommended": recommended}


def _saving(best: dict[str, Any], rows: list[dict[str, Any]], workload: Workload) -> dict[str, float | None]:
    if any(is_simulated(kernel) for row in rows for kernel in row["kernels"]):
        return {"seconds_saved": None, "sampling_speed_up": None}
    unpatched, own = (workload.other_seconds + workload.calls * row["milliseconds"] / 1000 for row in (rows[0], best))
    return {"seconds_saved": round(unpatched - own, 4), "sampling_speed_up": round(unpatched / own, 3)}


def _speed(saving: dict[str, Any], settings: Settings | None) -> str:
    saved, speed_up = saving["seconds_saved"], saving["sampling_speed_up"]
    if speed_up is None:
        return "The kernels were simulated, so these times say nothing about a real card."
    if not settings or saved <= 0:
        return "It would save no time."
    return f"It would save about {duration(saved)} of these steps: sampling would run {times(speed_up)} as fast."


def _on_the_default_sla(best: dict[str, Any], rows: list[dict[str, Any]]) -> list[str]:
    """Where it is faster but too far off, because that is what a new patch in mode sla would run."""
    return [
        f"The default {row['setting']} is faster, at an error of {row['error']:.3f}, which is"
        f" {error_verdict(row['error'])}: Attention Sweep shows what that does to your video."
        for row in rows
        if row["setting"] == f"sla {Settings.sparsity}" and row["error"] is not None and not row["reasons"]
        if row["speed_up"] > best["speed_up"] * SAME_SPEED
    ]


def _as_measured(settings: Settings | None) -> dict[str, Any] | None:
    """Every input that a patch needs to run as this setting did. `strict` and `forecast` stay the user's."""
    if settings is None:
        return None
    if settings.mode != "sla":
        # A bound of the user's own would bring a warning.
        return {"mode": settings.mode, "max_error": settings.max_error}
    inputs = asdict(settings) | {"dense_blocks": ""}
    return {name: value for name, value in inputs.items() if name not in ("strict", "forecast")}


def _best(rows: list[dict[str, Any]], max_error: float) -> dict[str, Any]:
    # A setting that fell back is only another name for what ran instead.
    real = [row for row in rows if not row["reasons"] and row["error"] is not None] or rows[:1]
    allowed = [row for row in real if (row["error"] or 0) <= max_error] or [min(real, key=lambda row: row["error"])]
    fastest = max(row["speed_up"] for row in allowed)
    return min((row for row in allowed if row["speed_up"] * SAME_SPEED >= fastest), key=lambda row: row["error"] or 0)


def table(facts: dict[str, Any]) -> str:
    lines = [f"{'setting':10}{'ms':>9}{'speed-up':>10}{'error':>8}{'worst':>8}  ran as"]
    for row in facts["rows"]:
        errors = "".join(f"{math.nan if row[key] is None else row[key]:8.4f}" for key in ("error", "worst_error"))
        ran = ", ".join(row["kernels"]) + "".join(f" ({reason})" for reason in row["reasons"])
        lines.append(f"{row['setting']:10}{row['milliseconds']:9.2f}{row['speed_up']:9.2f}x{errors}  {ran}")
    return "\n".join(lines)
