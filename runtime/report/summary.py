"""The first line of a report, for a reader who knows nothing of kernels."""

from __future__ import annotations

from typing import Any

SAME_SPEED = 1.05
SIMULATED = " on reference"


def is_simulated(kernel: str) -> bool:
    """The reference repeats a kernel's arithmetic in plain torch, so its time says nothing about that kernel."""
    return kernel.endswith(SIMULATED)


def summary(facts: dict[str, Any], own_kernels: list[str], host: str) -> str:
    """`own_kernels` are those that ran, without the ones to which declined calls went."""
    if facts["not_finite"]:
        return "The result is broken: it holds values that are not numbers."
    if not facts["kernels"]:
        return "Nothing was sped up: no attention call reached the patch."
    if not own_kernels:
        return "Nothing was sped up: the patch handed every attention call back."
    if facts["speed_up"] is not None:
        return f"Attention ran {_speed(facts['speed_up'])} {host}'s own{_loss(facts, own_kernels)}."
    if any(map(is_simulated, own_kernels)):
        return f"Attention was simulated{_loss(facts, own_kernels)}. A simulation has no speed-up."
    return f"Attention ran through the patch{_loss(facts, own_kernels)}. Its speed-up was not measured."


def _speed(speed_up: float) -> str:
    if speed_up >= SAME_SPEED:
        return f"{speed_up:.1f} times as fast as"
    if speed_up * SAME_SPEED > 1:
        return "about as fast as"
    return f"{1 / speed_up:.1f} times slower than"


def _loss(facts: dict[str, Any], own_kernels: list[str]) -> str:
    if facts["measured_error"] is not None:
        return f", at a measured error of {facts['measured_error']:.1%}"
    if facts["sparsity_reached"]:
        return f", with {facts['sparsity_reached']:.0%} of it skipped"
    if all(kernel.startswith("dense ") for kernel in own_kernels):
        return ", and was exact"
    return ", in 8 bits with nothing skipped"
