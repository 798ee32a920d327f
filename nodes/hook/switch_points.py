"""Finds the steps at which a condition, a ControlNet, a hook or another node's patch switches on or off."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from ...runtime.schedule import SIGMA_TOLERANCE


def steps(guider: Any, sigmas: Sequence[float]) -> set[int]:
    bounds: list[float | None] = [*_of_patches(guider.model_options)]
    for conds in filter(None, guider.conds.values()):
        bounds += (bound for cond in conds for bound in _of_condition(cond))
    # Nodes differ in whether a step that lies right on a bound is inside.
    edges = [float(bound) * (1 + side * SIGMA_TOLERANCE) for bound in bounds if bound is not None for side in (-1, 1)]
    return {sum(sigma > edge for sigma in sigmas[:-1]) for edge in edges} - {0, len(sigmas) - 1}


def _of_condition(cond: dict[str, Any]) -> Iterator[float | None]:
    yield from (cond.get("timestep_start"), cond.get("timestep_end"))
    control = cond.get("control")
    while control is not None:
        yield from getattr(control, "timestep_range", None) or ()
        control = getattr(control, "previous_controlnet", None)
    for hook in getattr(cond.get("hooks"), "hooks", ()):
        yield from (keyframe.start_t for keyframe in hook.hook_keyframe.keyframes)


def _of_patches(value: Any) -> Iterator[float]:
    """A patch does not declare its range. By custom it keeps it in variables such as `sigma_start`."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _of_patches(item)
    elif callable(value):
        for name, held in _variables(value).items():
            if "sigma" in name:
                yield from (x for x in (held if isinstance(held, list | tuple) else [held]) if isinstance(x, float))


def _variables(function: Any) -> dict[str, Any]:
    if isinstance(function, functools.partial):
        return function.keywords
    if inspect.isfunction(function):
        return dict(inspect.getclosurevars(function).nonlocals)
    return getattr(getattr(function, "__self__", function), "__dict__", {})
