"""The programs of attention on whole tiles, and the constants that each shares with its launcher.

csrc/ gets them as macros.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import torch

from ...call.blocks import MAX_PINNED_RANGES, MAX_SPARSE_TILES, TILE
from ...call.linear_branch import EPSILON, FEATURE_MAPS
from ...call.operands import HIDDEN_BIAS
from ...cards import PV
from ..arithmetic import GENTLE_SLOPE, MAX_TOKEN_SHIFT, OUTLIER_RATIO, P_MAX, P_MAX_BYTE, UNEVEN_RATIO, V_MAX
from ..eager import regroup

HEAD_DIMS = (64, 128)
WIDE_HEAD_DIM = 256
WIDE_BLOCK_N = TILE // 2
"""A wide head leaves the registers and the shared memory room for half a tile of keys."""
DENSE_BLOCK_M = 192
CORE_BYTES = 128
"""A core matrix: 8 rows of 16 bytes."""

SELECT_THREADS = 256
SELECT_WARPS = SELECT_THREADS // 32
MAX_TURING_SPARSE_TILES = 14_336
"""What its 64 KB of shared memory can rank."""

SKETCH_THREADS = 256
SKETCH_TOKENS = 512
SKETCH_BYTES = 2 * regroup.PROBES
SEGMENT = 256
"""The tokens that one warp sorts in shared memory."""
MIN_SPLIT_THREADS, MAX_SPLIT_THREADS = 64, 512
HISTOGRAM_BYTES = 1024

PV_IDS = {pv: index for index, pv in enumerate(PV)}
FEATURE_MAP_IDS = {name: index for index, name in enumerate(FEATURE_MAPS)}
MASK_TYPE_IDS = {dtype: index for index, dtype in enumerate((torch.bool, torch.float16, torch.bfloat16, torch.float32))}

Defines = dict[str, float]
_FEATURE_MAP_DEFINES: Defines = {f"FEATURE_MAP_{name.upper()}": index for name, index in FEATURE_MAP_IDS.items()}


def constants_of(module: ModuleType, *names: str) -> Defines:
    return {name: getattr(module, name) for name in names}


def split_smem_bytes(threads: int) -> int:
    return (threads // 32 + 2) * HISTOGRAM_BYTES


def _input_defines(head_dim: int, bf16: bool, turing: bool) -> Defines:
    """What every program needs to read the caller's tensors."""
    return {"HEAD_DIM": head_dim, "BF16": bf16, "TURING": turing, "MAX_PINNED_RANGES": MAX_PINNED_RANGES}


@dataclass(frozen=True)
class PrepareConfig:
    """The kernels that pack tiles (csrc/layout/kv_tile.cuh) for one kind of attention kernel."""

    sm: int
    wgmma: bool
    pv: PV
    head_dim: int
    bf16: bool
    block_n: int = TILE
    """Keys per tile."""
    gathered: bool = False
    """Whether they are instead packed by csrc/sparse/, in units. The dense kernel takes those too, for `max_error`."""
    turing: bool = False
    """Whether it keeps to sm75's instructions and 64 KB of shared memory. A later card can run that too."""

    source = "prepare/prepare.cu"

    @property
    def threads(self) -> int:
        """A warp for each 16 keys, in all but the kernels that select blocks."""
        return 2 * self.block_n

    @property
    def is_wide(self) -> bool:
        return self.head_dim == WIDE_HEAD_DIM

    @property
    def select_smem_bytes(self) -> int:
        """`select_topk_blocks` ranks a query block's key tiles in shared memory, at four bytes each."""
        return 4 * (MAX_TURING_SPARSE_TILES if self.turing else MAX_SPARSE_TILES)

    @property
    def v_bytes(self) -> int:
        return 2 if self.pv in (PV.FP16, PV.FP16_HALF) else 1

    @property
    def ones_in_tile(self) -> bool:
        """Whether V is followed by rows of ones, which give the softmax its row sums."""
        return self.wgmma and self.pv in (PV.FP8, PV.FP8_HALF)

    def tile_bytes(self, has_mask: bool) -> int:
        key_bytes = self.head_dim * (1 + self.v_bytes) + 8 * self.ones_in_tile + 4 * has_mask
        return self.block_n * key_bytes + CORE_BYTES

    @property
    def tile_defines(self) -> Defines:
        """What the kernels that write a tile and those that read it must agree on."""
        return {
            **_input_defines(self.head_dim, self.bf16, self.turing),
            **{f"PV_{pv.name}": index for pv, index in PV_IDS.items()},
            "PV": PV_IDS[self.pv],
            "WGMMA": self.wgmma,
            "BLOCK_N": self.block_n,
            "GATHERED": self.gathered,
            "SCALES_TOKENS": self.pv in UNEVEN_RATIO and not self.gathered,
            "MAX_TOKEN_SHIFT": MAX_TOKEN_SHIFT,
        }

    @property
    def defines(self) -> Defines:
        return {
            **self.tile_defines,
            **{f"MASK_{str(dtype).removeprefix('torch.').upper()}": index for dtype, index in MASK_TYPE_IDS.items()},
            "OUTLIER_RATIO": OUTLIER_RATIO,
            "UNEVEN_RATIO": UNEVEN_RATIO.get(self.pv, 0.0),
            "HIDDEN_BIAS": HIDDEN_BIAS,
            "V_MAX": V_MAX[self.pv],
            "PREPARE_THREADS": self.threads,
            "SELECT_THREADS": SELECT_THREADS,
        }

    @property
    def kernels(self) -> dict[str, int]:
        masks = ("pack_mask", "select_masked_blocks")
        dense = ("kv_tile_stats", "kv_channel_stats", "quantise_kv", "compute_v_offsets")
        sparse = {} if self.is_wide else {"select_topk_blocks": self.select_smem_bytes, "quantise_summaries": 0}
        return dict.fromkeys(masks + dense, 0) | sparse


@dataclass(frozen=True)
class AttentionConfig:
    tiles: PrepareConfig
    block_m: int
    """Queries per CTA."""
    has_mask: bool
    """Whether it takes masks, summaries and mixed lengths."""
    query_mask: bool = False
    """Whether it instead takes a mask that differs between queries."""

    @classmethod
    def choose(cls, tiles: PrepareConfig, query_block_size: int | None, masked: bool) -> AttentionConfig:
        """`query_block_size` is that of a call with block lists, and None for any other."""
        block_m = query_block_size or _dense_block_m(tiles)
        # Only the tile's ones make padding harmless without a mask.
        return cls(tiles, block_m, has_mask=block_m == 64 or masked or not tiles.ones_in_tile)

    @classmethod
    def for_query_mask(cls, tiles: PrepareConfig) -> AttentionConfig:
        return cls(tiles, TILE, has_mask=True, query_mask=True)

    @property
    def sm(self) -> int:
        return self.tiles.sm

    @property
    def source(self) -> str:
        return "attention/fwd_sm90_wgmma.cu" if self.tiles.wgmma else "attention/fwd_sm80_mma.cu"

    @property
    def threads(self) -> int:
        """A warp for each 16 rows and, on wgmma, a warpgroup for the producer."""
        return 2 * self.block_m + 128 * self.tiles.wgmma

    @property
    def tile_bytes(self) -> int:
        return self.tiles.tile_bytes(self.has_mask)

    @property
    def q_in_smem(self) -> bool:
        if self.tiles.turing:
            # Its copies pass through registers.
            return self.tiles.head_dim == 128
        # With INT8 PV on wgmma there are registers enough, but ptxas 13.0 lets the probabilities overwrite Q.
        tight = self.block_m == DENSE_BLOCK_M and (self.tiles.head_dim == 128 or not self.tiles.wgmma)
        return tight or (self.tiles.wgmma and (self.tiles.pv is PV.INT8 or self.tiles.is_wide))

    @property
    def ctas_per_sm(self) -> int:
        """On wgmma."""
        return 2 if self.block_m == 64 else 1

    @property
    def stages(self) -> int:
        if not self.tiles.wgmma:
            return 1 if self.tiles.turing else 2
        if self.tiles.is_wide:
            return 5
        return (3 if self.block_m == 64 else 5) * TILE // self.tiles.block_n

    @property
    def smem_bytes(self) -> int:
        # On wgmma, each stage's barriers follow its tile.
        return self.stages * (self.tile_bytes + CORE_BYTES * self.tiles.wgmma) + self.q_smem_bytes

    @property
    def q_smem_bytes(self) -> int:
        return self.q_in_smem * (self.tiles.head_dim // 32 + 1) * 16 * 2 * self.block_m

    @property
    def defines(self) -> Defines:
        pv = self.tiles.pv
        fp8_bits = {"P_MAX_BYTE": P_MAX_BYTE[pv], "GENTLE_SLOPE": GENTLE_SLOPE} if self.tiles.ones_in_tile else {}
        return {
            **self.tiles.tile_defines,
            **_FEATURE_MAP_DEFINES,
            **fp8_bits,
            "P_MAX_LOG2": math.log2(P_MAX[pv]),
            "LINEAR_EPSILON": EPSILON,
            "BLOCK_M": self.block_m,
            "HAS_MASK": self.has_mask,
            "QUERY_MASK": self.query_mask,
            "Q_IN_SMEM": self.q_in_smem,
            "CTAS_PER_SM": self.ctas_per_sm,
            "STAGES": self.stages,
            "SMEM_BYTES": self.smem_bytes,
        }

    @property
    def kernels(self) -> dict[str, int]:
        return {"attention_fwd": self.smem_bytes}


def _dense_block_m(tiles: PrepareConfig) -> int:
    """192 rows keep the tensor cores busier than 128, where they fit."""
    # FP16 tiles leave no room for Q, nor wide heads for their output.
    if tiles.is_wide or (tiles.v_bytes == 2 and tiles.head_dim == 128):
        return TILE
    # Turing's one stage can serve only two warpgroups.
    if tiles.turing:
        return TILE
    return DENSE_BLOCK_M


@dataclass(frozen=True)
class RegroupConfig:
    sm: int
    head_dim: int
    bf16: bool
    turing: bool = False

    source = "regroup/regroup.cu"

    @classmethod
    def matching(cls, tiles: PrepareConfig) -> RegroupConfig:
        return cls(tiles.sm, tiles.head_dim, tiles.bf16, tiles.turing)

    @property
    def fit_threads(self) -> int:
        """A warp for each 16 channels."""
        return 2 * self.head_dim

    @property
    def held_tokens(self) -> int:
        """How much of the sample is in shared memory at a time."""
        return regroup.SAMPLE_TOKENS // 2 if self.turing else regroup.SAMPLE_TOKENS

    @property
    def kernels(self) -> dict[str, int]:
        return {
            "fit_probes": self.held_tokens * (2 * self.head_dim + 16),
            "sketch_tokens": 0,
            "split_long_runs": split_smem_bytes(MAX_SPLIT_THREADS),
            "sort_segments": 0,
        }

    @property
    def defines(self) -> Defines:
        method = ("PROBES", "SAMPLE_TOKENS", "FIT_STEPS", "MIN_PIVOT", "QUERY_WEIGHT", "SKETCH_STEPS")
        return {
            **_input_defines(self.head_dim, self.bf16, self.turing),
            **constants_of(regroup, *method, "SPLIT_SAMPLES", "SQUARINGS", "LEAF", "SAMPLE_OUTLIER_RATIO"),
            "FIT_THREADS": self.fit_threads,
            "HELD_TOKENS": self.held_tokens,
            "FIT_SMEM_BYTES": self.kernels["fit_probes"],
            "SKETCH_THREADS": SKETCH_THREADS,
            "SKETCH_TOKENS": SKETCH_TOKENS,
            "MIN_SPLIT_THREADS": MIN_SPLIT_THREADS,
            "MAX_SPLIT_THREADS": MAX_SPLIT_THREADS,
            "SEGMENT": SEGMENT,
        }


@dataclass(frozen=True)
class KvSumsConfig:
    """The keys' half of SLA's linear branch."""

    sm: int
    head_dim: int
    bf16: bool
    turing: bool = False

    source = "linear/kv_sums.cu"
    kernels: ClassVar[dict[str, int]] = {"linear_kv_sums": 0, "linear_project_means": 0}

    @classmethod
    def matching(cls, tiles: PrepareConfig) -> KvSumsConfig:
        return cls(tiles.sm, tiles.head_dim, tiles.bf16, tiles.turing)

    @property
    def threads(self) -> int:
        """A warp for each 16 features."""
        return 2 * self.head_dim

    @property
    def defines(self) -> Defines:
        return {
            **_input_defines(self.head_dim, self.bf16, self.turing),
            **_FEATURE_MAP_DEFINES,
            "KV_SUMS_THREADS": self.threads,
        }
