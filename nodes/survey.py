"""Measures every setting on a spread of a sampler's real attention calls, and lets the sampler go on as exact."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..kernels import blockwise, trainable
from ..kernels.describe import describe, describe_trained
from ..kernels.dispatch import Result
from .host_call import HostCall
from .model_pass import UNLOCATED, SelfAttention
from .override import HOST_KERNEL, Outcome, Override, Settings, current
from .schedule import Schedule
from .tally import Stopwatch
from .trained import BLOCK_SIZE, SPARSITY

SPREAD = 3
"""Steps, and blocks in each."""
SAMPLED_ROWS, TIMED_RUNS = 256, 3
NO_PATCH = "no patch"
CANDIDATES = {
    **{mode: Settings(mode, 0, "auto", True, False) for mode in ("dense", "auto", "sage2", "sage2++", "int8")},
    **{f"sla {share}": Settings("sla", share, "auto", True, False) for share in (0.5, 0.7, 0.8, 0.9, 0.95)},
}


@dataclass
class Findings:
    seconds: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    kernels: set[str] = field(default_factory=set)
    reasons: set[str] = field(default_factory=set)


def spread(count: int) -> set[int]:
    """The middles of equal parts."""
    return {(2 * part + 1) * count // (2 * SPREAD) for part in range(SPREAD)}


class Survey(Override):
    def __init__(self, is_trained: bool, model_sampling: Any, earlier: Any, check_in: Callable[[], None]) -> None:
        """`check_in` is called between measurements, and raises to interrupt them."""
        settings = CANDIDATES[f"sla {SPARSITY}"] if is_trained else CANDIDATES["dense"]
        super().__init__(settings, Schedule(0, 1, ()), model_sampling, earlier)
        self.findings: defaultdict[str, Findings] = defaultdict(Findings)
        self.places: set[tuple[int, int]] = set()
        """The steps and blocks that were measured."""
        self._check_in, self._unlocated = check_in, (current.model_pass, 0)

    def decide(
        self, func: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, host: HostCall, defer: bool = False
    ) -> Outcome:
        heads = host.split_heads(q, k, v)
        where = self.locate(*heads[:2], host)
        if not current.inquest and (place := self._place(where, host)):
            self.places.add(place)
            self._measure(lambda: func(q, k, v, host.heads, **host.keywords), heads, host, where)
        return self.attempt(*heads, host, self.settings, where if self.trained else None)

    def _place(self, where: SelfAttention | str, host: HostCall) -> tuple[int, int] | None:
        """None unless this call is to be measured."""
        if isinstance(where, SelfAttention):
            block, blocks = where.block, where.blocks
        elif where == UNLOCATED and current.model_pass:
            block = self._unlocated[1] if self._unlocated[0] is current.model_pass else 0
            blocks, self._unlocated = current.model_pass.blocks, (current.model_pass, block + 1)
        else:
            return None
        if block not in spread(blocks or SPREAD):
            return None
        sigmas = host.options["sample_sigmas"][:-1]
        step = int((sigmas - host.options["sigmas"].max()).abs().argmin())
        return (step, block) if step in spread(len(sigmas)) and (step, block) not in self.places else None

    def _measure(
        self,
        unpatched: Callable[[], Tensor],
        heads: tuple[Tensor, Tensor, Tensor],
        host: HostCall,
        where: SelfAttention | str,
    ) -> None:
        q = heads[0]
        rows = torch.linspace(0, q.shape[2] - 1, min(SAMPLED_ROWS, q.shape[2]), device=q.device).long()
        exact = self._exact_rows(*heads, rows, host, where)

        def run(name: str) -> Tensor:
            findings = self.findings[name]
            if settings := CANDIDATES.get(name):
                result, why = self.attempt(*heads, host, settings, where if settings.mode == "sla" else None)
                findings.reasons |= set(filter(None, (why, getattr(result, "run", result).reason)))  # type: ignore[union-attr]
                if isinstance(result, Result):
                    findings.kernels.add(result.run.kernel)
                    return result.out
            findings.kernels.add(HOST_KERNEL)
            out = unpatched()
            return out if host.keywords["skip_output_reshape"] else out.unflatten(2, (host.heads, -1)).transpose(1, 2)

        for name in (NO_PATCH, *CANDIDATES):
            self._check_in()
            # One output at a time, and only its sampled rows are kept. This first run also compiles the kernel.
            self.findings[name].errors.append(float((run(name)[:, :, rows].float() - exact).norm() / exact.norm()))
            stopwatches = []
            for _ in range(TIMED_RUNS if q.is_cuda else 1):
                stopwatches.append(Stopwatch(q.device))
                run(name)
                stopwatches[-1].click()
            self.findings[name].seconds.append(statistics.median(watch.seconds() for watch in stopwatches))

    def _exact_rows(
        self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, host: HostCall, where: SelfAttention | str
    ) -> Tensor:
        """In fp32, a head at a time. For a model trained with SLA, exact means its own formula."""
        whole, parts = describe(q, k, v, mask=host.mask, scale=host.keywords.get("scale")), []
        for head in range(q.shape[1]):
            key_head = head * k.shape[1] // q.shape[1]
            own_q, own_k, own_v = q[:, head, None], k[:, key_head, None], v[:, key_head, None]
            if self.trained and isinstance(where, SelfAttention):
                branch = self.trained.branch(where.block, q.device)
                call = describe_trained(own_q, own_k, own_v, branch, SPARSITY, BLOCK_SIZE, keep=where.keep)
                parts.append(trainable.attend(call)[0][:, :, rows].float())
            else:
                mask = None if whole.mask is None else whole.mask.expand(-1, *q.shape[1:3], -1)[:, head, None]
                mask = mask if mask is None else mask[:, :, rows if mask.stride(2) else slice(1)]
                parts.append(
                    blockwise.attend(replace(whole, q=own_q[:, :, rows].float(), k=own_k, v=own_v, mask=mask))[0]
                )
        return torch.cat(parts, 1)
