"""What ran, as the versioned JSON of Attention Report and as the lines that the nodes show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ...kernels.call.spec import MODES
from ...kernels.cards import Card
from ..run import SamplingRun
from ..schedule import EARLY_STEP
from ..settings import Settings
from . import forecast_report, saving
from .call_stats import Row
from .nan_trace import CAUSES
from .sparse_work import SparseWork, finite_mean
from .summary import duration, error_verdict, summary

FORMAT_VERSION = 1
UNFINISHED = "The run did not finish."


def is_own(kernel: str) -> bool:
    """Any other name is that of the attention to which declined calls went."""
    return kernel.partition(" on ")[0] in MODES


def report(card: Card, settings: Settings | None, runs: Sequence[SamplingRun], *warnings: str) -> dict[str, Any]:
    kernels = [_kernel(row, runs) for row in dict.fromkeys(row for run in runs for row in run.stats.calls)]
    works = [work for run in runs for work in run.stats.sparse_work.values()]
    shares = [share for work in works for share in work.exact_shares()]
    # The slider is a mean over these steps too.
    shares += [1.0] * sum(row["calls"] for row in kernels if (row["reason"] or "").startswith(EARLY_STEP))
    reached = finite_mean(1 - share for share in shares)
    planned = None if reached is None else reached + sum(work.added_share() for work in works) / len(shares)
    cause = next((run.not_finite for run in runs if run.not_finite), None)
    facts: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "card": {"name": card.name, "family": card.family},
        "settings": settings and asdict(settings) | {"dense_blocks": list(map(list, settings.dense_blocks))},
        "kernels": kernels,
        "sparsity_reached": _rounded(reached),
        "sparsity_planned": _rounded(planned),
        "heads_in_16_bits": _rounded(finite_mean(share for work in works for share in work.crowded_shares())),
        "measured_error": _measured_error(works),
        **_speed_up(runs),
        "baseline": ", ".join(sorted({name for run in runs for name in run.stats.baseline_names()})) or None,
        "forecast": forecast_report.facts_of([run.forecaster for run in runs if run.forecaster]),
        "sampling_seconds": round(sum(run.seconds for run in runs), 4),
        "warnings": list(
            dict.fromkeys([*warnings, *(text for run in runs for text in run.warnings), *_missed_bound(runs)])
        ),
        "not_finite": cause and {"cause": cause, "inputs_already_were": "inputs" in cause, "advice": CAUSES[cause]},
    }
    own_kernels = [row["kernel"] for row in kernels if is_own(row["kernel"])]
    facts |= saving.facts_of(runs, is_known=facts["speed_up"] is not None or not own_kernels)
    if UNFINISHED in facts["warnings"]:
        first_line = UNFINISHED
    elif cause or (warnings and not runs):
        first_line = all_warnings(facts)[0]
    else:
        first_line = summary(facts, own_kernels, is_trained=any(run.branches for run in runs))
    return facts | {"summary": first_line, "lines": _lines(facts, runs)}


def _missed_bound(runs: Sequence[SamplingRun]) -> list[str]:
    """A head that passes max_error has already been given every key."""
    errors = ((work.worst_error(), run.settings.max_error) for run in runs for work in run.stats.sparse_work.values())
    worst, bound = max(((worst, bound) for worst, bound in errors if 0 < bound < worst), default=(0, 0))
    text = f"max_error {bound:g} was missed: with nothing skipped, 8 bits alone gave a head an error of {worst:.3f}."
    return [f"{text} Raise it, or choose mode dense."] if worst else []


def _speed_up(runs: Sequence[SamplingRun]) -> dict[str, float | None]:
    speed_ups = [run.stats.speed_up() for run in runs]
    if not any(speed_ups):
        return {"speed_up": None, "unpatched_seconds": None}
    seconds = [sum(run.stats.seconds(row) or 0 for row in run.stats.calls) for run in runs]
    unpatched = sum(own * (speed_up or 1) for own, speed_up in zip(seconds, speed_ups, strict=True))
    return {"speed_up": round(unpatched / sum(seconds), 3), "unpatched_seconds": round(unpatched, 6)}


def _kernel(row: Row, runs: Sequence[SamplingRun]) -> dict[str, Any]:
    all_stats = [run.stats for run in runs if row in run.stats.calls]
    calls = sum(stats.calls[row] for stats in all_stats)
    seconds = [stats.seconds(row) for stats in all_stats]
    works = [stats.sparse_work[row] for stats in all_stats if row in stats.sparse_work]
    return {
        "kernel": row[0],
        "calls": calls,
        "seconds": None if None in seconds else round(sum(filter(None, seconds)), 6),
        "exact_share": _rounded(finite_mean(share for work in works for share in work.exact_shares())),
        "measured_error": _measured_error(works),
        "reason": row[1],
    }


def _measured_error(works: Sequence[SparseWork]) -> float | None:
    return _rounded(finite_mean(error for work in works for error in work.errors()))


def _rounded(share: float | None) -> float | None:
    return None if share is None else round(share, 4)


def _lines(facts: dict[str, Any], runs: Sequence[SamplingRun]) -> list[str]:
    lines = []
    for row in facts["kernels"]:
        parts = [f"{row['kernel']} x {row['calls']}"]
        parts += [] if row["seconds"] is None else [duration(row["seconds"])]
        parts += [] if row["exact_share"] is None else [f"sparsity {1 - row['exact_share']:.3f}"]
        parts += [] if row["measured_error"] is None else [f"measured error {row['measured_error']:.3f}"]
        lines.append(", ".join(parts) + (f" ({row['reason']})" if row["reason"] else ""))
    if lines and all(row["seconds"] is not None for row in facts["kernels"]):
        attention = sum(row["seconds"] for row in facts["kernels"])
        lines.append(f"Attention took {duration(attention)} of the sampler's {duration(facts['sampling_seconds'])}.")
    if facts["unpatched_seconds"] is not None:
        own = f"{runs[0].host}'s own attention" + (f" ({facts['baseline']})" if facts["baseline"] else "")
        lines.append(f"{own} would have taken {duration(facts['unpatched_seconds'])}.")
    sizes = dict.fromkeys(run.branches.block_size for run in runs if run.branches and run.settings.mode == "sla")
    lines += [f"The linear branch ran on blocks of {queries}x{keys}." for queries, keys in sizes]
    if (error := facts["measured_error"]) is not None:
        lines.append(f"An error of {error:.3f} is {error_verdict(error)}.")
    if facts["forecast"] and UNFINISHED not in facts["warnings"]:
        lines.append(forecast_report.sentence(facts["forecast"]))
    return lines


def all_warnings(facts: dict[str, Any]) -> list[str]:
    broken = facts["not_finite"]
    return ([f"The result is not finite. {broken['advice']}"] if broken else []) + facts["warnings"]
