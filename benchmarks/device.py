"""Where a benchmark runs, and how it times kernels there."""

from __future__ import annotations

from typing import Any

import torch

from attention_patch.cli.bench import measure, output
from attention_patch.cli.bench.cases import Case
from attention_patch.cli.bench.contenders import Contender, contenders
from attention_patch.kernels.cards import card_of
from attention_patch.kernels.planner.machine import forced_backend

ROUNDS, ROUND_MS = 5, 40


def find_device() -> torch.device:
    """The card. Without one, a forced back end lets a benchmark be tried on the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if not forced_backend():
        raise SystemExit("The benchmark needs a GPU, and torch found none.")
    return torch.device("cpu")


def describe(device: torch.device) -> dict[str, str]:
    return {"card": card_of(device).name, "torch": str(torch.__version__)}


def timed(case: Case, others: list[Contender], device: torch.device, round_ms: float = ROUND_MS) -> dict[str, Any]:
    """Beside cuDNN, or torch's own kernel where there is no card. It also prints the table."""
    baseline = contenders(case, device, [], sparsity=0, peers=False)[0]
    result = measure.measure(case, [baseline, *others], device, ROUNDS, round_ms, lambda: None)
    print(output.table(result), end="\n\n", flush=True)
    return result
