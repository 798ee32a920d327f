"""What the user set: the inputs of an Attention Patch or the arguments of `apply`, with their defaults and checks."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from ..kernels.call.spec import MODES, SKIPPED
from ..kernels.call.validate import check_choice, check_max_error, check_sparsity

SKIPPED_OPTIONS = ("auto", *SKIPPED)
REFERENCES_OPTIONS = ("sparse", "exact")

BlockRanges = tuple[tuple[int, int], ...]
"""First and last block, both included. Negative numbers count from the end."""


@dataclass(frozen=True)
class Settings:
    """After a change of a default, `python -m tools.comfyui.templates` writes it into the templates."""

    mode: str = "auto"
    sparsity: float = 0.8
    skipped: str = "auto"
    regroup: bool = True
    strict: bool = False
    max_error: float = 0.3
    """Only this value yields where no bound can apply. Workflows store it, so a later change would make theirs warn."""
    references: str = "sparse"
    sparse_start: float = 0.0
    sparse_end: float = 1.0
    dense_blocks: BlockRanges = ()
    forecast: float = 0.0

    @classmethod
    def read(cls, dense_blocks: str = "", **inputs: Any) -> Settings:
        """From what a user typed. An error starts with the name of the input that is wrong."""
        given = cls(dense_blocks=parse_blocks(dense_blocks), **inputs)
        check_choice("mode", given.mode, MODES)
        check_choice("skipped", given.skipped, SKIPPED_OPTIONS)
        check_choice("references", given.references, REFERENCES_OPTIONS)
        if isinstance(given.forecast, bool) or not isinstance(given.forecast, Real) or not 0 <= given.forecast <= 1:
            raise ValueError(f"forecast must be a number from 0, which is off, to 1; got {given.forecast!r}")
        start, end = given.sparse_start, given.sparse_end
        if not 0 <= start <= end <= 1:
            raise ValueError(f"sparse_start ({start}) and sparse_end ({end}) must be in order, within 0 to 1")
        return replace(
            given,
            forecast=float(given.forecast),
            sparsity=check_sparsity(given.sparsity),
            max_error=check_max_error(given.max_error) or 0.0,
        )

    @property
    def gathers_units(self) -> bool:
        """Whether `sla` runs `summarize` with `regroup`, given a model with no trained branch."""
        return self.mode == "sla" and self.skipped != "drop" and self.regroup

    def keeps_dense(self, block: int, blocks: int) -> bool:
        for first, last in self.dense_blocks:
            if first + blocks * (first < 0) <= block <= last + blocks * (last < 0):
                return True
        return False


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
