"""Moves exact work to the heads that had the largest errors in the last pass, at the step's mean.

The errors stay on the card and the shares are computed there, so nothing waits. They depend on the run's own earlier
passes alone, so a seed repeats.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from ..kernels.call.units import AIMED_ERROR, ERROR_EXPONENT, MAX_SPARSE_SHARE, least_share

EXPONENT = 0.65
"""A head's share follows this power of its difficulty. 1 / (1 + ERROR_EXPONENT) would make the errors' sum least."""
LEAST, MOST = 1 / 8, 3
"""As multiples of the mean."""
MOST_NEEDED_SHARE = 3
"""Past 1, a head stays on the dense kernel for longer before it is tried sparse again."""
FACTORS = 1024
"""What the limits cut off goes to the other heads. Of so many factors, the one that comes nearest the mean is taken."""


def spread(difficulties: Tensor, mean: float, max_error: float, least: float = 0) -> Tensor:
    """(batch, heads) to the same. What a head needs to keep `max_error` comes on top of the mean."""
    difficulties = difficulties.nan_to_num(1, posinf=1).clamp(min=1e-6)
    mean = max(mean, least)
    least, most = max(least, LEAST * mean), max(mean, min(MOST * mean, MAX_SPARSE_SHARE))
    weights = difficulties**EXPONENT
    weights = (weights / weights.mean(1, keepdim=True)).clamp(min=0.01)
    factors = torch.logspace(-1, 2, FACTORS, dtype=weights.dtype, device=weights.device)[:, None, None]
    tries = (mean * factors * weights).clamp(least, most)
    shares = tries.take_along_dim((tries.mean(2, keepdim=True) - mean).abs().argmin(0, keepdim=True), 0)[0]
    shares = (shares * (mean / shares.mean(1, keepdim=True))).clamp(least, most)
    if not max_error:
        return shares
    needed = (difficulties / (AIMED_ERROR * max_error)) ** (1 / ERROR_EXPONENT)
    return shares.maximum(needed.clamp(max=MOST_NEEDED_SHARE))


class HeadShares:
    """Of one pass through a model. Running the pass again gives the same ones."""

    def __init__(self, difficulties: dict[Hashable, Tensor], mean: float, max_error: float) -> None:
        """`difficulties` are the latest of each of the model's calls on this card, and are kept up to date."""
        self._latest, self._earlier = difficulties, dict(difficulties)
        self._mean, self._max_error = mean, max_error
        self._by_batch: dict[int, dict[Hashable, Tensor]] = {}

    def of(self, call: Hashable, batch: int, keys: int) -> Tensor | None:
        """As `Inputs.head_shares`."""
        if call not in self._earlier:
            return None
        if batch not in self._by_batch:
            # In a batch of another size, nothing says which item is which.
            calls = [x if len(x) == batch else x.amax(0).expand(batch, -1) for x in self._earlier.values()]
            shares = spread(torch.cat(calls, 1), self._mean, self._max_error, least_share(keys))[..., None]
            parts = shares.split([x.shape[1] for x in calls], 1)
            self._by_batch[batch] = dict(zip(self._earlier, parts, strict=True))
        return self._by_batch[batch][call]

    def note(self, call: Hashable, heads: Tensor) -> None:
        """`heads` is the call's `Output.heads`."""
        self._latest[call] = heads[..., 2]
