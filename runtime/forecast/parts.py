"""The parts of a latent that are judged on their own, and the few values of each that stand for it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .path import Vector

VALUES = 8192


class Parts:
    def __init__(self, like: Tensor, sizes: Sequence[int] = (), mask: Tensor | None = None) -> None:
        """Each item of the batch is a part or, with `sizes`, several that lie end to end, such as video and audio.

        What `mask` leaves at 0 is not the sampler's to change, and does not count.
        """
        self.shape, generator = like.shape, torch.Generator().manual_seed(0)
        sizes = list(sizes or [like[0].numel()]) * len(like)
        is_free = None if mask is None else (mask > 0).expand_as(like).flatten()
        rows = []
        for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
            free = None if is_free is None else is_free[start : start + size].nonzero()[:, 0]
            # At random, because any stride could keep meeting one channel or column.
            count = size if free is None else len(free)
            picks = torch.randint(count or size, (VALUES,), generator=generator, device="cpu").to(like.device)
            if count:
                rows.append(start + (picks if free is None else free[picks]))
        self._indices = torch.stack(rows or [picks])

    def sample(self, tensor: Tensor) -> Vector:
        """A row for each part. It waits for the device."""
        return tensor.detach().flatten()[self._indices].cpu().double().numpy()
