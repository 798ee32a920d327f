"""Reads the kernels' unit lists (csrc/sparse/params.cuh), so that a call can be checked against its formula."""

from __future__ import annotations

import torch
from torch import Tensor

from ....call.units import UnitLayout
from .sizes import LIST_HEADER_WORDS, TILE_UNITS


def decode_lists(lists: Tensor, units: UnitLayout) -> tuple[Tensor, Tensor]:
    """As `Grouping.exact_units` and `Grouping.opened_nodes`."""
    entries = lists[..., LIST_HEADER_WORDS:].long()
    is_listed = torch.arange(entries.shape[3], device=lists.device) < lists[..., :1] * TILE_UNITS
    is_summary = entries < 0
    summary_unit = entries >> 16 & 0x7FFF
    is_coarse = is_listed & is_summary & (summary_unit >= units.nodes)
    # Padding comes after the coarse summaries.
    is_fine = is_listed & is_summary & (is_coarse.cumsum(3) == 0)

    def flags(indices: Tensor, wanted: Tensor, count: int) -> Tensor:
        spare = wanted.new_zeros(*entries.shape[:3], count + 1)
        return spare.scatter(3, indices.where(wanted, count), True)[..., :count]

    return flags(entries, is_listed & ~is_summary, units.key_units), flags(summary_unit, is_fine, units.nodes)
