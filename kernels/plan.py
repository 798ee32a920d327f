"""Decides what a call runs on. Pure: it reads shapes, never values, and touches no device."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from .call import SPARSE_BLOCK_SIZES, Call
from .cards import ARITHMETIC, OLDEST_NVRTC, PV
from .cost import beats_dense
from .machine import Machine

MAX_SPARSE_TILES = 23_552
"""The router ranks one query block's key tiles in shared memory."""
REFERENCE_KERNELS = {PV.FP8: 3.0, PV.FP8_HALF: 2.0, PV.INT8: 1.0}
"""It simulates Hopper's, and these numbers only rank them."""


@dataclass(frozen=True)
class Plan:
    mode: str
    backend: str | None = None
    """None means exact attention on torch's own kernels."""
    pv: PV | None = None
    reason: str | None = None
    """How and why the plan differs from what was requested."""


@dataclass(frozen=True)
class Refusal:
    """No kernel can serve the call."""

    reason: str


def plan(call: Call, machine: Machine) -> Plan | Refusal:
    forced, card = machine.forced_backend, machine.card
    if call.mode == "dense" or call.is_empty:
        return Plan("dense", "reference" if forced == "reference" else None)
    backends = [forced] if forced else list(card.architecture.kernels)
    if not backends:
        return Refusal(f"the kernels need an NVIDIA card from Ampere on, not {card.name}")
    if reason := _call_limit(call, simulated=forced == "reference"):
        return Refusal(reason)

    notes = []
    if call.is_sparse and (reason := _sparse_limit(call)):
        if call.linear:
            return Refusal(reason)
        call, notes = replace(call, sparsity=0), [reason]
    if notes and call.insists:
        return Refusal(notes[0])

    for backend in backends:
        listed = REFERENCE_KERNELS if backend == "reference" else card.architecture.kernels.get(backend, {})
        for mode, pv in _candidates(call.mode, listed, call.insists):
            if reason := obstacle(machine, backend, pv):
                notes.append(reason)
                continue
            if call.mode in ARITHMETIC and listed.keys().isdisjoint(ARITHMETIC[call.mode]):
                notes.append(f"{card.name} has no {call.mode} kernel on {backend}")
            if not (forced or call.insists or call.linear or beats_dense(call, card, backend, listed[pv])):
                if (
                    call.is_sparse
                    and isinstance(whole := plan(replace(call, sparsity=0), machine), Plan)
                    and whole.backend
                ):
                    return replace(
                        whole, reason=_joined([*notes, "this call is too small to gain from skipping blocks"])
                    )
                return Plan("dense", reason=_joined([*notes, "exact attention is as fast for this call"]))
            return Plan("sla" if call.is_sparse else mode, backend, pv, _joined(notes) or None)
    return Refusal(_joined(notes) or f"{card.name} has no {call.mode} kernel on {' or '.join(backends)}")


def _joined(notes: list[str]) -> str:
    return "; ".join(dict.fromkeys(notes))


def _candidates(mode: str, listed: dict[PV, float], insisted: bool) -> list[tuple[str, PV]]:
    """The dense modes and kernels of one back end that may serve `mode`, best first."""
    every = [(name, pv) for name, options in ARITHMETIC.items() for pv in options if pv in listed]
    if mode in ("auto", "sla"):
        return sorted(every, key=lambda candidate: -listed[candidate[1]])
    # sage2 stands in for another mode only where it is at least as exact.
    stand_ins = () if insisted else {"sage2++": (PV.FP8, PV.FP16), "int8": (PV.FP16,)}.get(mode, ())
    return [(name, pv) for name, pv in every if name == mode] + [("sage2", pv) for pv in stand_ins if pv in listed]


def obstacle(machine: Machine, backend: str, pv: PV) -> str | None:
    """Why a kernel that the card has cannot be used."""
    if backend == "triton" and machine.triton is None:
        return "Triton cannot be imported"
    if backend in ("wgmma", "mma"):
        if machine.nvrtc is None:
            return "NVRTC cannot be loaded"
        oldest = machine.card.architecture.oldest_nvrtc
        oldest = max(oldest, OLDEST_NVRTC.get((backend, pv), oldest))
        if machine.nvrtc < oldest:
            return "the kernel needs a torch built for CUDA {}.{} or later, not {}.{}".format(*oldest, *machine.nvrtc)
    return machine.set_aside.get((backend, pv))


def _call_limit(call: Call, simulated: bool) -> str | None:
    mask, (rows, columns) = call.mask, call.block_size
    grouped = call.q.shape[1] != call.k.shape[1]
    features = {
        "float64": call.q.dtype == torch.float64,
        f"head_dim {call.q.shape[3]}, which is over 128": call.q.shape[3] > 128 and not simulated,
        "v with another head_dim than q": call.v.shape[3] != call.q.shape[3],
        "a mask that differs between queries": mask is not None and mask.shape[2] > 1,
        "a mask that differs between grouped heads": mask is not None and mask.shape[1] > 1 and grouped,
        "a block_size that is no multiple of 64": call.block_mask is not None and (rows % 64 or columns % 64),
        "inputs that need gradients": call.needs_gradients,
    }
    unsupported = [name for name, used in features.items() if used]
    return f"the quantised kernels do not take {' or '.join(unsupported)}" if unsupported else None


def _sparse_limit(call: Call) -> str | None:
    features = {
        "causal": call.causal,
        "block_mask": call.block_mask is not None,
        "sequences of different lengths": call.sequences is not None,
        "a block_size other than 64 or 128 each way": not set(call.block_size) <= set(SPARSE_BLOCK_SIZES),
        f"over {MAX_SPARSE_TILES:,} blocks of keys": call.key_tiles > MAX_SPARSE_TILES,
    }
    unsupported = [name for name, used in features.items() if used]
    return f"sla cannot choose blocks with {' or '.join(unsupported)}" if unsupported else None
