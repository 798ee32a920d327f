"""Decides what a call runs on. Pure: it reads shapes, never values, and touches no device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from ..backends import BACKENDS, EXACT, REFERENCE, TRAINED
from ..backends.base import Backend, Plan
from ..backends.eager import flash3
from ..call.blocks import BlockLayout
from ..call.spec import CallSpec
from ..call.validate import Options, validate
from ..cards import ARITHMETIC, PV
from .cost import beats_dense, gains_from_flash3, microseconds, outlasts_its_launch
from .limits import quantised_refusal, sparse_refusal, trained_refusal
from .machine import Machine
from .timings import LESS_EXACT_LEAD, MOST_EXACT_FIRST, KernelName, winner

TYPICAL_SHAPE = (1, 12, 32760, 128)
"""Wan 1.3B at 480p."""
WORST_GUESS = 1.6
"""A kernel that the table puts this far behind another is not worth compiling in order to time it."""


@dataclass(frozen=True)
class Refusal:
    """No quantised kernel can serve the call."""

    reason: str


def plan(spec: CallSpec, machine: Machine) -> Plan | Refusal:
    if spec.unquantised:
        return plan_unquantised(spec, machine)
    if spec.mode == "dense" or spec.is_empty:
        backend = REFERENCE if machine.forced_backend == REFERENCE.name else EXACT
        return Plan("dense", backend.name, layout=BlockLayout.dense(spec), exact_order=_exact_order(spec, machine))
    card = machine.card
    names = [machine.forced_backend] if machine.forced_backend else list(card.architecture.kernels)
    if not names:
        return Refusal(card.why_no_kernels)
    notes: list[str] = []
    for name in names:
        if chosen := _plan_on(BACKENDS[name], spec, machine, notes):
            return chosen
    return Refusal(_joined(notes) or f"{card.name} has no {spec.mode} kernel on {' or '.join(names)}")


def plan_unquantised(spec: CallSpec, machine: Machine, reason: str | None = None) -> Plan:
    """The fallback of every call. It keeps the formula: exact attention, or SLA's where there is a trained branch."""
    if not spec.feature_map:
        order = _exact_order(spec, machine)
        return Plan("dense", EXACT.name, reason=reason, layout=BlockLayout.dense(spec), exact_order=order)
    notes = [reason]
    on_card = spec.device.type == "cuda" and machine.forced_backend != REFERENCE.name and not spec.is_empty
    for backend in TRAINED if on_card else TRAINED[-1:]:
        notes.append(unavailable_reason(machine, backend, None) or trained_refusal(spec, backend.limits))
        if notes[-1] is None:
            break
    layout = BlockLayout.dense(spec) if spec.is_empty else BlockLayout.requested(spec)
    return Plan("sla", backend.name, reason=_joined(notes), layout=layout)


def plan_typical_call(mode: str, machine: Machine) -> Plan | Refusal:
    """What a mode would run on a long sequence, before any call is made."""
    return plan(typical_call(mode), machine)


def typical_call(mode: str) -> CallSpec:
    x = torch.empty(TYPICAL_SHAPE, dtype=torch.bfloat16, device="meta")
    return validate(x, x, x, Options(mode))[0]


def gathers_units(machine: Machine) -> bool:
    """Whether the back end that a long call gets runs the default sla, or takes whole blocks in its place."""
    for name in [machine.forced_backend] if machine.forced_backend else machine.card.architecture.kernels:
        backend = BACKENDS[name]
        if any(not unavailable_reason(machine, backend, pv) for pv in backend.speeds(machine.card)):
            return backend.limits.gathers_units
    return False


def kernels_to_time(spec: CallSpec, machine: Machine) -> list[KernelName]:
    """The quantised kernels whose speeds decide this call's plan."""
    is_insisted_on = spec.requires_named_kernel or spec.feature_map
    if spec.mode == "dense" or not machine.card.architecture.kernels:
        return []
    if not is_insisted_on and not outlasts_its_launch(spec, machine):
        return []
    for name in machine.card.architecture.kernels:
        if _plan_on(BACKENDS[name], spec, replace(machine, forced_backend=name), []):
            return [(name, pv) for pv in _contenders(BACKENDS[name], spec, machine, [])]
    return []


def unavailable_reason(machine: Machine, backend: Backend, pv: PV | None) -> str | None:
    """Why a kernel that the card has cannot be used."""
    return backend.unavailable(machine, pv) or machine.disabled.get((backend.name, pv))


def _plan_on(backend: Backend, spec: CallSpec, machine: Machine, notes: list[str]) -> Plan | None:
    """None if this back end has no kernel for the call. It adds to `notes` each reason that it meets."""
    if reason := quantised_refusal(spec, backend.limits):
        notes.append(reason)
        return None
    layout = BlockLayout.requested(spec, backend.limits.gathers_units)
    if layout.is_sparse and (reason := sparse_refusal(spec, layout, backend.limits)):
        notes.append(reason)
        if spec.feature_map or spec.requires_named_kernel:
            return None
        layout = BlockLayout.dense(spec)

    modes = _contenders(backend, spec, machine, notes)
    if not modes:
        return None
    measured = {pv: speed for pv in modes if (speed := machine.timings.kernels.get((backend.name, pv)))}
    is_timed = len(measured) == len(modes)
    pv = winner(measured, MOST_EXACT_FIRST, LESS_EXACT_LEAD) if is_timed else next(iter(modes))
    if spec.mode in ARITHMETIC and backend.speeds(machine.card).keys().isdisjoint(ARITHMETIC[spec.mode]):
        notes.append(f"{machine.card.name} has no {spec.mode} kernel on {backend.name}")
    chosen = Plan("sla" if layout.is_sparse else modes[pv], backend.name, pv, _joined(notes), layout=layout)

    needs_timing = machine.card.architecture.needs_timing
    if machine.forced_backend or spec.requires_named_kernel or (spec.feature_map and not needs_timing):
        return chosen
    if needs_timing and not is_timed and outlasts_its_launch(spec, machine):
        notes.append(f"on {machine.card.name} the kernels run only once they have been timed")
        return None
    may_run = is_timed or not needs_timing
    if may_run and beats_dense(spec, chosen, machine) and _gains_from_units(spec, chosen, machine):
        return chosen
    return _plan_small_call(spec, layout, machine, notes)


def _contenders(backend: Backend, spec: CallSpec, machine: Machine, notes: list[str]) -> dict[PV, str]:
    """The usable kernels that the call is to choose from, each with its dense mode. The table's choice is first."""
    speeds = backend.speeds(machine.card)
    usable: dict[PV, str] = {}
    for mode, pv in _candidates(spec, speeds):
        reason = unavailable_reason(machine, backend, pv)
        if not reason:
            usable[pv] = mode
        elif not usable:
            notes.append(reason)
    if spec.mode in ARITHMETIC:
        return dict(itertools.islice(usable.items(), 1))
    best_guess = max(map(speeds.__getitem__, usable), default=0)
    return {pv: mode for pv, mode in usable.items() if speeds[pv] * WORST_GUESS > best_guess}


def _gains_from_units(spec: CallSpec, chosen: Plan, machine: Machine) -> bool:
    """The default sla must also beat its own kernel with nothing skipped, which is more exact."""
    if not chosen.layout.units:
        return True
    whole = replace(chosen, layout=BlockLayout.dense(spec))
    return microseconds(spec, chosen, machine) < microseconds(spec, whole, machine)


def _exact_order(spec: CallSpec, machine: Machine) -> tuple[str, ...]:
    return tuple(name for name in machine.timings.exact if name != flash3.NAME or gains_from_flash3(spec, machine))


def _plan_small_call(spec: CallSpec, layout: BlockLayout, machine: Machine, notes: list[str]) -> Plan:
    if layout.is_sparse and not spec.feature_map:
        whole = plan(replace(spec, mode="auto"), machine)
        if isinstance(whole, Plan) and whole.pv:
            return replace(whole, reason=_joined([*notes, "this call is too small to gain from skipping blocks"]))
    return plan_unquantised(spec, machine, _joined([*notes, "exact attention is as fast for this call"]))


def _candidates(spec: CallSpec, speeds: dict[PV, float]) -> list[tuple[str, PV]]:
    """The dense modes and kernels of one back end that may serve the call's mode, best first."""
    every = [(name, pv) for name, options in ARITHMETIC.items() for pv in options if pv in speeds]
    if spec.mode in ("auto", "sla"):
        return sorted(every, key=lambda candidate: -speeds[candidate[1]])
    own = [(name, pv) for name, pv in every if name == spec.mode]
    if spec.requires_named_kernel:
        return own
    # sage2 stands in for another mode only where it is at least as exact.
    stand_ins = {"sage2++": (PV.FP8, PV.FP16), "int8": (PV.FP16,)}.get(spec.mode, ())
    return own + [("sage2", pv) for pv in stand_ins if pv in speeds]


def _joined(notes: Iterable[str | None]) -> str | None:
    return "; ".join(dict.fromkeys(filter(None, notes))) or None
