"""Keeps the token orders of one sampler's run, so that later calls skip the sorting.

Any order gives a valid result, but which one a call gets decides its bits. So nothing here depends on time or on free
memory, each card has a store of its own, and a pass changes its store only once it has finished.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .model_pass import SelfAttention
from .schedule import Step

MAX_STEPS = 2
"""The steps that one order serves, its own included."""
MAX_DRIFT = 0.09
"""The share of the schedule after which an order is out of date, however few steps that took."""
MAX_TOKENS_ACROSS_STEPS = 50_000
"""In a longer call, sorting takes too small a share of the time to be worth an older order's error."""
MARK_VALUES = 64
"""Of a latent, by which it is told from another."""
MAX_BYTES = 600_000_000
"""On each card. The transformer blocks whose orders do not fit sort at every call."""

Marks = list[list[float]]


class Clip(NamedTuple):
    window: Hashable
    number: int
    """Among the different latents that one evaluation gives the model in that window, as tiles or areas."""


class Key(NamedTuple):
    block: int
    call: int
    device: torch.device
    clip: Clip
    shape: tuple[int, int, int]
    """Of the order, for one CFG pass."""
    keep: tuple[tuple[int, int], ...]


class _Kept(NamedTuple):
    order: Tensor
    step: Step
    """At which it was sorted."""


def is_fresh(sorted_at: Step, number: int, position: float) -> bool:
    return 0 <= number - sorted_at.number < MAX_STEPS and abs(position - sorted_at.position) < MAX_DRIFT


def serves_next_step(sorted_at: Step, now: Step) -> bool:
    return now.next_position is not None and is_fresh(sorted_at, now.number + 1, now.next_position)


class _Store:
    """One card's."""

    def __init__(self) -> None:
        self.kept: dict[Key, _Kept] = {}
        self.step: Step | None = None
        self.marks: dict[Hashable, list[Marks]] = {}
        """Of this evaluation's latents, by window."""
        self.calls: Counter[Key] = Counter()
        self.earlier_calls: Counter[Key] = Counter()
        """At the evaluation before, which tells how many passes will ask for an order at this one."""

    def move_to(self, step: Step) -> None:
        if step == self.step:
            return
        self.step, self.earlier_calls, self.calls = step, self.calls, Counter()
        self.kept = {
            key: kept
            for key, kept in self.kept.items()
            # A context window that has moved on leaves orders that no call asks for.
            if key in self.earlier_calls
            # Nothing says which of several clips is which at the next step.
            and len(self.marks.get(key.clip.window, ())) == 1
            and key.shape[2] <= MAX_TOKENS_ACROSS_STEPS
            and is_fresh(kept.step, step.number, step.position)
        }
        self.marks = {}

    def clip_of(self, window: Hashable, marks: Marks) -> Clip:
        seen = self.marks.setdefault(window, [])
        if marks not in seen:
            seen.append(marks)
        return Clip(window, seen.index(marks))


class TokenOrders:
    def __init__(self, max_bytes: int = 0, cfg_passes: int = 1) -> None:
        """`cfg_passes` is how many the guider is expected to make at each step, batched or not."""
        self.max_bytes, self._cfg_passes = max_bytes, cfg_passes
        self._stores: dict[torch.device, _Store] = {}

    @property
    def bytes(self) -> int:
        # Copies, because another card's thread may be changing them.
        stores = list(self._stores.values())
        return sum(kept.order.nbytes for store in stores for kept in list(store.kept.values()))

    def begin_pass(
        self,
        step: Step,
        card: torch.device,
        latent: Tensor,
        window: Hashable = (),
        batched: int = 1,
        is_alone: bool = False,
    ) -> PassOrders | None:
        """Passes share orders only for the same `latent` within one `window`, such as some frames or one expert.

        `batched` CFG passes make up this one. It `is_alone` if the step's others run on other cards.
        """
        if not self.max_bytes:
            return None
        store = self._stores.setdefault(card, _Store())
        store.move_to(step)
        passes = 1 if is_alone else -(-self._cfg_passes // batched)
        first, *others = marks = _marks(latent, batched)
        if all(other == first for other in others):
            return PassOrders(store, step, store.clip_of(window, [first]), batched, passes, self.max_bytes)
        return PassOrders(store, step, store.clip_of(window, marks), 1, passes, self.max_bytes)

    def clear(self) -> None:
        self._stores = {}


def _marks(latent: Tensor, parts: int) -> Marks:
    """A few values of each part of the batch. Noise makes those of two clips differ."""
    rows = latent.detach().reshape(1 if len(latent) % parts else parts, -1)
    # An odd stride does not keep to one corner of the picture.
    return rows[:, :: rows.shape[1] // MARK_VALUES | 1].nan_to_num().tolist()


class PassOrders:
    """What one pass through the model takes from its card's store, and what it will leave there."""

    def __init__(self, store: _Store, step: Step, clip: Clip, batched: int, passes: int, max_bytes: int) -> None:
        self._store, self._step, self._clip = store, step, clip
        self._batched, self._passes = batched, passes
        self._free_bytes = max_bytes - sum(kept.order.nbytes for kept in store.kept.values())
        self._asked: set[Key] = set()
        self._new: dict[Key, _Kept] = {}

    def find(self, place: SelfAttention, k: Tensor) -> tuple[Key | None, Tensor | None]:
        """The order for this call, or else the key under which to `offer` the one that it makes, if that is wanted."""
        batch, heads, tokens, _ = k.shape
        copies = 1 if batch % self._batched else self._batched
        key = Key(place.block, place.call, k.device, self._clip, (batch // copies, heads, tokens), place.keep)
        self._asked.add(key)
        if kept := self._store.kept.get(key):
            return None, kept.order if copies == 1 else kept.order.repeat(copies, 1, 1)
        return key if key not in self._new and self._is_wanted_again(key, self._step) else None, None

    def offer(self, key: Key, order: Tensor) -> None:
        batch = key.shape[0]
        size = order.nbytes // order.shape[0] * batch
        if size <= self._free_bytes:
            self._free_bytes -= size
            # Of batched CFG passes, the first one's order serves all. A view would hold on to the others.
            self._new[key] = _Kept(order if order.shape[0] == batch else order[:batch].clone(), self._step)

    def commit(self) -> None:
        """Until now, running the pass again finds what it found the first time."""
        store = self._store
        for key in self._asked & store.kept.keys():
            if not self._is_wanted_again(key, store.kept[key].step):
                del store.kept[key]
        store.kept.update(self._new)
        store.calls.update(self._asked)

    def _is_wanted_again(self, key: Key, sorted_at: Step) -> bool:
        if self._store.calls.get(key, 0) + 1 < self._store.earlier_calls.get(key, self._passes):
            return True
        return key.shape[2] <= MAX_TOKENS_ACROSS_STEPS and serves_next_step(sorted_at, self._step)
