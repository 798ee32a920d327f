"""Which card a device is, and what runs on it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Architecture:
    family: str
    backend: str | None = None
    """The bundled back end for the quantised modes."""
    prefers_cudnn: bool = False
    """Whether cuDNN is tried before FlashAttention for exact attention."""


UNKNOWN = Architecture("none")
ARCHITECTURES = {
    80: Architecture("Ampere"),
    86: Architecture("Ampere"),
    87: Architecture("Ampere"),
    89: Architecture("Ada"),
    90: Architecture("Hopper", backend="wgmma", prefers_cudnn=True),
    100: Architecture("Blackwell", prefers_cudnn=True),
    103: Architecture("Blackwell", prefers_cudnn=True),
    110: Architecture("Blackwell"),
    120: Architecture("Blackwell"),
    121: Architecture("Blackwell"),
}


@dataclass(frozen=True)
class Card:
    name: str
    sm: int | None = None
    """NVIDIA's compute capability, as in sm90. None for any other device."""
    multiprocessors: int = 0

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES.get(self.sm or 0, UNKNOWN)

    @property
    def family(self) -> str:
        return self.architecture.family


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(device.type.upper())
    properties = torch.cuda.get_device_properties(device)
    # ROCm calls its devices "cuda" too, and numbers them in a way that collides with NVIDIA's.
    sm = None if torch.version.hip else 10 * properties.major + properties.minor
    return Card(properties.name, sm, properties.multi_processor_count)
