"""What each mode would run on a device, before any call is made."""

from __future__ import annotations

import torch

from .describe import describe
from .machine import machine_of
from .plan import Plan, Refusal, plan

TYPICAL_SHAPE = (1, 12, 32760, 128)
"""Wan 1.3B at 480p."""


def forecast(device: torch.device, mode: str) -> Plan | Refusal:
    x = torch.empty(TYPICAL_SHAPE, dtype=torch.bfloat16, device="meta")
    return plan(describe(x, x, x, mode=mode), machine_of(device))
