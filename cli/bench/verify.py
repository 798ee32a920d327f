"""Checks a kernel's output against fp64, on the first and last queries of the first and last head."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...kernels import regroup
from ...kernels.cuda import regroup as cuda_regroup
from ...kernels.testing import fp64
from .cases import Case
from .contenders import Contender

MAX_ERROR = 0.08
"""Twice what 8-bit kernels give on random inputs. A wrong kernel gives ten times that."""
MAX_SPARSE_PEER_ERROR = 0.5
"""One that regroups scatters even obvious blocks, and errs by up to 0.26. Taking the wrong blocks errs by 1 or more."""


def errors(out: Tensor, exact: Tensor) -> dict[str, float]:
    difference, wide = (out.double() - exact).abs(), out.double()
    return {
        "relative_l2": fp64.error(out, exact),
        "relative_l1": float(difference.sum() / exact.abs().sum()),
        "cosine": float((wide * exact).sum() / (wide.norm() * exact.norm())),
        "largest": float(difference.max()),
    }


def check(contender: Contender, case: Case, inputs: list[Tensor]) -> tuple[dict[str, float], float]:
    """Its errors against exact attention, and its error against what it is meant to compute."""
    with _orders_seen() as orders:
        out = contender.attend(*inputs)
    if out.shape != inputs[0].shape:
        raise ValueError(f"its output has shape {tuple(out.shape)}")
    is_finite, sample = all(bool(x.isfinite()) for x in out.aminmax()), [x[-1:, [0, -1]] for x in (out, *inputs)]
    del out
    against_exact = errors(*_beside_exact(case, *sample))
    own = against_exact["relative_l2"]
    if contender.sparse:
        own = _sparse_error(sample, *contender.sparse, [orders[0], orders[-1]] if orders else [])
    elif contender.kind == "sparse peer":
        # Its choice of blocks cannot be repeated, so it gets inputs on which the right blocks are obvious.
        q, k, v = _with_obvious_blocks(*sample[1:])
        own = fp64.error(*_beside_exact(case, contender.attend(q, k, v), q, k, v))
    return against_exact, own if is_finite else torch.nan


def _rows(queries: int) -> list[int]:
    last_block = (queries - 1) // fp64.BLOCK * fp64.BLOCK
    return sorted({*range(min(fp64.BLOCK, queries)), *range(last_block, queries)})


def _beside_exact(case: Case, out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    rows, keys = torch.tensor(_rows(case.queries), device=q.device), torch.arange(case.keys, device=q.device)
    visible = keys <= rows[:, None] if case.causal else keys >= 0
    if case.lengths:
        sequence = torch.repeat_interleave(torch.tensor(case.lengths)).to(q.device)
        visible = visible & (sequence == sequence[rows, None])
    return out[:, :, rows], fp64.attention(q[:, :, rows], k, v, bias=visible.double().log())


def _sparse_error(sample: list[Tensor], sparsity: float, skipped: str, orders: list[list[Tensor]]) -> float:
    (out, q, k, v), probes = sample, None
    if orders:
        # A large call takes a few heads at a time: the first head is in its first part, and the last in its last.
        queries, keys, probes = (torch.cat([a[-1:, :1], b[-1:, -1:]], 1) for a, b in zip(*orders, strict=True))
        out, q, k, v = map(fp64.rows_in_order, sample, (queries, queries, keys, keys))
    rows = _rows(q.shape[2])
    return fp64.error(out[:, :, rows], fp64.sparse_attention(q[:, :, rows], k, v, sparsity, skipped, probes=probes))


@contextlib.contextmanager
def _orders_seen() -> Iterator[list[list[Tensor]]]:
    """For each regrouping, its two orders and the queries that its summaries were fitted to."""
    seen: list[list[Tensor]] = []

    def spy_on(module: Any) -> Any:
        def spy(call: Any, *arguments: Any, group: Any = module.group) -> Any:
            grouping = group(call, *arguments)
            seen.append([*grouping[:2], regroup.query_probes(call)[:, :, : regroup.SUMMARY_PROBES]])
            return grouping

        return mock.patch.object(module, "group", spy)

    with spy_on(regroup), spy_on(cuda_regroup):
        yield seen


def _with_obvious_blocks(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Each block of queries attends almost only to the keys at its own positions."""
    generator, (tokens, head_dim) = torch.Generator(q.device).manual_seed(0), q.shape[2:]
    marks = torch.randn(tokens // fp64.BLOCK + 1, head_dim, generator=generator, device=q.device).sign()
    marks = marks.repeat_interleave(fp64.BLOCK, 0)[:tokens] * 6 * head_dim**-0.25
    return [(x.float() / x.float().std() / 4 + marks).to(x.dtype) for x in (q, k)] + [v.contiguous()]
