"""Takes a large call a few heads at a time, so that its scratch space stays a small share of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...call.operands import aligned_half_inputs, as_output_of, unshifted_lse
from ...call.spec import CallSpec, Inputs, TensorSpec
from ...call.tokens import ceil_div
from ...cards import card_of
from ..base import Output, Pending
from .sparse.launcher import SparseLauncher

if TYPE_CHECKING:
    from .backend import CudaExecutable

LARGE_BYTES = 384 << 20
"""From this size of K on, a call takes a few heads at a time. Below it, the extra launches would show."""
SCRATCH_SHARE = 0.31
"""Of the whole call's K: the most scratch space that a group may need."""


def is_large(spec: CallSpec) -> bool:
    return 2 * math.prod(spec.k.shape) >= LARGE_BYTES


class HeadGroups:
    def __init__(self, whole: CudaExecutable, build: Callable[[CallSpec], CudaExecutable]) -> None:
        self.programs = whole.programs
        self._name = whole.name
        self._spec = spec = whole.spec
        key_heads = spec.k.shape[1]
        most = int(key_heads * SCRATCH_SHARE * 2 * math.prod(spec.k.shape) / whole.launcher.scratch_bytes)
        tiles_per_head = whole.launcher.work_tiles // key_heads
        size = _heads_at_once(key_heads, most, tiles_per_head, card_of(spec.device).multiprocessors)
        if isinstance(whole.launcher, SparseLauncher):
            # Its blocks differ in length, so there are no waves, and each group costs many small launches.
            size = max(size, min(most, key_heads))
        self._groups = [range(first, min(first + size, key_heads)) for first in range(0, key_heads, size)]
        self._executables = {count: build(self._narrowed(count)) for count in set(map(len, self._groups))}

    def prepare(self, inputs: Inputs) -> Pending:
        return Pending(self._attend, inputs)

    def _attend(self, given: Inputs) -> Output:
        inputs = aligned_half_inputs(self._spec, given)
        out = inputs.new_output()
        lse = inputs.new_lse() if self._spec.return_lse else None
        results = [self._attend_group(group, inputs, out, lse) for group in self._groups]
        heads, order = (None if parts[0] is None else torch.cat(parts, 1) for parts in zip(*results, strict=True))
        return Output(as_output_of(given.q, out), unshifted_lse(lse, given.mask), self._name, heads, order)

    def _attend_group(self, group: range, inputs: Inputs, out: Tensor, lse: Tensor | None) -> tuple[Any, Any]:
        """Returns its part of `Output.heads` and `Output.order`. Its scratch space is then free for the next group."""

        def own(x: Tensor) -> Tensor:
            sharing = x.shape[1] // self._spec.k.shape[1]
            return x if x.shape[1] == 1 else x[:, group.start * sharing : group.stop * sharing]

        names = "q", "k", "v", "mask", "block_mask", "order", "head_shares"
        by_head = {name: getattr(inputs, name) for name in names}
        part: dict[str, Any] = {name: own(x) for name, x in by_head.items() if x is not None}
        prepared = self._executables[len(group)].prepare(inputs._replace(**part))
        prepared.attend_into(own(out), None if lse is None else own(lse))
        return prepared.packed.heads, prepared.packed.order

    def _narrowed(self, key_heads: int) -> CallSpec:
        spec = self._spec

        def own(x: TensorSpec) -> TensorSpec:
            return x._replace(shape=(x.shape[0], x.shape[1] * key_heads // spec.k.shape[1], *x.shape[2:]))

        return replace(spec, q=own(spec.q), k=own(spec.k), v=own(spec.v))


def _heads_at_once(heads: int, most: int, work_tiles_per_head: int, multiprocessors: int) -> int:
    """Each launch ends on a wave of CTAs that is partly empty, so this picks the groups that waste least."""

    def waves(count: int) -> float:
        groups = (min(count, heads - first) for first in range(0, heads, count))
        return sum(ceil_div(group * work_tiles_per_head, multiprocessors) + 1 for group in groups)

    return min(range(max(1, min(most, heads)), 0, -1), key=waves)
