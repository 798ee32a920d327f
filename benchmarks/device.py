"""Where a benchmark runs."""

from __future__ import annotations

import torch

from attention_patch.kernels.cards import card_of
from attention_patch.kernels.planner.machine import forced_backend


def find_device() -> torch.device:
    """The card. Without one, a forced back end lets a benchmark be tried on the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if not forced_backend():
        raise SystemExit("The benchmark needs a GPU, and torch found none.")
    return torch.device("cpu")


def describe(device: torch.device) -> dict[str, str]:
    return {"card": card_of(device).name, "torch": str(torch.__version__)}
