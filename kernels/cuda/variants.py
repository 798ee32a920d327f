"""Every program that can be compiled. None depends on a length, so a new length never compiles anything."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ..call import SPARSE_BLOCK_SIZES, TILE
from ..cards import PV
from . import cache, driver, nvrtc

CORE_BYTES = 128
ROUTER_SHARED_BYTES = 92 * 1024


@dataclass(frozen=True)
class Prepare:
    """The kernels that pack tiles (csrc/tile.cuh) for one kind of attention kernel."""

    sm: int
    wgmma: bool
    pv: PV
    head_dim: int
    bf16: bool
    keys: int = TILE

    source = "prepare.cu"

    @property
    def counted(self) -> bool:
        return self.wgmma and self.pv in (PV.FP8, PV.FP8_HALF)

    def tile_bytes(self, general: bool) -> int:
        key_bytes = self.head_dim * (3 if self.pv is PV.FP16 else 2) + 8 * self.counted + 4 * general
        return self.keys * key_bytes + CORE_BYTES

    @property
    def defines(self) -> dict[str, int]:
        sizes = {"HEAD_DIM": self.head_dim, "TILE_KEYS": self.keys}
        return {"WGMMA": self.wgmma, "PV": list(PV).index(self.pv), "BF16": self.bf16} | sizes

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
    """Whether it takes masks, summaries and mixed lengths."""

    @classmethod
    def choose(cls, tiles: Prepare, route_queries: int | None, masked: bool) -> Attend:
        # 192 rows keep the tensor cores busier, but FP16 tiles leave no room to park queries.
        rows = route_queries or (TILE if tiles.pv is PV.FP16 and tiles.head_dim == 128 else 192)
        # Only counts make padding harmless without a mask.
        return cls(tiles, rows, general=rows == 64 or masked or not tiles.counted)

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
        tight = self.rows == 192 and (self.tiles.head_dim == 128 or not self.tiles.wgmma)
        return tight or (self.tiles.wgmma and self.tiles.pv is PV.INT8)

    @property
    def blocks_at_once(self) -> int:
        """On one multiprocessor, on wgmma."""
        return 2 if self.rows == 64 else 1

    @property
    def overlaps(self) -> bool:
        """Whether there are registers enough to weigh a tile during the product of the one before it."""
        return self.rows == TILE and not self.general and 64 in (self.tiles.keys, self.tiles.head_dim)

    @property
    def stages(self) -> int:
        """Of wgmma's ring."""
        return (3 if self.rows == 64 else 5) * TILE // self.tiles.keys

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * (self.tile_bytes + CORE_BYTES) if self.tiles.wgmma else 2 * self.tile_bytes
        return stages + (self.tiles.head_dim // 32 + 1) * 16 * 2 * self.rows * self.parks_queries

    @property
    def defines(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "GENERAL": self.general, "PARK_QUERIES": self.parks_queries}
        return self.tiles.defines | shape | {"STAGES": self.stages, "SHARED_BYTES": self.shared_bytes}

    @property
    def kernels(self) -> dict[str, int]:
        return {"attend": self.shared_bytes}


@dataclass(frozen=True)
class Untiled:
    """A program that reads the caller's tensors and knows nothing of packed tiles."""

    sm: int
    head_dim: int
    bf16: bool

    source: ClassVar[str]
    kernels: ClassVar[dict[str, int]]

    @classmethod
    def beside(cls, tiles: Prepare) -> Untiled:
        return cls(tiles.sm, tiles.head_dim, tiles.bf16)

    @property
    def defines(self) -> dict[str, int]:
        return {"HEAD_DIM": self.head_dim, "BF16": self.bf16}


class Regroup(Untiled):
    source = "regroup.cu"
    kernels = dict.fromkeys(("sketch_wholes", "sketch_halves", "split_long_runs", "split_short_runs", "weigh_tiles"), 0)


class LinearKeys(Untiled):
    source = "linear_keys.cu"
    kernels = dict.fromkeys(("sum_features",), 0)


Variant = Prepare | Attend | Untiled


def all_variants(sm: int, backend: str, pv: PV) -> Iterator[Variant]:
    for head_dim, bf16, keys in itertools.product((64, 128), (False, True), SPARSE_BLOCK_SIZES):
        yield (tiles := Prepare(sm, backend == "wgmma", pv, head_dim, bf16, keys))
        kinds = itertools.product((*SPARSE_BLOCK_SIZES, None) if keys == TILE else SPARSE_BLOCK_SIZES, (False, True))
        yield from dict.fromkeys(Attend.choose(tiles, *kind) for kind in kinds)
        if keys == TILE:
            yield from (Regroup.beside(tiles), LinearKeys.beside(tiles))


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
