"""One sampling run. A host makes one, says where each pass lies in the schedule, and hands it the attention calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.call.linear_branch import LinearBranch
from ..kernels.dispatch import PreparedCall, Result
from ..kernels.errors import KernelError
from ..kernels.planner.machine import machine_of
from ..kernels.planner.plan import Refusal, gathers_units
from .forecast.forecaster import Forecaster
from .forecast.shares import Shares
from .head_shares import HeadShares
from .model_pass import OTHER_ATTENTION, ModelPass, Place, SelfAttention
from .report import unpatched
from .report.call_stats import CallStats, Ticket
from .request import Call, Outcome, Request, request_for
from .schedule import DENSE_BLOCK, OUTSIDE_SCHEDULE, Schedule, Step
from .settings import Settings
from .token_orders import Key, TokenOrders

CEILINGS = 16
"""The library plans a call and sizes its scratch space for a ceiling of the share, which is one of this many."""

Receipt = tuple[Ticket, str | None, Key | None, Hashable]
"""What is left of a submitted call: its ticket, its `why`, and the keys for keeping its order and its errors."""


class Branches(Protocol):
    """The linear branches of a model that was trained with SLA."""

    file_name: str
    block_size: tuple[int, int]

    def branch(self, block: int, device: torch.device) -> LinearBranch: ...


class SamplingRun:
    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        to_sigma: Callable[[float], float],
        branches: Branches | None = None,
        host: str = "ComfyUI",
    ) -> None:
        """`to_sigma` gives the noise level at a share of the whole schedule."""
        self.settings, self.device, self.host = settings, device, host
        self.branches = branches if settings.skipped == "auto" else None
        # Models were trained against plain top-k and SLA's formula, at one sparsity.
        is_default_sla = settings.gathers_units and not self.branches
        self.schedule = Schedule(settings, to_sigma, falls=is_default_sla)
        self.gathers_units = is_default_sla and gathers_units(machine_of(device))
        """Only such kernels keep token orders, measure their error, and take the share as data."""
        # Nobody asked for the default bound, so it must not cost the other recipes their sparsity, or bring a warning.
        if not self.gathers_units and settings.max_error == Settings.max_error:
            self.settings = replace(settings, max_error=0.0)
        self.orders = TokenOrders()
        self._difficulties: dict[Hashable, dict[Hashable, Tensor]] = {}
        self.forecaster: Forecaster | None = None
        self.stats = CallStats()
        self.measures_speed_up = False
        self.wants_sparse = False
        """Whether the schedule has asked for any sparse call."""
        self.warnings: list[str] = []
        self.not_finite: str | None = None
        """One of `nan_trace.CAUSES`."""
        self.seconds = 0.0

    def start_forecast(
        self, sigmas: Sequence[float], flow_sigmas: Sequence[float], breaks: Collection[int] = ()
    ) -> Forecaster:
        """`sigmas` are those that `step` gets, and `flow_sigmas` the same as a flow model would have them."""
        self.forecaster = Forecaster(self.settings.forecast, flow_sigmas, breaks)
        if self.gathers_units and self.forecaster.is_active:
            steps = (self.schedule.at(sigma, sigmas) for sigma in sigmas[:-1])
            self.forecaster.shares = Shares(
                {x.number: 1 - x.sparsity for x in steps if x.why_dense != OUTSIDE_SCHEDULE}
            )
        return self.forecaster

    def step(self, sigma: float | None = None, sigmas: Sequence[float] = ()) -> Step:
        """`sigmas` are those of the sampler's own steps, and the one at which it ends."""
        step = Step(self.settings.sparsity) if sigma is None else self.schedule.at(sigma, sigmas)
        if self.forecaster and self.forecaster.shares and (share := self.forecaster.shares.share):
            return step._replace(sparsity=1 - share)
        # A model that was trained with SLA is sparse at every step.
        return step._replace(sparsity=self.settings.sparsity, why_dense=None) if self.branches else step

    def head_shares(self, step: Step, model: Hashable) -> HeadShares:
        """For a pass that begins. `model` tells apart the run's models and cards."""
        return HeadShares(self._difficulties.setdefault(model, {}), 1 - step.sparsity, self.settings.max_error)

    def attend(self, model_pass: ModelPass, call: Call, place: Place | None) -> Tensor:
        """Only `sla` reads `place`."""
        tracer = model_pass.nan_tracer
        stats = tracer.stats if tracer else self.stats
        outcome, receipt = self._submit(model_pass, call, place, stats)
        if isinstance(outcome, Refusal):
            out = call.fall_back()
            stats.count(receipt[0], (call.fallback, outcome.reason))
        else:
            call.release()
            out = self._finish(model_pass, call, outcome, receipt, stats)
        if tracer:
            with call.lasting():
                tracer.check(call.q, call.k, call.v, out)
        return out

    def _submit(
        self, model_pass: ModelPass, call: Call, place: Place | None, stats: CallStats
    ) -> tuple[Outcome, Receipt]:
        settings = self.settings
        if call.refusal:
            if settings.strict and settings.mode != "auto":
                raise KernelError(f"mode {settings.mode} cannot run with strict on: {call.refusal.reason}")
            self._why_dense(model_pass, call.refusal.reason)
            return call.refusal, (stats.start(call.refusal, self.device), None, None, None)
        q, k = call.q, call.k
        why = self._why_dense(model_pass, place) if settings.mode == "sla" else None
        video = place if settings.mode == "sla" and isinstance(place, SelfAttention) and not why else None
        device, keep = q.device, video.keep if video else None
        key = (
            device,
            q.shape,
            k.shape,
            why,
            keep,
            call.scale,
            call.causal,
            call.wants_exact,
            call.frees_keys and q.dtype,
        )
        request = model_pass.requests.get(key) if call.mask is None else None
        if request is None:
            request = self._request(model_pass.step, call, why, video)
            if call.mask is None and not self.branches:
                model_pass.requests[key] = request
        sparsity = model_pass.step.sparsity if request.options.sparsity else 0.0
        share = order_key = order = heads_key = head_shares = None
        if video and sparsity and self.gathers_units:
            share = 1 - sparsity
            # Only an order that the queries share with the keys can be used again.
            if model_pass.orders and request.options.keeps_queries:
                order_key, order = model_pass.orders.find(video, k)
            if model_pass.head_shares:
                heads_key = device, video.block, video.call, q.shape[1]
                with call.lasting():
                    head_shares = model_pass.head_shares.of(heads_key, len(q), k.shape[2])
        kind = request.kind, sparsity, order is None
        # Only once a kernel has taken such a call, and before this one frees K and V.
        row = stats.uncompared_row(kind) if self.measures_speed_up and stats is self.stats else None
        if row and row[0] != call.fallback:
            with call.lasting():
                stats.compare(kind, unpatched.stopwatches_for(call))
        ticket = stats.start(kind, device)
        return request.submit(call, order, share, head_shares), (ticket, request.why, order_key, heads_key)

    def _finish(
        self, model_pass: ModelPass, call: Call, outcome: Result | PreparedCall, receipt: Receipt, stats: CallStats
    ) -> Tensor:
        ticket, why, order_key, heads_key = receipt
        out, _, ran, measurement, order = outcome.attend() if isinstance(outcome, PreparedCall) else outcome
        reason = f"{why}; {ran.reason}" if why and ran.reason else why or ran.reason
        # With a measurement, reading `exact_share` could wait for the device.
        work = measurement or (ran.exact_share if ran.mode == "sla" else None)
        if call.own_memory and measurement:
            # These outlive the block. `heads` and `order` are freed only after the pause, where the host sees it.
            heads = measurement.heads
            with call.own_memory():
                measurement.heads = heads.clone()
                if order_key and order is not None and model_pass.orders:
                    model_pass.orders.offer(order_key, order.clone())
        elif order_key and order is not None and model_pass.orders:
            model_pass.orders.offer(order_key, order)
        if measurement and model_pass.head_shares:
            model_pass.head_shares.note(heads_key, measurement.heads)
        planned_share = 1 - model_pass.step.sparsity if self.settings.max_error else None
        stats.count(ticket, (ran.kernel, reason), work, planned_share)
        return call.as_result(out)

    def _request(self, step: Step, call: Call, why: str | None, video: SelfAttention | None) -> Request:
        if not video:
            return request_for(call, self.settings, why, 0.0, (), None)
        # The ceiling must not be 1, which would make the call dense.
        ceiling = math.floor(step.sparsity * CEILINGS) / CEILINGS if self.gathers_units else None
        if not self.branches:
            return request_for(call, self.settings, None, ceiling or step.sparsity, video.keep, None)
        with call.lasting():
            branch = self.branches.branch(video.block, call.q.device)
        return request_for(call, self.settings, None, step.sparsity, video.keep, branch, self.branches.block_size)

    def _why_dense(self, model_pass: ModelPass, place: Place | None) -> str | None:
        """Also notes whether the schedule wanted the call sparse, which `strict` must know."""
        step, settings, blocks = model_pass.step, self.settings, model_pass.blocks
        if not isinstance(place, SelfAttention):
            # A call that could not be located may be the video's, in any block.
            if not self.wants_sparse and step.sparsity and place not in OTHER_ATTENTION:
                self.wants_sparse = not all(settings.keeps_dense(block, blocks) for block in range(blocks or 1))
            return place
        if settings.dense_blocks and step.why_dense != OUTSIDE_SCHEDULE and settings.keeps_dense(place.block, blocks):
            return DENSE_BLOCK
        if step.sparsity:
            self.wants_sparse = True
        return step.why_dense
