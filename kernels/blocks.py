"""How sparse attention cuts one side, the queries or the keys, into blocks."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_PINNED_RANGES = 8
"""What a kernel's argument holds. Beyond that, the narrowest gaps between ranges are pinned too."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class Blocks:
    tokens: int
    size: int
    pinned: tuple[tuple[int, int], ...] = ()
    """Ascending ranges of the blocks that hold tokens to keep. They are never skipped or regrouped."""

    @classmethod
    def keeping(cls, tokens: int, size: int, keep: Iterable[tuple[int, int]]) -> Blocks:
        ranges: list[tuple[int, int]] = []
        for start, stop in sorted(keep):
            if start < min(stop, tokens):
                first, end = start // size, ceil_div(min(stop, tokens), size)
                if ranges and first <= ranges[-1][1]:
                    first, end = ranges[-1][0], max(end, ranges.pop()[1])
                ranges.append((first, end))
        while len(ranges) > MAX_PINNED_RANGES:
            gap = min(range(len(ranges) - 1), key=lambda i: ranges[i + 1][0] - ranges[i][1])
            ranges[gap : gap + 2] = [(ranges[gap][0], ranges[gap + 1][1])]
        return cls(tokens, size, tuple(ranges))

    @property
    def count(self) -> int:
        return ceil_div(self.tokens, self.size)

    @functools.cached_property
    def pinned_count(self) -> int:
        return sum(stop - start for start, stop in self.pinned)

    @property
    def free_count(self) -> int:
        return self.count - self.pinned_count

    @property
    def free_tokens(self) -> int:
        return self.tokens - sum(min(stop * self.size, self.tokens) - start * self.size for start, stop in self.pinned)

    def is_pinned(self, device: torch.device) -> Tensor:
        flags = torch.zeros(self.count, dtype=torch.bool, device=device)
        for start, stop in self.pinned:
            flags[start:stop] = True
        return flags

    def free_positions(self, device: torch.device) -> Tensor:
        positions = torch.arange(self.free_tokens, device=device)
        for start, stop in self.pinned:
            positions += (positions >= start * self.size) * (stop - start) * self.size
        return positions
