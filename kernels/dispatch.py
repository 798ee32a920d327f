"""The one way from a checked call to a launch: plan, build (cached), prepare, attend; and again if the kernel fails."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import selftest
from .backends import BACKENDS, TRAINED
from .backends.base import Executable, Pending, Plan, Prepared
from .call.spec import CallSpec, Inputs
from .cards import PV, card_of
from .errors import KernelError, is_out_of_memory, recover_memory
from .planner.machine import BACKEND_VARIABLE, disabled_kernels
from .planner.plan import Refusal, plan, plan_unquantised
from .record import Measurement, Run, record
from .tuning.tuner import timed_machine

MAX_CACHED_KERNELS = 512
T = TypeVar("T")


class Result(NamedTuple):
    out: Tensor
    """(batch, heads, tokens, head_dim), whatever the caller's layout."""
    lse: Tensor | None
    run: Run
    measurement: Measurement | None = None
    order: Tensor | None = None
    """What `Inputs.order` takes."""


class Kernel:
    """A spec's plan, with the executable that carries it out."""

    def __init__(self, spec: CallSpec, chosen: Plan) -> None:
        self.spec, self.plan = spec, chosen
        self._executable: Executable | None = None
        self._runs: dict[str, Run] = {}

    def prepare(self, inputs: Inputs) -> PreparedCall:
        return PreparedCall(self, (self._executable or self._build()).prepare(inputs), inputs.has_share)

    def run(self, inputs: Inputs) -> Result:
        return self.attend((self._executable or self._build()).prepare(inputs), inputs.has_share)

    def attend(self, prepared: Prepared, has_share: bool) -> Result:
        out, lse, backend, heads, order = prepared.attend()
        chosen, layout = self.plan, self.plan.layout
        if heads is not None and layout.units:
            measurement: Any = Measurement(heads, layout.units)
            exact_share = measurement if self.spec.max_error or has_share else layout.exact_share
            run = Run(self.spec.mode, chosen.mode, backend, chosen.reason, exact_share, measurement)
            return Result(out, lse, run, measurement, order)
        if backend not in self._runs:
            self._runs[backend] = Run(self.spec.mode, chosen.mode, backend, chosen.reason, layout.exact_share)
        return Result(out, lse, self._runs[backend])

    def executable(self) -> Executable:
        return self._executable or self._build()

    def _build(self) -> Executable:
        executable = BACKENDS[self.plan.backend].build(self.spec, self.plan)
        if selftest.check_once(self.spec, self.plan, executable):
            self._executable = executable
        return executable


class PreparedCall(NamedTuple):
    """A call that has all its scratch space. On the CUDA kernels, it no longer refers to K and V."""

    kernel: Kernel
    prepared: Prepared
    has_share: bool = False

    def attend(self) -> Result:
        return self.kernel.attend(self.prepared, self.has_share)


def run(spec: CallSpec, inputs: Inputs) -> Result:
    """Falls back on exact attention, and records what ran."""
    result = _first_that_works(spec, inputs, Kernel.run, may_refuse=False)
    assert not isinstance(result, Refusal)
    record(result.run)
    return result


def attempt(spec: CallSpec, inputs: Inputs) -> Result | Refusal:
    """Leaves the fallback to the caller, unless the call has a trained linear branch, which no other attention has."""
    return _first_that_works(spec, inputs, Kernel.run, may_refuse=not spec.feature_map)


def prepare(spec: CallSpec, inputs: Inputs) -> PreparedCall | Refusal:
    """As `attempt`, but on the CUDA kernels it stops before the output is allocated."""
    return _first_that_works(spec, inputs, _prepare_or_finish, may_refuse=not spec.feature_map)


def build(spec: CallSpec, inputs: Inputs) -> None:
    """Does now whatever only the first call of this spec would do."""
    _first_that_works(spec, inputs, lambda kernel, _: kernel.executable(), may_refuse=not spec.feature_map)


def resolve(spec: CallSpec, refused: str | None = None) -> Kernel | Refusal:
    """`refused` says why no quantised kernel can serve this call, and asks for the fallback."""
    return _resolve(spec, refused, os.environ.get(BACKEND_VARIABLE))


@functools.lru_cache(MAX_CACHED_KERNELS)
def _resolve(spec: CallSpec, refused: str | None, _forced_backend: str | None) -> Kernel | Refusal:
    machine = timed_machine(spec.device, spec, disable_kernel)
    chosen = plan_unquantised(spec, machine, refused) if refused else plan(spec, machine)
    return chosen if isinstance(chosen, Refusal) else Kernel(spec, chosen)


def forget_kernels() -> None:
    """Every spec is then planned and built again."""
    _resolve.cache_clear()


def disable_kernel(device: torch.device, backend: str, pv: PV | None, cause: str) -> None:
    """For the life of the process, or every call of every step would compile and fail again."""
    subject = f"the {backend} {pv.value} kernel was" if pv else f"the {backend} kernels were"
    reason = f"{subject} set aside: {cause}"
    disabled_kernels[device][backend, pv] = reason
    forget_kernels()
    logging.getLogger("attention_patch").warning("On %s, %s", card_of(device).name, reason)


def _prepare_or_finish(kernel: Kernel, inputs: Inputs) -> PreparedCall:
    """A pending call holds K and V until it is done, so it runs now, while a failure can still fall back."""
    call = kernel.prepare(inputs)
    if not isinstance(call.prepared, Pending):
        return call
    output = call.prepared.attend()
    return call._replace(prepared=call.prepared._replace(function=lambda _: output))


def _first_that_works(
    spec: CallSpec, inputs: Inputs, step: Callable[[Kernel, Inputs], T], may_refuse: bool
) -> T | Refusal:
    kernel, refused = resolve(spec), None
    while True:
        if isinstance(kernel, Refusal):
            if spec.requires_named_kernel:
                raise KernelError(f"mode {spec.mode} cannot run with strict on: {kernel.reason}")
            if may_refuse:
                return kernel
            refused = kernel.reason
        else:
            try:
                return step(kernel, inputs)
            except KernelError as error:
                if kernel.plan.mode == "dense" or kernel.plan.backend == TRAINED[-1].name:
                    # Nothing comes after plain torch.
                    raise
                disable_kernel(spec.device, kernel.plan.backend, kernel.plan.pv, str(error))
            except RuntimeError as error:
                # Memory may be free again at the next call, so this is not remembered.
                if not is_out_of_memory(error) or spec.requires_named_kernel or kernel.plan.pv is None:
                    raise
                recover_memory(error, inputs.q.device)
                kernel = Refusal("out of memory for the kernel's scratch space")
                continue
        kernel = resolve(spec, refused)
