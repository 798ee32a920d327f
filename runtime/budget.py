"""Spreads the exact work over the sparse steps. Early steps decide the layout of the picture, so they get the most.

The exact share follows a curve over the sparse part of the schedule, from 0 to 1. It falls geometrically, but never
passes 1, and its mean is the slider's. A step takes the curve's mean over its own interval.
"""

from __future__ import annotations

import functools
import math

FALL = 2.5
"""The curve's start over its end. 1 is flat."""


def exact_share(mean: float, first: float, last: float) -> float:
    """Of the step that covers this part of the curve."""
    if mean >= 1 or FALL <= 1:
        return mean
    share = _mean_between(_height(mean, FALL), FALL, first, last)
    return 1.0 if share >= 1 - 1e-9 else share


@functools.lru_cache(64)
def _height(mean: float, fall: float) -> float:
    """Where the curve would start without its cap. What the cap cuts off raises it, and so goes to later steps."""
    low, high = mean, fall
    for _ in range(50):
        middle = (low + high) / 2
        if _mean_between(middle, fall, 0, 1) < mean:
            low = middle
        else:
            high = middle
    return high


def _mean_between(height: float, fall: float, first: float, last: float) -> float:
    """Of min(1, height / fall ** x)."""
    if last - first < 1e-9:
        return min(height / fall**first, 1)
    cap_end = min(max(math.log(height, fall), first), last)
    area = cap_end - first + height * (fall**-cap_end - fall**-last) / math.log(fall)
    return area / (last - first)
