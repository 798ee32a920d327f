"""The table of cards: the kernels that each has, and roughly how fast they are. A new card is a new row."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class PV(enum.Enum):
    """How weights times values is computed. Queries times keys is always INT8."""

    FP8 = "FP8"
    FP8_HALF = "FP8 with an fp16 accumulator"
    INT8 = "INT8"
    FP16 = "FP16"
    FP16_HALF = "FP16 with an fp16 accumulator"


ARITHMETIC = {"sage2": (PV.FP8, PV.FP16), "sage2++": (PV.FP8_HALF, PV.FP16_HALF), "int8": (PV.INT8,)}
"""A mode runs the first of these that the card has. `auto` and `sla` run the fastest mode."""


Kernels = dict[str, dict[PV, float]]
"""By back end, in order of preference: each kernel's speed, alone, as a multiple of exact attention's."""


class TritonLaunch(NamedTuple):
    """How the Triton INT8 kernels are compiled, so that they fit a card's registers and shared memory."""

    keys_per_step: int = 64
    stages: int = 3
    adds_in_dot: bool = False
    """Whether the matrix instructions add each step to the output, which saves the registers of a second sum."""
    quantising_warps: int = 4
    """Those that share the rotation of 64 keys."""


@dataclass(frozen=True)
class Architecture:
    family: str
    kernels: Kernels = field(default_factory=dict)
    dense_tflops: float = 0
    """Exact attention, per multiprocessor."""
    gigabytes_per_second: float = 0
    """Per multiprocessor."""
    shared_kilobytes: int = 0
    oldest_nvrtc: tuple[int, int] = (12, 1)
    prefers_cudnn: bool = False
    """Whether cuDNN is tried before FlashAttention for exact attention."""
    needs_timing: bool = False
    """Whether its kernels run only once they have been timed on the card, and have won."""
    triton: TritonLaunch = field(default_factory=TritonLaunch)


# The H100's speeds are measured, but for mma's FP8_HALF, FP16 and FP16_HALF.
# The others are estimates from the cards' tensor-core and memory rates.
_A100: Kernels = {"mma": {PV.FP16: 1.1, PV.FP16_HALF: 1.1, PV.INT8: 1.3}, "triton": {PV.FP16: 0.8}}
_RTX_30: Kernels = {"mma": {PV.FP16: 1.4, PV.FP16_HALF: 2.0, PV.INT8: 2.4}, "triton": {PV.FP16: 1.1}}
_RTX_40: Kernels = {"mma": {PV.FP8: 2.0, PV.FP8_HALF: 2.4, PV.INT8: 2.3, PV.FP16: 1.4}, "triton": {PV.FP16: 1.1}}
_RTX_50: Kernels = {"mma": {PV.FP8: 2.3, PV.FP8_HALF: 2.4, PV.INT8: 2.3}, "triton": {PV.FP16: 1.1}}
_H100: Kernels = {
    "wgmma": {PV.FP8: 1.95, PV.FP8_HALF: 1.9, PV.INT8: 1.45},
    "mma": {PV.FP8: 0.5, PV.FP8_HALF: 0.5, PV.INT8: 0.9, PV.FP16: 0.5, PV.FP16_HALF: 0.5},
    "triton": {PV.FP16: 0.5},
}
_B200: Kernels = {"mma": {PV.FP16: 0.35, PV.INT8: 0.45}, "triton": {PV.FP16: 0.25}}
ARCHITECTURES = {
    75: Architecture("Turing", {"mma75": {PV.INT8: 2.0}}, 0.4, 8, 64, needs_timing=True),
    80: Architecture("Ampere", _A100, 1.85, 13, 163),
    86: Architecture("Ampere", _RTX_30, 0.8, 9, 99),
    89: Architecture("Ada", _RTX_40, 1.25, 6, 99),
    90: Architecture("Hopper", _H100, 4.9, 18, 227, prefers_cudnn=True),
    100: Architecture("Blackwell", _B200, 8.8, 40, 227, (12, 8), prefers_cudnn=True),
    120: Architecture("Blackwell", _RTX_50, 1.2, 8, 99, (12, 8)),
}
# RDNA counts a pair of compute units as one multiprocessor. RDNA 3 multiplies INT8 no faster than fp16, and its
# operands take twice the registers.
_RDNA_3: Kernels = {"triton": {PV.FP16: 0.9}}
_RDNA_4: Kernels = {"triton": {PV.FP16: 1.1}}
_CDNA_3: Kernels = {"triton": {PV.FP16: 0.9}}
_RDNA_3_LAUNCH = TritonLaunch(keys_per_step=32, stages=1, adds_in_dot=True, quantising_warps=16)
_RDNA_4_LAUNCH = TritonLaunch(keys_per_step=32, stages=1, quantising_warps=8)
_CDNA_3_LAUNCH = TritonLaunch(keys_per_step=32, stages=2)
AMD_ARCHITECTURES = {
    ("gfx110", "gfx115"): Architecture("RDNA 3", _RDNA_3, 0.9, 15, 64, needs_timing=True, triton=_RDNA_3_LAUNCH),
    ("gfx120",): Architecture("RDNA 4", _RDNA_4, 2.0, 15, 64, needs_timing=True, triton=_RDNA_4_LAUNCH),
    ("gfx942",): Architecture("CDNA 3", _CDNA_3, 1.3, 12, 64, needs_timing=True, triton=_CDNA_3_LAUNCH),
}
"""By how the names of their instruction sets begin."""
UNKNOWN = Architecture("none")
OLDEST_NVRTC = {("mma", PV.FP8): (12, 4), ("mma", PV.FP8_HALF): (12, 8), ("wgmma", PV.INT8): (12, 4)}
"""For the instructions that came later than their card."""


@dataclass(frozen=True)
class Card:
    name: str
    sm: int | None = None
    """NVIDIA's compute capability, as in sm90. None for any other device."""
    multiprocessors: int = 0
    gfx: str | None = None
    """AMD's instruction set, as in gfx1100. None for any other device."""

    @property
    def table_sm(self) -> int:
        """The row that serves this card. A cubin runs on every later card of its major version, as sm120's on sm121."""
        sm = self.sm or 0
        return max((row for row in ARCHITECTURES if row // 10 == sm // 10 and row <= sm), default=0)

    @property
    def architecture(self) -> Architecture:
        if self.gfx:
            return next((row for names, row in AMD_ARCHITECTURES.items() if self.gfx.startswith(names)), UNKNOWN)
        return ARCHITECTURES.get(self.table_sm, UNKNOWN)

    @property
    def family(self) -> str:
        return self.architecture.family

    @property
    def why_no_kernels(self) -> str:
        """For a device that the table does not have."""
        name = f"{self.name} ({self.gfx})" if self.gfx else self.name
        return f"the kernels need an NVIDIA card from Turing on or an AMD card of RDNA 3, RDNA 4 or CDNA 3, not {name}"


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(device.type.upper())
    properties = torch.cuda.get_device_properties(device)
    # ROCm calls its devices "cuda" too, and numbers them in a way that collides with NVIDIA's.
    if torch.version.hip:
        # Its features follow the name, as in gfx942:sramecc+:xnack-.
        gfx = properties.gcnArchName.partition(":")[0]
        return Card(properties.name, None, properties.multi_processor_count, gfx)
    return Card(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)
