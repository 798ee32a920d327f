"""What the user set on an Attention Patch: the mode, and which calls of a sampler's run may be sparse."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..kernels.call.spec import SKIPPED
from .models.forward_pass import SelfAttention

SKIPPED_OPTIONS = ("auto", *SKIPPED)
SIGMA_TOLERANCE = 1e-6
"""A step's sigma is fp32 and a boundary is fp64, and the usual step counts land right on the boundary."""

BlockRanges = tuple[tuple[int, int], ...]
"""First and last block, both included. Negative numbers count from the end."""


@dataclass(frozen=True)
class Settings:
    mode: str
    sparsity: float
    skipped: str
    regroup: bool
    strict: bool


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


class Steps:
    """A schedule in the sigmas of one model."""

    def __init__(self, schedule: Schedule, model_sampling: Any) -> None:
        self._schedule, self._model_sampling = schedule, model_sampling
        self._latest: tuple[Tensor | None, bool] = (None, False)

    def why_dense(self, call: SelfAttention, options: dict[str, Any], every_step: bool = False) -> str | None:
        """None if this call may be sparse."""
        if not every_step and "sigmas" in options and not self._is_sparse_step(options["sigmas"]):
            return "outside sparse_start to sparse_end"
        return "listed in dense_blocks" if self._schedule.keeps_dense(call.block, call.blocks) else None

    def _is_sparse_step(self, sigmas: Tensor) -> bool:
        # Reading a sigma waits for the device, so each step's is read once.
        seen, sparse = self._latest
        if sigmas is not seen:
            sigma, to_sigma = float(sigmas.max()) * (1 - SIGMA_TOLERANCE), self._model_sampling.percent_to_sigma
            sparse = to_sigma(self._schedule.start) >= sigma > to_sigma(self._schedule.end)
            self._latest = sigmas, sparse
        return sparse
