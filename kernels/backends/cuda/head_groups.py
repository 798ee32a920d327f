"""Takes a large call a few heads at a time, so that its scratch space stays a small share of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from ...call.blocks import ceil_div
from ...call.operands import aligned_half_inputs, as_output_of, unshifted_lse
from ...call.spec import CallSpec, Inputs, TensorSpec
from ...cards import card_of
from ..base import Output, Pending

if TYPE_CHECKING:
    from .backend import CudaExecutable

LARGE_BYTES = 384 << 20
"""From this size of K on, a call takes a few heads at a time. Below it, the extra launches would show."""
FEWEST_GROUPS = 4.3
"""Scratch space is up to 1.2 times a group's K, so this keeps it under 0.3 times the whole."""


def is_large(spec: CallSpec) -> bool:
    return 2 * math.prod(spec.k.shape) >= LARGE_BYTES


class HeadGroups:
    def __init__(self, whole: CudaExecutable, build: Callable[[CallSpec], CudaExecutable]) -> None:
        self.programs = whole.programs
        self._name = whole.name
        self._spec = spec = whole.spec
        key_heads = spec.k.shape[1]
        size = _heads_at_once(key_heads, whole.work_tiles // key_heads, card_of(spec.device).multiprocessors)
        self._groups = [range(first, min(first + size, key_heads)) for first in range(0, key_heads, size)]
        self._executables = {count: build(self._narrowed(count)) for count in set(map(len, self._groups))}

    def prepare(self, inputs: Inputs) -> Pending:
        return Pending(self._attend, inputs)

    def _attend(self, given: Inputs) -> Output:
        inputs = aligned_half_inputs(self._spec, given)
        out = inputs.new_output()
        lse = inputs.new_lse() if self._spec.return_lse else None
        for group in self._groups:
            self._attend_group(group, inputs, out, lse)
        return Output(as_output_of(given.q, out), unshifted_lse(lse, given.mask), self._name)

    def _attend_group(self, group: range, inputs: Inputs, out: Tensor, lse: Tensor | None) -> None:
        """Its scratch space is free for the next group as soon as this returns."""

        def own(x: Tensor) -> Tensor:
            sharing = x.shape[1] // self._spec.k.shape[1]
            return x if x.shape[1] == 1 else x[:, group.start * sharing : group.stop * sharing]

        mask, block_mask = (None if x is None else own(x) for x in (inputs.mask, inputs.block_mask))
        part = inputs._replace(q=own(inputs.q), k=own(inputs.k), v=own(inputs.v), mask=mask, block_mask=block_mask)
        executable = self._executables[len(group)]
        prepared = executable.prepare(part)
        executable.launch(prepared.packed.params, own(out), None if lse is None else own(lse))

    def _narrowed(self, key_heads: int) -> CallSpec:
        spec = self._spec

        def own(x: TensorSpec) -> TensorSpec:
            return x._replace(shape=(x.shape[0], x.shape[1] * key_heads // spec.k.shape[1], *x.shape[2:]))

        return replace(spec, q=own(spec.q), k=own(spec.k), v=own(spec.v))


def _heads_at_once(heads: int, work_tiles_per_head: int, multiprocessors: int) -> int:
    """Each launch ends on a wave of CTAs that is partly empty, so this picks the groups that waste least."""

    def waves(count: int) -> float:
        groups = (min(count, heads - first) for first in range(0, heads, count))
        return sum(ceil_div(group * work_tiles_per_head, multiprocessors) + 1 for group in groups)

    return min(range(max(1, int(heads / FEWEST_GROUPS)), 0, -1), key=waves)
