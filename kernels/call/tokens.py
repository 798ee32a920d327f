"""Where tokens lie before they are regrouped: first the visible ones, then the hidden, and last the pinned."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Ranges = tuple[tuple[int, int], ...]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def merged(ranges: Iterable[tuple[int, int]], end: int) -> Ranges:
    """Ascending, apart from each other, and cut off at `end`."""
    result: list[tuple[int, int]] = []
    for start, stop in sorted((start, min(stop, end)) for start, stop in ranges):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def routed_tokens(tokens: int, keep: Ranges, multiple: int) -> int:
    """Those that are not kept. Where some are, the rest of a block is pinned with them."""
    kept = sum(stop - start for start, stop in merged(keep, tokens))
    return (tokens - kept) // multiple * multiple if kept else tokens


class Tokens(NamedTuple):
    """The queries or the keys. Only the visible ones are sampled and sorted, so padding changes nothing for them."""

    total: int
    routed: int
    """The visible and the hidden."""
    order: Tensor | None = None
    """(batch or 1, heads or 1, total), int32: the token at each position, if they do not already lie so."""
    visible: Tensor | None = None
    """(batch or 1, heads or 1, 1), int32, with a key mask."""

    @classmethod
    def arrange(cls, total: int, routed: int, keep: Ranges, device: torch.device, bias: Tensor | None = None) -> Tokens:
        """`bias` is the keys' mask, as `key_bias` gives it."""
        kept = merged(keep, total)
        order = None
        if kept and kept != ((kept[0][0], total),):
            bounds = (0, *itertools.chain(*kept), total)
            spans = (*zip(bounds[::2], bounds[1::2], strict=True), *kept)
            order = torch.cat([torch.arange(*span, dtype=torch.int32, device=device) for span in spans])[None, None]
        if bias is None:
            return cls(total, routed, order)
        order = cls(total, routed, order).positions(device).expand_as(bias)
        is_hidden = bias.gather(2, order[..., :routed]) == -torch.inf
        hidden_last = order.gather(2, is_hidden.to(torch.uint8).argsort(dim=2, stable=True))
        order = torch.cat([hidden_last, order[..., routed:]], 2).int()
        return cls(total, routed, order, (~is_hidden).sum(2, keepdim=True, dtype=torch.int32))

    def positions(self, device: torch.device) -> Tensor:
        """`order` in int64, whether or not there is one."""
        return torch.arange(self.total, device=device)[None, None] if self.order is None else self.order.long()

    def visible_counts(self, device: torch.device) -> Tensor:
        return torch.full((1, 1, 1), self.routed, device=device) if self.visible is None else self.visible.long()
