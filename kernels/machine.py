"""What this process has for a device: the card, the compilers, and the kernels that have been set aside."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .cards import PV, Card, card_of
from .cuda import nvrtc
from .describe import check_choice
from .errors import KernelError

BACKENDS = ("wgmma", "mma", "triton", "reference")
BACKEND_VARIABLE = "ATTENTION_PATCH_BACKEND"

_set_aside: defaultdict[torch.device, dict[tuple[str, PV], str]] = defaultdict(dict)


@dataclass(frozen=True)
class Machine:
    card: Card
    nvrtc: tuple[int, int] | None = None
    triton: str | None = None
    """Versions, or None where the compiler cannot be loaded."""
    forced_backend: str | None = None
    set_aside: Mapping[tuple[str, PV], str] = field(default_factory=dict)
    """Why each of these kernels is no longer used."""


def machine_of(device: torch.device) -> Machine:
    card = card_of(device)
    compilers = (nvrtc_version(), triton_version()) if card.architecture.kernels else (None, None)
    return Machine(card, *compilers, forced_backend(), _set_aside[device])


def set_aside(device: torch.device, backend: str, pv: PV, cause: str) -> None:
    """For the life of the process, or every call of every step would compile and fail again."""
    reason = _set_aside[device][backend, pv] = f"the {backend} {pv.value} kernel was set aside: {cause}"
    logging.getLogger("attention_patch").warning("On %s, %s", card_of(device).name, reason)


def kernels_set_aside() -> int:
    return sum(map(len, _set_aside.values()))


def forced_backend() -> str | None:
    name = os.environ.get(BACKEND_VARIABLE, "").strip().lower()
    if name:
        check_choice(BACKEND_VARIABLE, name, BACKENDS)
    return name or None


@functools.cache
def nvrtc_version() -> tuple[int, int] | None:
    try:
        return nvrtc.version()
    except KernelError:
        return None


@functools.cache
def triton_version() -> str | None:
    try:
        return str(importlib.import_module("triton").__version__)
    except Exception:  # A broken install, common on Windows, fails in many ways.
        return None
