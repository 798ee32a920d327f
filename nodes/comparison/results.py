"""Turns the profiler's measurements into Attention Compare's JSON, its table and its recommendation."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import Any

from ...runtime.report.summary import is_simulated
from ...runtime.settings import Settings
from ..models.linear_branches import SPARSITY
from .profiler import CANDIDATES, NO_PATCH, Measurements

FORMAT_VERSION = 1
SAME_SPEED = 1.03
"""A setting must be this much faster to be worth any more error."""


def comparison(measurements: Mapping[str, Measurements], max_error: float, is_trained: bool) -> dict[str, Any]:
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
    if any(is_simulated(kernel) for row in rows for kernel in row["kernels"]):
        speed = "The kernels were simulated, so these times say nothing about a real card."
    else:
        speed = f"Its self-attention runs at {best['speed_up']:.2f}x the unpatched speed."
    advice = f"Recommended: {words}. {speed} {why}"
    if settings and settings.mode == "sla" and not is_trained:
        advice += f" It was measured with sparse_start 0 and references {settings.references}."
    recommended = {"setting": best["setting"], "inputs": inputs, "settings": _as_measured(settings), "text": advice}
    return {"format_version": FORMAT_VERSION, "max_error": max_error, "rows": rows, "recommended": recommended}


def _as_measured(settings: Settings | None) -> dict[str, Any] | None:
    """Every input that a patch needs to run as this setting did. Those that only make it more exact are the user's."""
    if settings is None:
        return None
    if settings.mode != "sla":
        return {"mode": settings.mode}
    names = ("mode", "sparsity", "skipped", "regroup", "references", "sparse_start")
    return {name: getattr(settings, name) for name in names}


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
