"""ComfyUI's attention hook: takes the host's calls to the library, and hands back those that it declines."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.call import Call
from ..kernels.describe import describe, describe_trained
from ..kernels.dispatch import Result, attempt, execute_unquantised
from ..kernels.machine import forced_backend
from ..kernels.plan import Refusal
from .model_pass import ModelPass, SelfAttention
from .schedule import Schedule, Steps
from .trained import BLOCK_SIZE, Trained

HOST_KERNEL = "ComfyUI's attention"
EARLIER_KERNEL = "the earlier attention node"
FULL_PRECISION = "the model asked for full precision"

Tally = Counter[tuple[str, str | None]]
"""Calls, by kernel and by the reason why that kernel is not simply the chosen mode's."""


@dataclass(frozen=True)
class Settings:
    mode: str
    sparsity: float
    skipped: str
    regroup: bool
    strict: bool


class _Current(threading.local):
    """With several cards, ComfyUI runs the model in a thread for each."""

    model_pass: ModelPass | None = None


current = _Current()


class Override:
    def __init__(
        self, settings: Settings, schedule: Schedule, model_sampling: Any, earlier: Callable[..., Tensor] | None
    ) -> None:
        self.settings, self.schedule = settings, schedule
        # A second Attention Patch replaces the first. Any other node's hook still gets the declined calls.
        self.earlier: Callable[..., Tensor] | None = earlier.earlier if isinstance(earlier, Override) else earlier
        self.begin(model_sampling)

    def begin(self, model_sampling: Any, trained: Trained | None = None) -> None:
        """Starts a sampler's run."""
        self.steps = Steps(self.schedule, model_sampling)
        self.trained = trained if self.settings.skipped == "auto" else None
        self.tally: Tally = Counter()
        self.exact_work: dict[tuple[str, str | None], float] = {}
        """For sla's rows of the tally: the sum of their calls' exact shares."""

    @torch.compiler.disable
    def __call__(
        self,
        func: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        head_views = (q, k, v) if skip_reshape else _split_heads(q, k, v, heads)
        wants_exact = attn_precision == torch.float32 or kwargs.get("low_precision_attention") is False
        result, why = self._attempt(*head_views, wants_exact, mask, kwargs)
        if isinstance(result, Result):
            row = result.run.kernel, "; ".join(filter(None, (why, result.run.reason))) or None
            self.tally[row] += 1
            if result.run.mode == "sla":
                self.exact_work[row] = self.exact_work.get(row, 0) + result.run.exact_share
            return result.out if skip_output_reshape else result.out.transpose(1, 2).flatten(2)

        self.tally[EARLIER_KERNEL if self.earlier else HOST_KERNEL, result.reason] += 1
        kwargs.update(
            mask=mask, attn_precision=attn_precision, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape
        )
        return self.earlier(func, q, k, v, heads, **kwargs) if self.earlier else func(q, k, v, heads, **kwargs)

    def _attempt(
        self, q: Tensor, k: Tensor, v: Tensor, wants_exact: bool, mask: Tensor | None, kwargs: dict[str, Any]
    ) -> tuple[Result | Refusal, str | None]:
        """With the reason why the call is not the one that the node's settings name."""
        settings = self.settings
        where = self._locate(q, k, kwargs.get("transformer_options") or {}) if settings.mode == "sla" else None
        options = {"scale": kwargs.get("scale"), "strict": settings.strict}
        options["mask"] = mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask
        options["keep"], why = (where.keep, None) if isinstance(where, SelfAttention) else ((), where)
        if self.trained and isinstance(where, SelfAttention):
            branch = self.trained.branch(where.block, q.device)
            call = describe_trained(q, k, v, branch, settings.sparsity, BLOCK_SIZE, **options)
            return execute_unquantised(call, FULL_PRECISION) if wants_exact else attempt(call), None

        if wants_exact and settings.mode != "dense":
            settings, why = replace(settings, mode="dense"), FULL_PRECISION
        call_or_refusal = _describe(q, k, v, replace(settings, sparsity=0) if why else settings, options)
        return attempt(call_or_refusal) if isinstance(call_or_refusal, Call) else call_or_refusal, why

    def _locate(self, q: Tensor, k: Tensor, options: dict[str, Any]) -> SelfAttention | str:
        where = (current.model_pass or ModelPass()).locate(q.shape[-2], k.shape[-2], options)
        if isinstance(where, str):
            return where
        return self.steps.why_dense(where, options, every_step=self.trained is not None) or where


def _describe(q: Tensor, k: Tensor, v: Tensor, settings: Settings, options: dict[str, Any]) -> Call | Refusal:
    if not (q.is_cuda and not torch.version.hip) and not (forced_backend() or settings.strict):
        # The host knows how to keep attention within memory on these devices.
        return Refusal(f"there is no {settings.mode} kernel without an NVIDIA card")
    skipped = settings.skipped.replace("auto", "summarize")
    try:
        return describe(
            q,
            k,
            v,
            mode=settings.mode,
            sparsity=settings.sparsity,
            skipped=skipped,
            regroup=settings.regroup,
            **options,
        )
    except (TypeError, ValueError) as error:
        # The host takes more than the library does, such as a broadcast batch.
        if settings.strict:
            raise
        return Refusal(str(error))


def _split_heads(q: Tensor, k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """With grouped queries, K and V have fewer heads of the same size."""
    head_dim = q.shape[-1] // heads
    q, k, v = (x.unflatten(-1, (x.shape[-1] // head_dim, head_dim)).transpose(1, 2) for x in (q, k, v))
    return q, k, v
