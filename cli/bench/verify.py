"""Checks a kernel's output against fp64, on the first and last queries of the first and last head."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels import dispatch
from ...kernels.backends.eager.regroup import summary_probes
from ...kernels.call.validate import Options, validate
from ...kernels.testing import fp64, fp64_units
from .cases import Case
from .contenders import Contender

MAX_ERROR = 0.08
"""Twice what 8-bit kernels give on random inputs. A wrong kernel gives ten times that."""
MAX_UNIT_ERROR = 0.15
"""Coarse summaries of random values are a few steps of INT8, which errs by up to 0.11 at a high sparsity."""
MAX_SPARSE_PEER_ERROR = 0.5
"""One that regroups scatters even obvious blocks, and errs by up to 0.26. Taking the wrong blocks errs by 1 or more."""


def allowed_error(contender: Contender) -> float:
    if contender.sparse and contender.sparse.regroup and contender.sparse.skipped == "summarize":
        return MAX_UNIT_ERROR
    return MAX_SPARSE_PEER_ERROR if contender.kind == "sparse peer" else MAX_ERROR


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
    out = contender.attend(*inputs)
    if out.shape != inputs[0].shape:
        raise ValueError(f"its output has shape {tuple(out.shape)}")
    is_finite = all(bool(x.isfinite()) for x in out.aminmax())
    sample = [_sampled(x) for x in (out, *inputs)]
    del out
    against_exact = errors(*_beside_exact(case, *sample))
    own = against_exact["relative_l2"]
    if contender.sparse:
        own = _sparse_error(sample, contender.sparse, _sampled_choices(contender.sparse, *inputs))
    elif contender.kind == "sparse peer":
        # Its choice of blocks cannot be repeated, so it gets inputs on which the right blocks are obvious.
        q, k, v = _with_obvious_blocks(*sample[1:])
        own = fp64.error(*_beside_exact(case, contender.attend(q, k, v), q, k, v))
    return against_exact, own if is_finite else torch.nan


def _sampled(x: Tensor) -> Tensor:
    return x[-1:, [0, -1]]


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


def _sparse_error(sample: list[Tensor], options: Options, choices: list[Tensor]) -> float:
    out, q, k, v = sample
    rows, probes = _rows(q.shape[2]), None
    if len(choices) == len(fp64_units.Choices._fields):
        blocks = sorted({row // fp64.BLOCK for row in rows})
        exact, _ = fp64_units.attention(q, k, v, fp64_units.Choices(*choices), blocks=blocks)
        return fp64.error(fp64.rows_in_order(out, choices[0][:, :, rows]), exact)
    if choices:
        queries, keys, probes = choices
        out, q, k, v = map(fp64.rows_in_order, sample, (queries, queries, keys, keys))
    exact = fp64.sparse_attention(q[:, :, rows], k, v, options.sparsity, options.skipped, probes=probes)
    return fp64.error(out[:, :, rows], exact)


def _sampled_choices(options: Options, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """As `fp64_units.Choices`, without the flags where whole blocks are taken. Nothing if the call does not regroup."""
    # With `frees_keys`, even a large call is prepared whole. Each head's choices are the same either way.
    spec, inputs = validate(q, k, v, options._replace(frees_keys=True))
    call = dispatch.prepare(spec, inputs)
    if not isinstance(call, dispatch.PreparedCall) or not call.kernel.plan.layout.regroups:
        return []
    call.attend()
    grouping = call.prepared.grouping
    assert grouping
    probes = summary_probes(spec, call.kernel.plan.layout, inputs)
    return [_sampled(x) for x in (*grouping, probes) if x is not None]


def _with_obvious_blocks(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Each block of queries attends almost only to the keys at its own positions."""
    generator, (tokens, head_dim) = torch.Generator(q.device).manual_seed(0), q.shape[2:]
    marks = torch.randn(tokens // fp64.BLOCK + 1, head_dim, generator=generator, device=q.device).sign()
    marks = marks.repeat_interleave(fp64.BLOCK, 0)[:tokens] * 6 * head_dim**-0.25
    return [(x.float() / x.float().std() / 4 + marks).to(x.dtype) for x in (q, k)] + [v.contiguous()]
