"""Every program that can be compiled. None depends on a length, so a new length never compiles anything."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..call import TILE
from ..cards import PV
from . import cache, driver, nvrtc

CORE_BYTES = 128
ROUTER_SHARED_BYTES = 92 * 1024
WGMMA_STAGES = 5


@dataclass(frozen=True)
class Prepare:
    """The kernels that pack tiles (csrc/tile.cuh) for one kind of attention kernel."""

    sm: int
    wgmma: bool
    pv: PV
    head_dim: int
    bf16: bool

    source = "prepare.cu"

    @property
    def counted(self) -> bool:
        return self.wgmma and self.pv in (PV.FP8, PV.FP8_HALF)

    def tile_bytes(self, general: bool) -> int:
        key_bytes = self.head_dim * (3 if self.pv is PV.FP16 else 2) + 8 * self.counted + 4 * general
        return TILE * key_bytes + CORE_BYTES

    @property
    def defines(self) -> dict[str, int]:
        return {"WGMMA": self.wgmma, "PV": list(PV).index(self.pv), "HEAD_DIM": self.head_dim, "BF16": self.bf16}

    @property
    def kernels(self) -> dict[str, int]:
        """Each kernel's most dynamic shared memory."""
        plain = ("measure_tiles", "find_centres", "follow_block_mask", "pack_tiles", "find_offsets", "pack_summaries")
        return dict.fromkeys(plain, 0) | {"choose_routes": ROUTER_SHARED_BYTES}


@dataclass(frozen=True)
class Attend:
    tiles: Prepare
    rows: int
    """Queries per block."""
    general: bool
    """Whether it takes masks, routes and mixed lengths."""

    @classmethod
    def choose(cls, tiles: Prepare, routed: bool, masked: bool) -> Attend:
        # 192 rows keep the tensor cores busier, but a route is for 128, and FP16 tiles leave no room to park queries.
        rows = TILE if routed or (tiles.pv is PV.FP16 and tiles.head_dim == 128) else 192
        # Only counts make padding harmless without a mask.
        return cls(tiles, rows, general=routed or masked or not tiles.counted)

    @property
    def sm(self) -> int:
        return self.tiles.sm

    @property
    def source(self) -> str:
        return "attend_wgmma.cu" if self.tiles.wgmma else "attend_mma.cu"

    @property
    def threads(self) -> int:
        """A warp for each 16 rows and, on wgmma, a warpgroup for the producer."""
        return 2 * self.rows + 128 * self.tiles.wgmma

    @property
    def tile_bytes(self) -> int:
        return self.tiles.tile_bytes(self.general)

    @property
    def parks_queries(self) -> bool:
        # With INT8 PV on wgmma there are registers enough, but ptxas 13.0 lets the weights overwrite the queries.
        return (self.rows == 192 and self.tiles.head_dim == 128) or (self.tiles.wgmma and self.tiles.pv is PV.INT8)

    @property
    def shared_bytes(self) -> int:
        stages = WGMMA_STAGES * (self.tile_bytes + CORE_BYTES) if self.tiles.wgmma else 2 * self.tile_bytes
        return stages + (self.tiles.head_dim // 32 + 1) * 16 * 2 * self.rows * self.parks_queries

    @property
    def defines(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "GENERAL": self.general, "PARK_QUERIES": self.parks_queries}
        return self.tiles.defines | shape | {"STAGES": WGMMA_STAGES, "SHARED_BYTES": self.shared_bytes}

    @property
    def kernels(self) -> dict[str, int]:
        return {"attend": self.shared_bytes}


Variant = Prepare | Attend


def all_variants(sm: int, backend: str, pv: PV) -> Iterator[Variant]:
    for head_dim, bf16 in itertools.product((64, 128), (False, True)):
        yield (tiles := Prepare(sm, backend == "wgmma", pv, head_dim, bf16))
        yield from dict.fromkeys(Attend.choose(tiles, *kind) for kind in itertools.product((False, True), repeat=2))


@functools.cache
def sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(Path(__file__).with_name("csrc").glob("*.cu*"))}


def flags(variant: Variant) -> list[str]:
    defines = (f"-D{name}={int(value)}" for name, value in variant.defines.items())
    return [f"-arch=sm_{'90a' if variant.sm == 90 else variant.sm}", "-std=c++17", *defines]


def cubin(variant: Variant) -> bytes:
    key = repr((nvrtc.version(), variant.source, flags(variant), sources()))
    return cache.read_or_build(key, lambda: nvrtc.compile_cubin(variant.source, sources(), flags(variant))[0])


@functools.cache
def module(variant: Variant, device_index: int) -> driver.Module:
    """The variant on this device, which must be current."""
    return driver.Module(cubin(variant), variant.kernels)
