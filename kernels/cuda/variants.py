"""Every program that can be compiled. None depends on a length, so a new length never compiles anything."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import KernelError
from . import cache, driver, nvrtc
from .job import CORE_BYTES, tile_bytes

ROUTER_SHARED_BYTES = 192 * 1024
STAGES = 5


@dataclass(frozen=True)
class Prepare:
    head_dim: int
    bf16: bool
    half_accumulator: bool

    source = "prepare.cu"

    @property
    def defines(self) -> dict[str, int]:
        return {"HEAD_DIM": self.head_dim, "BF16": self.bf16, "HALF_ACCUMULATOR": self.half_accumulator}

    @property
    def kernels(self) -> dict[str, int]:
        """Each kernel's most dynamic shared memory."""
        plain = dict.fromkeys(("measure_tiles", "find_centres", "pack_tiles", "find_offsets", "pack_summaries"), 0)
        return plain | {"choose_routes": ROUTER_SHARED_BYTES}


@dataclass(frozen=True)
class Attend:
    tiles: Prepare
    sparse: bool

    source = "attend_wgmma.cu"

    @property
    def consumers(self) -> int:
        """Warpgroups of 64 queries. Three keep the tensor cores busier, but a route is for 128 queries."""
        return 2 if self.sparse else 3

    @property
    def parks_queries(self) -> bool:
        return self.consumers == 3 and self.tiles.head_dim == 128

    @property
    def shared_bytes(self) -> int:
        head_dim = self.tiles.head_dim
        parked_queries = (head_dim // 32 + 1) * 16 * 128 * self.consumers * self.parks_queries
        return STAGES * (tile_bytes(head_dim) + CORE_BYTES) + parked_queries

    @property
    def defines(self) -> dict[str, int]:
        shape = {"CONSUMERS": self.consumers, "STAGES": STAGES, "SHARED_BYTES": self.shared_bytes}
        return self.tiles.defines | shape | {"SPARSE": self.sparse, "PARK_QUERIES": self.parks_queries}

    @property
    def kernels(self) -> dict[str, int]:
        return {"attend": self.shared_bytes}


Variant = Prepare | Attend


def all_variants() -> Iterator[Variant]:
    for head_dim, bf16, half_accumulator in itertools.product((64, 128), (False, True), (False, True)):
        tiles = Prepare(head_dim, bf16, half_accumulator)
        yield from (tiles, Attend(tiles, sparse=False))
        if not half_accumulator:
            yield Attend(tiles, sparse=True)


@functools.cache
def sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(Path(__file__).with_name("csrc").glob("*.cu*"))}


def flags(variant: Variant) -> list[str]:
    defines = (f"-D{name}={int(value)}" for name, value in variant.defines.items())
    return ["-arch=sm_90a", "-std=c++17", *defines]


def cubin(variant: Variant) -> bytes:
    key = repr((nvrtc.version(), variant.source, flags(variant), sources()))
    return cache.read_or_build(key, lambda: nvrtc.compile_cubin(variant.source, sources(), flags(variant))[0])


def module(variant: Variant, device_index: int) -> driver.Module:
    """The variant on this device, which must be current."""
    loaded = _load(variant, device_index)
    if isinstance(loaded, str):
        raise KernelError(loaded)
    return loaded


@functools.cache
def _load(variant: Variant, device_index: int) -> driver.Module | str:
    # A failure is remembered too, or every call of every step would compile again.
    try:
        return driver.Module(cubin(variant), variant.kernels)
    except KernelError as error:
        return str(error)
