"""Measures every setting on a spread of a sampler's real attention calls, and lets the sampler go on as exact."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import dispatch
from ...kernels.backends.eager import chunked
from ...kernels.call.spec import Inputs
from ...kernels.call.validate import Options, validate, validate_trained
from ...kernels.dispatch import Result
from ...runtime.model_pass import UNLOCATED, ModelPass, Place, SelfAttention
from ...runtime.report.saving import steps_seconds
from ...runtime.report.stopwatch import Stopwatch
from ...runtime.request import Call
from ...runtime.run import Branches, SamplingRun
from ...runtime.schedule import EARLY_STEP
from ...runtime.settings import Settings
from ..hook.call import HOST_KERNEL, HookCall
from ..hook.hooked_pass import HookedPass
from ..hook.override import Override
from ..models.linear_branches import SPARSITY

SPREAD = 3
"""Steps, and blocks in each."""
SAMPLED_ROWS, TIMED_RUNS = 256, 3
NO_PATCH = "no patch"
CANDIDATES = {
    **{mode: Settings(mode) for mode in ("dense", "auto", "sage2", "sage2++", "int8")},
    **{f"sla {share}": Settings("sla", share) for share in (0.5, 0.7, 0.8, 0.9, 0.95)},
}
QKV = tuple[Tensor, Tensor, Tensor]


@dataclass
class Measurements:
    seconds: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    kernels: set[str] = field(default_factory=set)
    reasons: set[str] = field(default_factory=set)


class Workload(NamedTuple):
    """Of the whole run."""

    calls: float
    """Of self-attention, on each card."""
    other_seconds: float
    """What the steps took beside those."""


def spread(count: int) -> set[int]:
    """The middles of equal parts."""
    return {(2 * part + 1) * count // (2 * SPREAD) for part in range(SPREAD)}


class Profiler(Override):
    def __init__(self, model: Any, is_trained: bool, earlier: Any, check_in: Callable[[], None]) -> None:
        """`check_in` is called between measurements, and may raise."""
        self._sampled_as = f"sla {SPARSITY}" if is_trained else "dense"
        settings = CANDIDATES[self._sampled_as]
        super().__init__(settings, model.get_model_object("model_sampling"), model.load_device, earlier)
        self.measurements: defaultdict[str, Measurements] = defaultdict(Measurements)
        self.places: set[tuple[int, int]] = set()
        """The steps and blocks that were measured."""
        self.calls = 0
        """Of the kind that is measured, in the whole run."""
        self._measuring: list[Stopwatch] = []
        self._check_in = check_in
        self._unlocated: tuple[ModelPass | None, int] = None, 0

    def attend(self, model_pass: HookedPass, call: HookCall) -> Tensor:
        place = self.locate(model_pass, call)
        self.calls += isinstance(place, SelfAttention) or place == UNLOCATED
        if not model_pass.nan_tracer and (step_and_block := self._to_measure(model_pass, call.options, place)):
            self.places.add(step_and_block)
            # Declined calls count as ComfyUI's own, whatever other node would get them.
            plain = HookCall(call.func, None, call.given, call.heads, call.keywords)
            plain.wants_exact, plain.own_memory = call.wants_exact, None
            self._measuring.append(stopwatch := Stopwatch(call.q.device))
            stopwatch.start()
            with call.lasting():
                self._measure(model_pass.blocks, plain, place)
            stopwatch.stop()
            del plain
        return self.run.attend(model_pass, call, place)

    def workload(self) -> Workload:
        calls = self.calls / max(len(self.run.stats.parallel_cards), 1)
        steps = steps_seconds(self.run) - sum(stopwatch.seconds() for stopwatch in self._measuring)
        return Workload(calls, max(steps - calls * statistics.fmean(self.measurements[self._sampled_as].seconds), 0))

    def _to_measure(self, model_pass: HookedPass, options: dict[str, Any], place: Place) -> tuple[int, int] | None:
        """The call's step and block, if it is to be measured. Of several cards, only the first is."""
        if options.get("multigpu_thread_device", self.run.device) != self.run.device:
            return None
        if isinstance(place, SelfAttention):
            block = place.block
        elif place == UNLOCATED:
            calls = self._unlocated[1] if self._unlocated[0] is model_pass else 0
            self._unlocated = model_pass, calls + 1
            known = model_pass.locator.block(options)
            block = calls if known is None else known
        else:
            return None
        step, steps = model_pass.step.number, len(options["sample_sigmas"]) - 1
        is_wanted = block in spread(model_pass.blocks or SPREAD) and step in spread(steps)
        return (step, block) if is_wanted and (step, block) not in self.places else None

    def _measure(self, blocks: int, call: HookCall, place: Place) -> None:
        q, branches = call.q, self.run.branches
        rows = torch.linspace(0, q.shape[2] - 1, min(SAMPLED_ROWS, q.shape[2]), device=q.device).long()
        if branches and isinstance(place, SelfAttention):
            exact = _trained_rows((q, call.k, call.v), rows, branches, place)
        else:
            exact = _exact_rows(call, rows)
        sigma, sigmas = float(call.options["sigmas"].max()), call.options["sample_sigmas"].tolist()
        self._time(NO_PATCH, call, call.unpatched, rows, exact).kernels.add(HOST_KERNEL)
        for name, settings in CANDIDATES.items():
            # The run that a patch with this setting would make, at this step.
            run = SamplingRun(settings, self.run.device, self.model_sampling.percent_to_sigma, branches)
            attend = functools.partial(run.attend, ModelPass(run, run.step(sigma, sigmas), blocks), call, place)
            measured = self._time(name, call, attend, rows, exact)
            measured.kernels.update(kernel for kernel, _ in run.stats.calls)
            # A dense early step is part of the setting, and no fallback.
            reasons = ((reason or "").removeprefix(EARLY_STEP).removeprefix("; ") for _, reason in run.stats.calls)
            measured.reasons.update(filter(None, reasons))

    def _time(
        self, name: str, call: HookCall, attend: Callable[[], Tensor], rows: Tensor, exact: Tensor
    ) -> Measurements:
        self._check_in()
        measured = self.measurements[name]
        # One output at a time, and only its sampled rows are kept. This first run also compiles the kernel.
        if call.keywords.get("skip_output_reshape"):
            sampled = attend()[:, :, rows]
        else:
            sampled = attend()[:, rows].unflatten(2, (call.heads, -1)).transpose(1, 2)
        measured.errors.append(mean_head_error(sampled.float(), exact))
        stopwatches = [Stopwatch(rows.device) for _ in range(TIMED_RUNS if rows.is_cuda else 1)]
        for stopwatch in stopwatches:
            stopwatch.start()
            attend()
            stopwatch.stop()
        measured.seconds.append(statistics.median(stopwatch.seconds() for stopwatch in stopwatches))
        return measured


def mean_head_error(out: Tensor, exact: Tensor) -> float:
    """The measure of `measured_error` and `max_error`, in which a head with small values counts as much as any."""
    errors = (out - exact).norm(dim=(2, 3))
    return float((errors / exact.norm(dim=(2, 3))).where(errors != 0, 0).mean())


def _each_head(qkv: QKV) -> Iterator[QKV]:
    q, k, v = qkv
    for head in range(q.shape[1]):
        key_head = head * k.shape[1] // q.shape[1]
        yield q[:, head, None], k[:, key_head, None], v[:, key_head, None]


def _exact_rows(call: Call, rows: Tensor) -> Tensor:
    """In fp32, a head at a time."""
    qkv = call.q, call.k, call.v
    spec, whole = validate(*qkv, Options(scale=call.scale), call.mask)
    parts = []
    for head, (q, k, v) in enumerate(_each_head(qkv)):
        mask = None
        if whole.mask is not None:
            mask = whole.mask.expand(-1, *whole.q.shape[1:3], -1)[:, head, None]
            mask = mask[:, :, rows if mask.stride(2) else slice(1)]
        inputs = Inputs(q[:, :, rows].float(), k, v, mask)
        parts.append(chunked.attend(spec.describing(inputs), inputs).out)
    return torch.cat(parts, 1)


def _trained_rows(qkv: QKV, rows: Tensor, branches: Branches, where: SelfAttention) -> Tensor:
    """For a model trained with SLA, exact means its own formula with nothing quantised."""
    branch = branches.branch(where.block, qkv[0].device)
    options = Options(sparsity=SPARSITY, block_size=branches.block_size, keep=where.keep, unquantised=qkv[0].dtype)
    parts = []
    for head in _each_head(qkv):
        result = dispatch.attempt(*validate_trained(*head, branch, options))
        assert isinstance(result, Result)
        parts.append(result.out[:, :, rows].float())
    return torch.cat(parts, 1)
