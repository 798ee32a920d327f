"""What the user set on an Attention Patch: the mode, and which calls of a sampler's run may be sparse."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

from ..kernels.call.spec import SKIPPED

SKIPPED_OPTIONS = ("auto", *SKIPPED)
REFERENCES_OPTIONS = ("sparse", "exact")

BlockRanges = tuple[tuple[int, int], ...]
"""First and last block, both included. Negative numbers count from the end."""


@dataclass(frozen=True)
class Settings:
    mode: str
    sparsity: float
    skipped: str
    regroup: bool
    strict: bool
    max_error: float = 0.0
    references: str = "exact"

    @property
    def gathers_units(self) -> bool:
        """Whether `sla` runs `summarize` with `regroup`, given a model with no trained branch."""
        return self.mode == "sla" and self.skipped != "drop" and self.regroup


def parse_blocks(text: str) -> BlockRanges:
    plain = re.sub(r"[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", text)).strip(" \t\r\n\ufeff[]()")
    # "0 - 2" is a range, while "0 -2" is two blocks.
    plain = re.sub(r"(?<=\d)\s*(?:-\s+|\.\.\s*|to\s*)(?=-?\d)", "-", plain)
    ranges = []
    for word in filter(None, re.split(r"[\s,;\u3001]+", plain)):
        if not (match := re.fullmatch(r"(-?\d+)(?:-(-?\d+))?", word)):
            raise ValueError(f"dense_blocks: cannot read {word!r}. Write block numbers and ranges, as in 0-2,39")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last and (first < 0) == (last < 0):
            raise ValueError(f"dense_blocks: the range {word!r} runs backwards")
        ranges.append((first, last))
    return tuple(ranges)


@dataclass(frozen=True)
class Schedule:
    start: float
    end: float
    dense_blocks: BlockRanges

    def __post_init__(self) -> None:
        if not 0 <= self.start <= self.end <= 1:
            raise ValueError(f"sparse_start ({self.start}) and sparse_end ({self.end}) must be in order, within 0 to 1")

    def keeps_dense(self, block: int, blocks: int) -> bool:
        for first, last in self.dense_blocks:
            if first + blocks * (first < 0) <= block <= last + blocks * (last < 0):
                return True
        return False
