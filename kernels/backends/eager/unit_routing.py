"""Chooses, for one head, the units that each query block takes exactly and the nodes that it opens."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...call.tokens import ceil_div
from ...call.units import (
    CENTROIDS,
    MAX_EXACT_PER_OPENED,
    MIN_QUERIES_FOR_ODD_ROWS,
    ODD_ROWS,
    QUERY_BLOCK,
    UNIT,
    UnitLayout,
)

BLOCK_UNITS = QUERY_BLOCK // UNIT


class Routes(NamedTuple):
    """A flag for each routed query block and each unit, or each node."""

    exact_units: Tensor
    opened_nodes: Tensor


def centroids(units: UnitLayout, q: Tensor, visible: int) -> Tensor:
    """(routed blocks, CENTROIDS, head_dim). Hidden queries have no part in a block that also has others."""
    positions = torch.arange(units.routed_blocks * QUERY_BLOCK, device=q.device).view(-1, QUERY_BLOCK)
    last = torch.where(positions[:, :1] < visible, visible, units.routed_queries) - 1
    return q[positions.minimum(last)].unflatten(1, (CENTROIDS, -1)).mean(2)


def odd_rows(centroids: Tensor, q: Tensor, visible: int) -> Tensor:
    """Their positions. Of the queries that come i-th in their centroid, the i-th is the one farthest from it."""
    if visible < MIN_QUERIES_FOR_ODD_ROWS:
        return q.new_empty(0, dtype=torch.long)
    distances = (q[:visible] - centroids.flatten(0, 1).repeat_interleave(ODD_ROWS, 0)[:visible]).norm(dim=1)
    farthest = pad(distances.nan_to_num(0), (0, -visible % ODD_ROWS)).view(-1, ODD_ROWS).argmax(0)
    return farthest * ODD_ROWS + torch.arange(ODD_ROWS, device=q.device)


def merits(units: UnitLayout, scores_log2: Tensor, factors_log2: Tensor, shares_order: bool) -> Tensor:
    """(routed blocks, routed nodes, UNIT): the log of the error that summarising would make. -inf for hidden keys.

    `scores_log2` are the centroids' against the fine summaries, with their bias.
    """
    weights_log2 = (scores_log2 * math.log(2)).log_softmax(2).nan_to_num(-1e30).amax(1) / math.log(2)
    merit = (weights_log2 + factors_log2).nan_to_num(-1e30, neginf=-1e30)
    if shares_order:
        unit = torch.arange(merit.shape[1], device=merit.device)
        merit[unit // BLOCK_UNITS == unit.new_tensor(range(len(merit)))[:, None]] = 1e30
    merit = merit.masked_fill((scores_log2 == -torch.inf).any(1), -torch.inf)[:, : units.routed_units]
    return pad(merit, (0, -units.routed_units % UNIT), value=-torch.inf).unflatten(1, (-1, UNIT))


def route(units: UnitLayout, merit: Tensor, share: float, counted_blocks: int, most_units: int) -> Routes:
    """The budget is shared among the first `counted_blocks`. The others hold hidden queries, and only follow."""
    node_merit = merit.amax(2)
    wanted_units = _wanted(merit.flatten(1), share * units.routed_units, counted_blocks).clamp(BLOCK_UNITS, most_units)
    wanted_nodes = _wanted(node_merit, units.opened_nodes(share), counted_blocks)
    opened = _best(node_merit, wanted_nodes.maximum(wanted_units / MAX_EXACT_PER_OPENED + 2))
    exact = _best(merit.masked_fill(~opened[..., None], -torch.inf).flatten(1), wanted_units)
    exact = pad(exact[:, : units.routed_units], (0, units.key_units - units.routed_units), value=True)
    return Routes(exact, pad(opened, (0, units.nodes - units.routed_nodes)))


def _wanted(merit: Tensor, mean_count: float, counted_blocks: int) -> Tensor:
    """How many of each block's items reach the head's threshold, with their part of those that tie with it."""
    counted = merit[:counted_blocks].flatten()
    budget = round(mean_count * counted_blocks)
    if budget >= len(counted):
        return torch.full_like(merit[:, 0], merit.shape[1] if counted_blocks else mean_count)
    threshold = counted.kthvalue(len(counted) - budget).values
    tied_share = (budget - (counted > threshold).sum()) / (counted == threshold).sum()
    return (merit > threshold).sum(1) + tied_share * (merit == threshold).sum(1)


def _best(merit: Tensor, counts: Tensor) -> Tensor:
    ranks = merit.argsort(dim=1, descending=True, stable=True).argsort(1)
    return (ranks < counts.round()[:, None]) & (merit != -torch.inf)


def listed(units: UnitLayout, routes: Routes, block: int) -> tuple[Tensor, Tensor]:
    """A block's packed units (csrc/sparse/params.cuh numbers them), and which of their entries are masked."""
    exact, opened = routes.exact_units[block], routes.opened_nodes[block]
    exact_units, opened_nodes = exact.nonzero()[:, 0], opened.nonzero()[:, 0]
    coarse_units = torch.arange(ceil_div(units.routed_nodes, UNIT), device=exact.device)
    first_fine = units.nodes * UNIT
    numbers = exact_units, first_fine + opened_nodes, first_fine + units.nodes + coarse_units
    masks = (
        exact.new_zeros(len(exact_units), UNIT),
        pad(exact, (0, -len(exact) % UNIT)).view(-1, UNIT)[opened_nodes],
        pad(opened[: units.routed_nodes], (0, -units.routed_nodes % UNIT), value=True).view(-1, UNIT),
    )
    return torch.cat(numbers), torch.cat(masks)
