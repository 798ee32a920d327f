"""ComfyUI's attention hook: takes the host's calls to the library, and hands back those that it declines."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ..kernels.call import Call
from ..kernels.describe import describe, describe_trained
from ..kernels.dispatch import Deferred, Result, attempt, execute_unquantised
from ..kernels.machine import forced_backend
from ..kernels.plan import Refusal
from .finite import Inquest
from .host_call import HostCall
from .model_pass import ModelPass, SelfAttention
from .report import SamplerRun
from .schedule import Schedule, Steps
from .tally import Stopwatch, Tally
from .trained import BLOCK_SIZE, Trained

HOST_KERNEL = "ComfyUI's attention"
EARLIER_KERNEL = "the earlier attention node"
FULL_PRECISION = "the model asked for full precision"

Outcome = tuple[Result | Deferred | Refusal, str | None]
"""With the reason why the call is not the one that the node's settings name."""


@dataclass(frozen=True)
class Settings:
    mode: str
    sparsity: float
    skipped: str
    regroup: bool
    strict: bool


class Container(Protocol):
    """From ComfyUI 0.33 on, a model may hand over its only reference to a tensor in one of these."""

    def peek(self) -> Tensor: ...
    def take(self) -> Tensor: ...


class _Current(threading.local):
    """With several cards, ComfyUI runs the model in a thread for each."""

    model_pass: ModelPass | None = None
    inquest: Inquest | None = None


current = _Current()


class Override:
    def __init__(
        self, settings: Settings, schedule: Schedule, model_sampling: Any, earlier: Callable[..., Tensor] | None
    ) -> None:
        self.settings, self.schedule = settings, schedule
        # A second Attention Patch replaces the first. Any other node's hook still gets the declined calls.
        self.earlier: Callable[..., Tensor] | None = earlier.earlier if isinstance(earlier, Override) else earlier
        self.runs: dict[str | None, SamplerRun] = {}
        """Each sampler node's latest, oldest first."""
        self.begin(model_sampling)

    def begin(self, model_sampling: Any, trained: Trained | None = None) -> SamplerRun:
        """Starts a sampler's run."""
        self.steps = Steps(self.schedule, model_sampling)
        self.trained = trained if self.settings.skipped == "auto" else None
        self.run = SamplerRun()
        return self.run

    @property
    def tally(self) -> Tally:
        return self.run.tally

    @torch.compiler.disable
    def __call__(
        self, func: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        host, stopwatch = HostCall.of(*args, **kwargs), Stopwatch(q.device)
        result, why = self.decide(func, q, k, v, host)
        if isinstance(result, Refusal):
            out = self._decline(func, (q, k, v), host, result, stopwatch)
        else:
            out = self._finish(result, why, host, stopwatch)
        if current.inquest:
            current.inquest.examine(q, k, v, out)
        return out

    @torch.compiler.disable
    def container_function(self, q: Container, k: Container, v: Container, *args: Any, **kwargs: Any) -> Tensor:
        """Lets go of K and V once they are quantised, so that the output can take their place."""
        if current.inquest:
            return self(_host_attention, q.take(), k.take(), v.take(), *args, **kwargs)
        host, stopwatch = HostCall.of(*args, **kwargs), Stopwatch(q.peek().device)
        # Views of one fused buffer free nothing while Q lives, and a fallback could no longer have them.
        frees = not {_storage(k), _storage(v)} <= {_storage(q)}
        result, why = self.decide(_host_attention, q.peek(), k.peek(), v.peek(), host, defer=frees)
        if not isinstance(result, Refusal):
            q.take(), k.take(), v.take()
            return self._finish(result, why, host, stopwatch)
        if hasattr(self.earlier, "container_function"):
            out = self.earlier.container_function(q, k, v, host.heads, **host.keywords)  # type: ignore[union-attr]
            self.tally.count((EARLIER_KERNEL, result.reason), stopwatch)
            return out
        return self._decline(_host_attention, (q.take(), k.take(), v.take()), host, result, stopwatch)

    def decide(
        self, func: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, host: HostCall, defer: bool = False
    ) -> Outcome:
        q, k, v = host.split_heads(q, k, v)
        where = self.locate(q, k, host) if self.settings.mode == "sla" else None
        if isinstance(where, SelfAttention):
            where = self.steps.why_dense(where, host.options, every_step=self.trained is not None) or where
        return self.attempt(q, k, v, host, self.settings, where, defer)

    def locate(self, q: Tensor, k: Tensor, host: HostCall) -> SelfAttention | str:
        return (current.model_pass or ModelPass()).locate(q.shape[-2], k.shape[-2], host.options)

    def attempt(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        host: HostCall,
        settings: Settings,
        where: SelfAttention | str | None,
        defer: bool = False,
    ) -> Outcome:
        """`where` places a call that may be sparse, or says why sla must be dense. In other modes it is None."""
        keep, why = (where.keep, None) if isinstance(where, SelfAttention) else ((), where)
        options = {"scale": host.keywords.get("scale"), "mask": host.mask, "keep": keep, "strict": settings.strict}
        if self.trained and isinstance(where, SelfAttention):
            branch = self.trained.branch(where.block, q.device)
            call = describe_trained(q, k, v, branch, settings.sparsity, BLOCK_SIZE, **options)
            return execute_unquantised(call, FULL_PRECISION) if host.wants_exact else attempt(call, defer), None

        if host.wants_exact and settings.mode != "dense":
            settings, why = replace(settings, mode="dense"), FULL_PRECISION
        described = _describe(q, k, v, replace(settings, sparsity=0) if why else settings, options)
        return attempt(described, defer) if isinstance(described, Call) else described, why

    def _finish(self, result: Result | Deferred, why: str | None, host: HostCall, stopwatch: Stopwatch) -> Tensor:
        out, run = result.out if isinstance(result, Result) else result.finish(), result.run
        row = run.kernel, "; ".join(filter(None, (why, run.reason))) or None
        self.tally.count(row, stopwatch, run.exact_share if run.mode == "sla" else None)
        return host.merge_heads(out)

    def _decline(
        self, func: Callable[..., Tensor], qkv: tuple[Tensor, ...], host: HostCall, why: Refusal, stopwatch: Stopwatch
    ) -> Tensor:
        arguments = (*qkv, host.heads)
        out = self.earlier(func, *arguments, **host.keywords) if self.earlier else func(*arguments, **host.keywords)
        self.tally.count((EARLIER_KERNEL if self.earlier else HOST_KERNEL, why.reason), stopwatch)
        return out


def _describe(q: Tensor, k: Tensor, v: Tensor, settings: Settings, options: dict[str, Any]) -> Call | Refusal:
    if not (q.is_cuda and not torch.version.hip) and not (forced_backend() or settings.strict):
        # The host knows how to keep attention within memory on these devices.
        return Refusal(f"there is no {settings.mode} kernel without an NVIDIA card")
    options = options | {"sparsity": settings.sparsity, "skipped": settings.skipped.replace("auto", "summarize")}
    try:
        return describe(q, k, v, mode=settings.mode, regroup=settings.regroup, **options)
    except (TypeError, ValueError) as error:
        # The host takes more than the library does, such as a broadcast batch.
        if settings.strict:
            raise
        return Refusal(str(error))


def _storage(container: Container) -> int:
    return container.peek().untyped_storage().data_ptr()


def _host_attention(*args: Any, **kwargs: Any) -> Tensor:
    """The container protocol does not pass it. The keywords tell it that it is already inside the hook."""
    from comfy.ldm.modules import attention

    chosen = attention.optimized_attention if kwargs.get("mask") is None else attention.optimized_attention_masked
    return chosen(*args, **kwargs)
