"""Checks each kernel against exact attention the first time that it is used on a card.

Most cards have never run these kernels before a user's does, and a wrong one would give a plausible video.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import blockwise
from .blocks import ceil_div
from .call import TILE, Call, Sequences
from .errors import KernelError
from .linear import LinearBranch
from .plan import Plan

MAX_ERROR = 0.07
"""Twice what the least exact kernel gives here."""
QUERIES, KEYS = 333, 750


@dataclass(frozen=True)
class Trial:
    """All that decides which compiled code a call runs."""

    device: torch.device
    plan: Plan
    dtype: torch.dtype
    width: int
    skipped: str | None = None
    causal: bool = False
    mask: bool = False
    block_mask: bool = False
    sequences: bool = False
    block_size: tuple[int, int] = (TILE, TILE)
    regroup: bool = False
    feature_map: str | None = None


Kernel = Callable[[Call, Plan], tuple[Tensor, Tensor | None]]
passed: dict[Trial, float] = {}


def check_once(call: Call, chosen: Plan, kernel: Kernel) -> None:
    """Raises KernelError if the kernel is wrong."""
    routed = chosen.mode == "sla" or call.block_mask is not None
    trial = Trial(
        call.q.device,
        replace(chosen, reason=None),
        call.q.dtype,
        call.width,
        call.skipped if chosen.mode == "sla" else None,
        call.causal,
        call.mask is not None,
        call.block_mask is not None,
        call.sequences is not None,
        (call.route_queries, call.tile_keys) if routed else (TILE, TILE),
        chosen.mode == "sla" and call.regroup,
        call.linear.feature_map if call.linear else None,
    )
    # Reading the result would break a graph's capture, so the test then waits for a later call.
    if trial not in passed and chosen.backend != "reference" and not torch.cuda.is_current_stream_capturing():
        passed[trial] = error_of(trial, kernel)


def error_of(trial: Trial, kernel: Kernel) -> float:
    call = _example(trial)
    out, _ = kernel(call, trial.plan)
    exact = blockwise.attend(replace(call, mode="dense"))[0].float()
    if call.linear:
        exact += call.linear.attend(call.q, call.k, call.v)
    error = float((out.float() - exact).norm() / exact.norm())
    if not error <= MAX_ERROR:
        raise KernelError(f"it failed its self-test, with an error of {error:.3f} against exact attention")
    return error


def _example(trial: Trial) -> Call:
    # Its own generator, so that the caller's seeds give the same video with and without the test.
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    q, k, v = (normal(1, 2, tokens, trial.width) for tokens in (QUERIES, KEYS, KEYS))
    if trial.skipped:
        # Each query block attends almost only to its own two key tiles, so the right route is close to exact.
        for block in range(3):
            q[:, :, block * TILE : (block + 1) * TILE, block] += 8
            k[:, :, 2 * block * TILE : 2 * (block + 1) * TILE, block] += 1.25 * trial.width**0.5
    if trial.regroup:
        q, k, v = _regroupable(normal, trial.width)
    linear = None
    if trial.feature_map:
        # As large as the sparse branch, so that neither hides the other.
        weight, bias = normal(trial.width, trial.width) / 4, normal(trial.width) / 20
        linear = LinearBranch(weight.to(trial.device), bias.to(trial.device), trial.feature_map)
    blocks = (ceil_div(QUERIES, trial.block_size[0]), ceil_div(KEYS, trial.block_size[1]))
    bounds = [0, 100, QUERIES], [0, 300, KEYS]
    starts = [torch.tensor(x, dtype=torch.int32, device=trial.device) for x in bounds]
    return Call(
        q.to(trial.device, trial.dtype),
        k.to(trial.device, trial.dtype),
        v.to(trial.device, trial.dtype),
        mode=trial.plan.mode,
        scale=trial.width**-0.5,
        causal=trial.causal,
        mask=(normal(1, 1, 1, k.shape[2]) > 0).to(trial.device) if trial.mask else None,
        block_mask=(normal(1, 2, *blocks) > -0.5).to(trial.device) if trial.block_mask else None,
        block_size=trial.block_size,
        sparsity=0.5 if trial.regroup else 0.6,
        skipped=trial.skipped or "drop",
        regroup=trial.regroup,
        keep=(),
        return_lse=False,
        strict=True,
        sequences=Sequences(starts[0], starts[1], bounds) if trial.sequences else None,
        linear=linear,
    )


def _regroupable(normal: Callable[..., Tensor], width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Two kinds of token, mixed. Each query attends almost only to keys of its own kind, which fill one tile."""
    q, k, v = (normal(1, 2, 2 * TILE, width) for _ in range(3))
    kinds = torch.arange(2 * TILE, device="cpu") % 2 * 2 - 1
    q[..., 0], k[..., 0] = 16 * kinds, 0.5 * width**0.5 * kinds
    return q, k, v
