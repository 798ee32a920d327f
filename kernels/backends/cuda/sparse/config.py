"""The two programs of sparse attention on gathered units, and the constants that they share with their launcher."""

from __future__ import annotations

from dataclasses import dataclass

from ....call import units
from ... import arithmetic
from ...eager import regroup
from ..config import CORE_BYTES, SELECT_THREADS, AttentionConfig, Defines, PrepareConfig, constants_of

EXACT_STEP_KEYS = 32
EXACT_CTAS_PER_SM = 3
MERGE_THREADS = 128
SCALE_THREADS = 1024
LOUD_QUERIES = 512
PACK_THREADS = 128
RANK_THREADS = 256
RANK_BLOCKS = 16
MEASURE_THREADS = 1024

MERIT_BINS = 128
MERITS_PER_OCTAVE = 4.0
MERIT_OF_ONE = 118.0
"""A predicted error is at most a few times V's range, so seven bits reach down to 2^-29 of it."""


def _shared_defines() -> Defines:
    return {
        **constants_of(units, "QUERY_BLOCK", "GROUP_ROWS", "SAMPLE_ROW", "MAX_LOUD_TOKENS", "ODD_ROWS"),
        "PROBES": regroup.PROBES,
        "MERIT_BINS": MERIT_BINS,
    }


@dataclass(frozen=True)
class SparsePrepareConfig:
    tiles: PrepareConfig

    source = "sparse/prepare.cu"

    @property
    def sm(self) -> int:
        return self.tiles.sm

    @property
    def exact_smem_bytes(self) -> int:
        return 2 * EXACT_STEP_KEYS * (6 * self.tiles.head_dim + 5 * 16 + 4)

    @property
    def kernels(self) -> dict[str, int]:
        before = ("merge_splits", "choose_scales", "pack_nodes", "rank_units", "select_units")
        after = ("add_loud_tokens", "measure_error")
        exact = ("attend_exact_rows", "attend_crowded_heads")
        return dict.fromkeys(exact, self.exact_smem_bytes) | dict.fromkeys(before + after, 0)

    @property
    def defines(self) -> Defines:
        routing = ("CENTROIDS", "MIN_GAP", "OPENED_FACTOR", "MIN_OPENED", "MAX_EXACT_PER_OPENED")
        bound = ("ACCEPTED_ERROR", "TRIAL_ACCEPTED_ERROR", "AIMED_ERROR", "ERROR_EXPONENT", "MAX_SPARSE_SHARE")
        return {
            **self.tiles.tile_defines,
            **_shared_defines(),
            **constants_of(units, *routing, *bound, "ROUNDS", "LOUD_KEY_RATIO"),
            **constants_of(units, "DENSE_DECAY", "MAX_BLOCK_BUDGETS", "MIN_QUERIES_FOR_ODD_ROWS"),
            **constants_of(units, "CROWDED_KEY_RATIO", "MAX_SCORE_NOISE"),
            **constants_of(units, "EXACT_ROWS", "MAX_EXACT_ROWS", "WORST_ROW_LIMIT"),
            **constants_of(regroup, "SAMPLE_TOKENS", "NEAR_TOKENS", "LOCAL_SHARE"),
            "V_MAX": arithmetic.V_MAX[self.tiles.pv],
            "LOUD_VALUE_RATIO": arithmetic.LOUD_VALUE_RATIO[self.tiles.pv],
            "CROWDED_VALUE_RATIO": units.CROWDED_VALUE_FACTOR * arithmetic.LOUD_VALUE_RATIO[self.tiles.pv],
            "EXACT_STEP_KEYS": EXACT_STEP_KEYS,
            "EXACT_CTAS_PER_SM": EXACT_CTAS_PER_SM,
            "EXACT_SMEM_BYTES": self.exact_smem_bytes,
            "MERGE_THREADS": MERGE_THREADS,
            "SCALE_THREADS": SCALE_THREADS,
            "LOUD_QUERIES": LOUD_QUERIES,
            "PACK_THREADS": PACK_THREADS,
            "RANK_THREADS": RANK_THREADS,
            "RANK_BLOCKS": RANK_BLOCKS,
            "MERITS_PER_OCTAVE": MERITS_PER_OCTAVE,
            "MERIT_OF_ONE": MERIT_OF_ONE,
            "SELECT_THREADS": SELECT_THREADS,
            "MEASURE_THREADS": MEASURE_THREADS,
        }


@dataclass(frozen=True)
class SparseAttentionConfig(AttentionConfig):
    """Without `has_mask`, summaries are weighted and masked by penalties (csrc/attention/softmax_fp8_bits.cuh)."""

    @property
    def source(self) -> str:
        return "sparse/fwd_sm90_wgmma.cu" if self.tiles.wgmma else "sparse/fwd_sm80_mma.cu"

    @property
    def smem_bytes(self) -> int:
        tile_bytes = self.tiles.tile_bytes(has_mask=True)
        errors_bytes = self.block_m // units.GROUP_ROWS * self.tiles.head_dim * 4
        if not self.tiles.wgmma:
            return self.stages * tile_bytes + errors_bytes + self.q_smem_bytes
        exchange_bytes = 2 * errors_bytes + CORE_BYTES
        return self.stages * (tile_bytes + 4 * self.block_m + CORE_BYTES) + exchange_bytes + self.q_smem_bytes

    @property
    def defines(self) -> Defines:
        return {**super().defines, **_shared_defines(), "CORRECTION_SHARE": units.CORRECTION_SHARE}

    @property
    def kernels(self) -> dict[str, int]:
        return {"sparse_fwd": self.smem_bytes}
