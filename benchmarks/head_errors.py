"""Each head's relative error against fp64, on a recording of real activations."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from attention_patch import last_run
from attention_patch.cli.bench.contenders import Contender, first_line
from attention_patch.kernels.testing import fp64

ROWS_AT_ONCE = 1024
"""A whole head's scores would take gigabytes in fp64."""


def head_errors(contenders: Iterable[Contender], inputs: list[Tensor]) -> dict[str, dict[str, Any]]:
    """By contender. Each gets all heads in one call, as from a model. One that cannot run has only a `reason`."""
    exact = [_exact(*head) for head in zip(*(x.split(1, 1) for x in inputs), strict=True)]
    return {contender.name: _errors(contender, inputs, exact) for contender in contenders}


def _exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.cat([fp64.attention(rows, k, v) for rows in q.split(ROWS_AT_ONCE, 2)], 2)


def _errors(contender: Contender, inputs: list[Tensor], exact: list[Tensor]) -> dict[str, Any]:
    try:
        out = contender.attend(*inputs)
    except Exception as error:  # A peer refuses a call in ways of its own.
        return {"reason": first_line(error)}
    if not out.isfinite().all():
        return {"reason": "its output is not finite"}
    run = last_run() if contender.kind == "ours" else None
    heads = [fp64.error(*pair) for pair in zip(out.split(1, 1), exact, strict=True)]
    return {
        "mean": statistics.mean(heads),
        "worst": max(heads),
        "heads": heads,
        "measured": run and run.error,
        "exact_share": run and run.exact_share,
    }


def print_errors(rows: dict[str, dict[str, Any]]) -> None:
    print(f"{'':34}{'mean':>8}{'measured':>10}{'worst':>8}{'exact':>8}  each head, from early to late layers")
    for name, row in rows.items():
        if "reason" in row:
            print(f"{name:34}not measured: {row['reason']}")
            continue
        measured = "-" if row["measured"] is None else f"{row['measured']:.4f}"
        share = "-" if row["exact_share"] is None else f"{row['exact_share']:.1%}"
        heads = " ".join(f"{error:.4f}" for error in row["heads"])
        print(f"{name:34}{row['mean']:8.4f}{measured:>10}{row['worst']:8.4f}{share:>8}  {heads}")
    print("Measured is the call's own estimate of the mean. Exact is the share of pairs computed exactly.", flush=True)
