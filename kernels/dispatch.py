"""Takes a checked call to its back end: plan, self-test, run, and plan again if the kernel fails."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from . import blockwise, exact, reference, regroup, selftest, trainable
from .call import Call
from .cuda import launch
from .errors import KernelError
from .machine import machine_of, set_aside
from .operands import in_16_byte_chunks, mask_shift
from .plan import Plan, Refusal, plan
from .record import Run, record


class Result(NamedTuple):
    out: Tensor
    """(batch, heads, tokens, head_dim), whatever the caller's layout."""
    lse: Tensor | None
    run: Run


class Deferred(NamedTuple):
    """A call that has all its scratch space and is done with K and V. Only its output is still to be allocated."""

    staged: launch.Staged
    run: Run

    def finish(self) -> Tensor:
        return self.staged.attend()


def dispatch(call: Call) -> Result:
    """Falls back on exact attention, and records what ran."""
    result = attempt(call)
    if isinstance(result, Refusal):
        result = execute(call, Plan("dense", reason=result.reason))
    assert isinstance(result, Result)
    record(result.run)
    return result


def attempt(call: Call, defer: bool = False) -> Result | Deferred | Refusal:
    """A refusal leaves the choice of fallback to the caller. No other attention has a trained linear branch."""
    result = _attempt_kernels(call, defer)
    return execute_unquantised(call, result.reason) if call.linear and isinstance(result, Refusal) else result


def _attempt_kernels(call: Call, defer: bool) -> Result | Deferred | Refusal:
    while isinstance(chosen := plan(call, machine_of(call.q.device)), Plan):
        if chosen.backend is None or chosen.pv is None:
            return execute(call, chosen)
        try:
            selftest.check_once(call, chosen, run_kernel)
            as_given = call.q.element_size() == 2 and call.q.shape[3] % 8 == 0 and not call.return_lse
            if defer and as_given and chosen.backend in launch.BACKENDS:
                packable = in_16_byte_chunks(_as_planned(call, chosen))
                staged = launch.Launcher(packable, chosen.backend, chosen.pv).stage(packable)
                return Deferred(staged, _run_of(call, chosen, chosen.backend))
            return execute(call, chosen)
        except KernelError as error:
            set_aside(call.q.device, chosen.backend, chosen.pv, str(error))
        except torch.cuda.OutOfMemoryError:
            if call.insists:
                raise
            return Refusal("out of memory for the kernel's scratch space")
    if call.insists:
        raise KernelError(f"mode {call.mode} cannot run with strict on: {chosen.reason}")
    return chosen


def execute(call: Call, chosen: Plan) -> Result:
    backend = chosen.backend
    if backend is None:
        out, lse, backend = exact.attend(call)
    elif chosen.pv is None:
        out, lse = blockwise.attend(call)
    else:
        out, lse = run_kernel(call, chosen)
    return Result(out, lse, _run_of(call, chosen, backend))


def _run_of(call: Call, chosen: Plan, backend: str) -> Run:
    return Run(call.mode, chosen.mode, backend, chosen.reason, call.exact_share if chosen.mode == "sla" else 1.0)


def _as_planned(call: Call, chosen: Plan) -> Call:
    return replace(call, mode=chosen.mode) if call.mode == "sla" and chosen.mode != "sla" else call


def execute_unquantised(call: Call, why: str) -> Result:
    """For a call with a linear branch."""
    out, backend, reason = trainable.attend(call)
    why = "; ".join(dict.fromkeys(filter(None, (why, reason))))
    return Result(out, None, Run(call.mode, "sla", backend, why, call.exact_share))


def run_kernel(call: Call, chosen: Plan) -> tuple[Tensor, Tensor | None]:
    assert chosen.backend and chosen.pv
    call = _as_planned(call, chosen)
    if chosen.backend in launch.BACKENDS:
        out, lse = launch.attend(in_16_byte_chunks(call), chosen.backend, chosen.pv)
    elif call.regroups:
        return regroup.attend(call, lambda reordered: run_kernel(reordered, chosen))
    elif chosen.backend == "reference":
        out, lse = reference.attend(call, chosen.pv)
    else:
        from .triton import launch as triton_launch

        out, lse = triton_launch.attend(in_16_byte_chunks(call))
    if (out.dtype, out.shape) != (call.q.dtype, call.q.shape):
        out = call.new_output().copy_(out[..., : call.q.shape[3]])
    if call.linear and chosen.backend not in launch.BACKENDS:
        out += call.linear.attend(call.q, call.k, call.v)
    if lse is not None and call.mask is not None and call.mask.is_floating_point():
        lse += mask_shift(call.mask)
    return out, lse
