"""Adds up what sparse calls computed exactly, and their measured errors. Those stay on the device until asked for."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

import torch

from ...kernels.record import Measurement


class SparseWork:
    def __init__(self) -> None:
        self._exact_shares: list[float] = []
        self._added_share = 0.0
        self._crowded_shares: list[float] = []
        self._errors: list[float] = []
        self._worst_error = 0.0
        self.unread: list[tuple[Measurement | float, float | None]] = []
        """Each call's measurement, or else its exact share. Under a bound, also the share that the schedule gave it."""

    def _read(self) -> None:
        """With one copy for each device and shape, however many calls there were."""
        groups = defaultdict(list)
        unread, self.unread = self.unread, []
        for work, planned in unread:
            if isinstance(work, Measurement):
                groups[work.heads.device, work.heads.shape].append((work, planned))
            else:
                self._exact_shares.append(work)
        for (device, _), group in groups.items():
            if device.type == "cuda":
                # The calls may have run on another stream than the reader's.
                torch.cuda.synchronize(device)
            heads = torch.stack([measurement.heads for measurement, _ in group]).cpu()
            self._worst_error = max(self._worst_error, float(heads[..., 0].nan_to_num(posinf=0).max()))
            errors, shares, difficulties = heads.flatten(1, 2).unbind(2)
            is_crowded = (shares == 1) & (difficulties == 0)
            means = torch.stack([errors, shares, is_crowded], 1).mean(2).tolist()
            for (measurement, planned), (error, share, crowded) in zip(group, means, strict=True):
                layout = measurement.layout
                self._exact_shares.append(layout.exact_share(share))
                self._errors.append(error)
                self._crowded_shares.append(crowded)
                if planned is not None and math.isfinite(share):
                    self._added_share += layout.exact_share(share) - layout.exact_share(layout.share_for(planned))

    def exact_shares(self) -> list[float]:
        """Of each call. Waits for the device."""
        self._read()
        return self._exact_shares

    def added_share(self) -> float:
        """What the bound and crowded heads added to those, in all. Waits for the device."""
        self._read()
        return self._added_share

    def crowded_shares(self) -> list[float]:
        """Of each call that measured its error: the share of its heads that ran in 16 bits. Waits for the device."""
        self._read()
        return self._crowded_shares

    def errors(self) -> list[float]:
        """Of each call that measured one. Waits for the device."""
        self._read()
        return self._errors

    def worst_error(self) -> float:
        """Of any head. Waits for the device."""
        self._read()
        return self._worst_error


def finite_mean(values: Iterable[float]) -> float | None:
    """JSON has no NaN, and the report tells of a result that is not finite by other means."""
    finite = [value for value in values if math.isfinite(value)]
    return fmean(finite) if finite else None
