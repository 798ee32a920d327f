"""The library's entry point: describe the call, plan it, run it, record what ran."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import blockwise, exact, reference
from .call import Call, check_choice, describe
from .cards import card_of
from .cuda import wgmma
from .errors import KernelError
from .plan import BACKENDS, Plan, Refusal, plan
from .record import Run, record

BACKEND_VARIABLE = "ATTENTION_PATCH_BACKEND"


@dataclass(frozen=True)
class Result:
    out: Tensor
    """(batch, heads, tokens, head_dim), whatever the caller's layout."""
    lse: Tensor | None
    run: Run


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mode: str = "auto",
    layout: str = "HND",
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: Sequence[int] = (128, 128),
    sparsity: float = 0.8,
    skipped: str = "summarize",
    regroup: bool = True,
    keep: Iterable[Sequence[int]] = (),
    return_lse: bool = False,
    strict: bool = False,
) -> Any:
    """softmax(q kᵀ · scale) v in q's layout and dtype; with `return_lse`, that and the rows' log-sum-exp.

    `layout` is "HND" (batch, heads, tokens, head_dim) or "NHD" (batch, tokens, heads, head_dim).
    `mode` is "auto", "dense", "sage2", "sage2++", "int8" or "sla". Only "sla" reads `sparsity` (the share of
    key blocks skipped), `skipped`, `regroup` and `keep`.

    Where the mode has no kernel, or would be no faster, exact attention runs and `last_run()` says why.
    With `strict`, the mode's kernel runs or KernelError names the cause.
    """
    call = describe(
        q,
        k,
        v,
        mode=mode,
        layout=layout,
        scale=scale,
        causal=causal,
        mask=mask,
        block_mask=block_mask,
        block_size=block_size,
        sparsity=sparsity,
        skipped=skipped,
        regroup=regroup,
        keep=keep,
        return_lse=return_lse,
        strict=strict,
    )
    result = attempt(call)
    if isinstance(result, Refusal):
        result = _execute(call, Plan("dense", reason=result.reason))
    record(result.run)
    out = result.out.transpose(1, 2) if layout == "NHD" else result.out
    return (out, result.lse) if return_lse else out


def attempt(call: Call) -> Result | Refusal:
    """Runs the call's plan. A refusal leaves the choice of fallback to the caller."""
    chosen = plan(call, card_of(call.q.device), forced_backend())
    if isinstance(chosen, Plan):
        try:
            return _execute(call, chosen)
        except (KernelError, torch.cuda.OutOfMemoryError) as error:
            if call.strict or chosen.backend is None:
                raise
            return Refusal(
                str(error) if isinstance(error, KernelError) else "out of memory for the kernel's scratch space"
            )
    if call.strict and call.mode != "auto":
        raise KernelError(f"mode {call.mode} cannot run with strict on: {chosen.reason}")
    return chosen


def forced_backend() -> str | None:
    name = os.environ.get(BACKEND_VARIABLE, "").strip().lower()
    if name:
        check_choice(BACKEND_VARIABLE, name, BACKENDS)
    return name or None


def _execute(call: Call, chosen: Plan) -> Result:
    lse, backend = None, chosen.backend
    if backend == "wgmma":
        out = wgmma.attend(call, chosen.mode)
    elif backend is None:
        out, lse, backend = exact.attend(call)
    elif chosen.mode == "dense":
        out, lse = blockwise.attend(call)
    else:
        out = reference.attend(call, chosen.mode)
    return Result(out, lse, Run(call.mode, chosen.mode, backend, chosen.reason))
