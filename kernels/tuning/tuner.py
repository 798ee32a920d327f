"""Decides when to time, and which figures to believe.

A process never changes a figure that it has planned with, nor times again what it failed to time. So like calls run
on one kernel from the first step of a video to the last.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from ..call.spec import CallSpec
from ..cards import PV, card_of
from ..errors import KernelError, is_out_of_memory, recover_memory
from ..planner.machine import Machine, machine_of
from ..planner.plan import kernels_to_time
from ..planner.timings import NEAR_TIE, KernelName, Timings, winner
from ..testing.timing import Call
from . import store
from .race import Race

SWITCH = "ATTENTION_PATCH_TIMING"
HELD_BACK = 1.15
"""A card that is now this much faster was busy or throttled when its figures were taken."""
SetAside = Callable[[torch.device, str, PV, str], None]
T = TypeVar("T")

tuners: dict[torch.device, Tuner] = {}
_lock = threading.Lock()
_log = logging.getLogger("attention_patch")


def known_machine(device: torch.device) -> Machine:
    """With the figures that there already are. It neither times nor waits, so any thread may ask at any moment."""
    machine = machine_of(device)
    if not is_timed(device, machine):
        return machine
    tuner = tuners.get(device)
    return replace(machine, timings=tuner.timings if tuner else store.load(store.path_for(machine)))


def timed_machine(device: torch.device, spec: CallSpec, set_aside: SetAside) -> Machine:
    """With the figures that this call's plan depends on. A kernel that fails on the way is given to `set_aside`."""
    names_its_kernel = spec.requires_named_kernel and spec.mode not in ("dense", "sla")
    has_choice = not (names_its_kernel or spec.unquantised or spec.is_empty)
    if has_choice and is_timed(device, machine_of(device)) and not _is_capturing():
        with _lock:
            if device not in tuners:
                tuners[device] = Tuner(device)
            tuners[device].time_kernels(spec, set_aside)
    return known_machine(device)


def start_again(device: torch.device) -> None:
    """Takes every figure anew, as it is next needed."""
    if is_timed(device, machine_of(device)):
        with _lock:
            tuners[device] = Tuner(device, distrusts_stored=True)


def is_timed(device: torch.device, machine: Machine) -> bool:
    return device.type == "cuda" and not machine.forced_backend and os.environ.get(SWITCH, "").strip() != "0"


class Tuner:
    """One card's figures in this process. Making it times the exact kernels, or checks what is stored of them."""

    def __init__(self, device: torch.device, distrusts_stored: bool = False) -> None:
        self.device = device
        self.path = store.path_for(machine_of(device))
        self.timings = store.load(self.path)
        self.problem: str | None = None
        """Why the latest timing gave no figures."""
        self._replaced = Timings()
        self._tried: set[KernelName] = set()
        with self._attempt():
            race = Race(device)
            if distrusts_stored or not self.timings.exact or self._was_held_back(race):
                self._time_exact(race)

    def time_kernels(self, spec: CallSpec, set_aside: SetAside) -> None:
        # A kernel that is set aside may leave its place to another.
        while self.timings.exact and (kernels := self._untimed(spec)):
            self._tried.update(kernels)
            with self._attempt():
                self._time_quantised(kernels, spec.q.dtype == torch.float16, set_aside)

    def _untimed(self, spec: CallSpec) -> list[KernelName]:
        wanted = kernels_to_time(spec, replace(machine_of(self.device), timings=self.timings))
        return [kernel for kernel in wanted if kernel not in self.timings.kernels and kernel not in self._tried]

    def _was_held_back(self, race: Race) -> bool:
        name = next(iter(self.timings.exact))
        now = race.tflops({name: race.exact_call(name)})
        return now is not None and now[name] > self.timings.slowest_tflops * HELD_BACK

    def _time_exact(self, race: Race) -> None:
        tflops = self._steady_tflops(race, race.exact_calls())
        if not tflops:
            return
        stored = store.load(self.path)
        if stored.exact and stored != self.timings:
            # Another process was first, and the two should make the same video.
            self.timings = stored
            return
        self._replaced = self.timings
        figures = _settled(tflops, self._replaced.exact)
        best = winner(figures, list(figures))
        order = sorted(figures, key=lambda name: (name != best, -figures[name]))
        self.timings = Timings({name: figures[name] for name in order}, {}, tflops[best])
        store.save(self.path, self.timings)

    def _time_quantised(self, kernels: list[KernelName], in_fp16: bool, set_aside: SetAside) -> None:
        _log.info("Attention Patch is compiling and timing its kernels for %s", card_of(self.device).name)
        race = Race(self.device)
        calls: dict[KernelName | str, Call] = {}
        for kernel in kernels:
            try:
                calls[kernel] = race.quantised_call(kernel, in_fp16)
            except KernelError as error:
                set_aside(self.device, *kernel, str(error))
        # Exact attention runs beside them, so that a slow clock cancels.
        exact = next(iter(self.timings.exact))
        tflops = calls and self._steady_tflops(race, {exact: race.exact_call(exact)} | calls)
        if not tflops:
            return
        speeds = {kernel: tflops[kernel] / tflops[exact] for kernel in kernels if kernel in tflops}
        figures = _settled(speeds, self._replaced.kernels)
        stored = store.load(self.path)
        if stored.exact != self.timings.exact:
            stored = self.timings
        # What another process has stored meanwhile counts before what was just taken.
        figures |= {kernel: speed for kernel, speed in stored.kernels.items() if kernel in figures}
        slowest = min(tflops[exact], stored.slowest_tflops)
        self.timings = Timings(self.timings.exact, figures | dict(self.timings.kernels), slowest)
        store.save(self.path, replace(self.timings, kernels={**self.timings.kernels, **stored.kernels}))

    def _steady_tflops(self, race: Race, calls: Mapping[T, Call]) -> dict[T, float] | None:
        tflops = race.tflops(calls)
        if tflops is None:
            self._give_up("the card is busy")
        return tflops

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """The call that is waiting can do without the figures, so no failure here may reach it."""
        on_card = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        try:
            with on_card, torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        except Exception as error:  # FlashAttention-3, which is not ours, may raise anything.
            self._give_up("the card is out of memory" if is_out_of_memory(error) else str(error))
            recover_memory(error, self.device)

    def _give_up(self, problem: str) -> None:
        self.problem = problem
        name = card_of(self.device).name
        _log.warning("Attention Patch could not time its kernels on %s, and will at the next start: %s", name, problem)


def _settled(new: Mapping[T, float], old: Mapping[T, float]) -> dict[T, float]:
    """A figure that is confirmed stays as it was, so that timing again cannot tip a choice by noise."""
    confirmed = {name: old[name] for name in new if name in old and 1 / NEAR_TIE <= new[name] / old[name] <= NEAR_TIE}
    return {**new, **confirmed}


def _is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
