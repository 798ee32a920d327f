"""The first line of a report: how much time the patch saved, and whether the user must do anything."""

from __future__ import annotations

from typing import Any

SAME_SPEED = 1.02
SIMULATED = " on reference"
LOW_ERROR, HIGH_ERROR = 0.05, 0.25
"""Between them lies what is usual for `sla`. The help pages give the same figures."""
NOTABLE_SETUP_SHARE = 0.1
"""Of the time saved."""
NOTABLE_SPARSITY = 0.02
NOTABLE_CROWDING = 0.01


def is_simulated(kernel: str) -> bool:
    """The reference repeats a kernel's arithmetic in plain torch, so its time says nothing about that kernel."""
    return kernel.endswith(SIMULATED)


def summary(facts: dict[str, Any], own_kernels: list[str], is_trained: bool = False) -> str:
    """`own_kernels` are those that ran, without the ones to which declined calls went."""
    saved, setup = facts["seconds_saved"] or 0, facts["setup_seconds"]
    sentences = [_saving(facts, own_kernels)]
    if saved > 0 and setup > max(1, NOTABLE_SETUP_SHARE * saved):
        sentences.append(f"This run also spent {duration(setup)} on compiling and timing kernels.")
    return " ".join([*sentences, *added_work(facts), _advice(facts, is_trained)])


def added_work(facts: dict[str, Any]) -> list[str]:
    """A sentence for each cause that made the run notably slower than its slider would."""
    reached, crowded = facts["sparsity_reached"], facts["heads_in_16_bits"]
    if reached is None or crowded is None:
        return []
    sentences = []
    if crowded >= NOTABLE_CROWDING:
        sentences.append(f"{crowded:.0%} of the heads had too many outliers for 8 bits, and ran slowly in 16.")
    without_bound = facts["sparsity_planned"] * (1 - crowded)
    if without_bound - reached >= NOTABLE_SPARSITY:
        lowered = f"max_error lowered the sparsity from {without_bound:.2f} to {reached:.2f}"
        sentences.append(f"Some heads needed more exact work, so {lowered}.")
    return sentences


def _saving(facts: dict[str, Any], own_kernels: list[str]) -> str:
    saved, speed_up, forecast = facts["seconds_saved"], facts["sampling_speed_up"], facts["forecast"]
    has_forecast = forecast and not forecast["reason"]
    if not own_kernels and not has_forecast:
        why = (
            "the patch handed every attention call back" if facts["kernels"] else "no attention call reached the patch"
        )
        return f"Nothing was sped up: {why}."
    if speed_up is None:
        if any(map(is_simulated, own_kernels)):
            return "No saving was measured: the kernels were only simulated."
        if has_forecast:
            return (
                f"Forecasting saved about {duration(forecast['seconds_saved'])}. The kernels' saving was not measured."
            )
        return "The time saved was not measured."
    if speed_up >= SAME_SPEED:
        return f"Saved about {duration(saved)}: sampling ran {times(speed_up)} as fast."
    if _is_slower(facts):
        return f"Lost about {duration(-saved)}: sampling took {times(1 / speed_up)} as long."
    return "No time was saved: sampling ran about as fast as without the patch."


def _advice(facts: dict[str, Any], is_trained: bool) -> str:
    settings = facts["settings"]
    if count := len(facts["warnings"]):
        return "Read the warning." if count == 1 else f"Read the {count} warnings."
    # A model that was trained with SLA needs its mode, whatever that costs.
    if _is_slower(facts) and settings and not is_trained:
        if settings["strict"]:
            return "Turn strict off."
        return "Run without the patch." if settings["mode"] in ("auto", "dense") else "Try mode auto."
    if (facts["measured_error"] or 0) > HIGH_ERROR:
        return "The error is high: look at the result, or lower sparsity."
    return "Nothing needs doing."


def _is_slower(facts: dict[str, Any]) -> bool:
    return (facts["sampling_speed_up"] or 1) * SAME_SPEED <= 1


def error_verdict(error: float) -> str:
    return "low" if error <= LOW_ERROR else "usual for sla" if error <= HIGH_ERROR else "high"


def times(ratio: float) -> str:
    return f"{ratio:.1f} times" if ratio >= 1.5 else f"{ratio:.2f} times"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.1 else f"{seconds * 1000:.1f} ms"
