"""ComfyUI's attention hook: takes the host's calls to the library, and hands back those that it declines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.describe import describe
from ..kernels.dispatch import Result, attempt
from ..kernels.machine import forced_backend
from ..kernels.plan import Refusal
from .schedule import Schedule, Steps

HOST_KERNEL = "ComfyUI's attention"
EARLIER_KERNEL = "the earlier attention node"

Tally = Counter[tuple[str, str | None]]
"""Calls, by kernel and by the reason why that kernel is not simply the chosen mode's."""


@dataclass(frozen=True)
class Settings:
    mode: str
    sparsity: float
    skipped: str
    regroup: bool
    strict: bool


class Override:
    def __init__(
        self, settings: Settings, schedule: Schedule, model_sampling: Any, earlier: Callable[..., Tensor] | None
    ) -> None:
        self.settings, self.schedule = settings, schedule
        # A second Attention Patch replaces the first. Any other node's hook still gets the declined calls.
        self.earlier: Callable[..., Tensor] | None = earlier.earlier if isinstance(earlier, Override) else earlier
        self.begin(model_sampling)

    def begin(self, model_sampling: Any) -> None:
        """Starts a sampler's run."""
        self.steps = Steps(self.schedule, model_sampling)
        self.tally: Tally = Counter()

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
        settings, why = self._settings_for(*head_views[:2], wants_exact, kwargs.get("transformer_options") or {})
        result = self._attempt(*head_views, settings, mask, kwargs.get("scale"))
        if isinstance(result, Result):
            self.tally[result.run.kernel, "; ".join(filter(None, (why, result.run.reason))) or None] += 1
            return result.out if skip_output_reshape else result.out.transpose(1, 2).flatten(2)

        self.tally[EARLIER_KERNEL if self.earlier else HOST_KERNEL, result.reason] += 1
        kwargs.update(
            mask=mask, attn_precision=attn_precision, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape
        )
        return self.earlier(func, q, k, v, heads, **kwargs) if self.earlier else func(q, k, v, heads, **kwargs)

    def _settings_for(
        self, q: Tensor, k: Tensor, wants_exact: bool, options: dict[str, Any]
    ) -> tuple[Settings, str | None]:
        mode = self.settings.mode
        if wants_exact and mode != "dense":
            return replace(self.settings, mode="dense"), "the model asked for full precision"
        if mode == "sla" and (why := self.steps.why_dense(q.shape[-2], k.shape[-2], options)):
            return replace(self.settings, sparsity=0), why
        return self.settings, None

    def _attempt(
        self, q: Tensor, k: Tensor, v: Tensor, settings: Settings, mask: Tensor | None, scale: float | None
    ) -> Result | Refusal:
        if not (q.is_cuda and not torch.version.hip) and not (forced_backend() or settings.strict):
            # The host knows how to keep attention within memory on these devices.
            return Refusal(f"there is no {settings.mode} kernel without an NVIDIA card")
        try:
            call = describe(
                q,
                k,
                v,
                mode=settings.mode,
                scale=scale,
                mask=mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask,
                sparsity=settings.sparsity,
                skipped=settings.skipped,
                regroup=settings.regroup,
                strict=settings.strict,
            )
        except (TypeError, ValueError) as error:
            # The host takes more than the library does, such as a broadcast batch.
            if settings.strict:
                raise
            return Refusal(str(error))
        return attempt(call)


def _split_heads(q: Tensor, k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """With grouped queries, K and V have fewer heads of the same size."""
    head_dim = q.shape[-1] // heads
    q, k, v = (x.unflatten(-1, (x.shape[-1] // head_dim, head_dim)).transpose(1, 2) for x in (q, k, v))
    return q, k, v
