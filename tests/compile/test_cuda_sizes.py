"""Python and CUDA agree on every struct and tile, and a size that a kernel does not support does not compile."""

import ctypes
from dataclasses import replace

import pytest
from cuda_compiler import compiled

from attention_patch import KernelError
from attention_patch.kernels.backends.cuda import params
from attention_patch.kernels.backends.cuda.config import (
    CORE_BYTES,
    AttentionConfig,
    KvSumsConfig,
    PrepareConfig,
    RegroupConfig,
)
from attention_patch.kernels.backends.cuda.jit import programs
from attention_patch.kernels.backends.cuda.sparse import sizes
from attention_patch.kernels.backends.cuda.sparse.config import SparseAttentionConfig, SparsePrepareConfig
from attention_patch.kernels.backends.cuda.sparse.launcher import HEAD_STATE, Pass
from attention_patch.kernels.call import units
from attention_patch.kernels.cards import PV

WGMMA_TILES = PrepareConfig(90, True, PV.FP8, 64, True)
MMA_TILES = PrepareConfig(80, False, PV.FP16, 128, True, 64)
WGMMA_UNITS = replace(WGMMA_TILES, gathered=True)
MMA_UNITS = replace(MMA_TILES, block_n=128, gathered=True)
PROGRAMS = {
    "prepare": WGMMA_TILES,
    "wgmma": AttentionConfig.choose(WGMMA_TILES, 128, masked=True),
    "mma": AttentionConfig.choose(MMA_TILES, 128, masked=True),
    "regroup": RegroupConfig.matching(MMA_TILES),
    "kv_sums": KvSumsConfig.matching(MMA_TILES),
    "sparse prepare": SparsePrepareConfig(WGMMA_UNITS),
    "sparse wgmma": SparseAttentionConfig.choose(WGMMA_UNITS, 128, masked=False),
    "sparse mma": SparseAttentionConfig.choose(MMA_UNITS, 128, masked=False),
}
MIRRORS = [x for x in vars(params).values() if isinstance(x, type) and issubclass(x, ctypes.Structure)]
SPARSE_MIRRORS = [params.SparseParams, params.MergeParams]


def compile_facts(tiles, facts):
    """As static assertions, after the definition of every struct."""
    files = ("layout/params.cuh", "regroup/params.cuh", "linear/kv_sums.cu", "prepare/pack_mask.cuh")
    configs = (tiles, RegroupConfig.matching(tiles), KvSumsConfig.matching(tiles))
    if tiles.gathered:
        files += ("sparse/params.cuh",)
        configs += (SparsePrepareConfig(tiles),)
    lines = [*(f'#include "{name}"' for name in files), *(f'static_assert({fact}, "{fact}");' for fact in facts)]
    sources = {"layout.cu": "\n".join(lines).encode()}
    for name in files:
        sources |= programs.included_sources(name)
    flags = dict.fromkeys(flag for config in configs for flag in programs.flags(config))
    return compiled("layout.cu", sources, list(flags))


def sparse_facts(tiles):
    """What the launcher and `decode_lists` take for granted."""
    states = enumerate(HEAD_STATE)
    return [
        f"sizeof(ValueRange) == {params.value_range_bytes(tiles.head_dim)}",
        f"sizeof(LoudTokens) == {params.loud_tokens_bytes(tiles.head_dim)}",
        "sizeof(HeadState) == 24",
        *(f"__INTADDR__(&((HeadState*)0)->{name}) == {4 * index}" for index, name in states),
        *(f"{member.name}_PASS == {member.value}" for member in Pass),
        f"LIST_STEPS == 0 && LIST_ENTRIES == {sizes.LIST_HEADER_WORDS}",
        f"UNIT == {units.UNIT} && NODE == {units.NODE} && TILE_UNITS == {sizes.TILE_UNITS}",
        f"SUMMARY_ENTRY == {1 << 31}",
    ]


@pytest.mark.parametrize(
    "tiles", [WGMMA_TILES, MMA_TILES, WGMMA_UNITS, MMA_UNITS], ids=["wgmma", "mma", "wgmma units", "mma units"]
)
def test_python_and_cuda_agree_on_the_layout(tiles):
    assert {params.View, params.Sequences, params.Params} <= set(MIRRORS)
    facts = [
        f"sizeof(ChannelStats) == {params.channel_stats_bytes(tiles.head_dim)}",
        f"sizeof(HeadSample) == {params.head_sample_bytes(tiles.head_dim)}",
        f"sizeof(AttentionRow) == {params.attention_row_bytes(tiles.head_dim)}",
        f"CORE_BYTES == {CORE_BYTES}",
        f"TILE_BYTES_WITHOUT_BIAS == {tiles.tile_bytes(has_mask=False)}",
        f"TILE_BYTES_WITH_BIAS == {tiles.tile_bytes(has_mask=True)}",
    ]
    if tiles.gathered:
        facts += sparse_facts(tiles)
    for mirror in MIRRORS:
        if mirror in SPARSE_MIRRORS and not tiles.gathered:
            continue
        facts.append(f"sizeof({mirror.__name__}) == {ctypes.sizeof(mirror)}")
        for name, _ in mirror._fields_:
            member, field = f"(({mirror.__name__}*)0)->{name}", getattr(mirror, name)
            facts += [f"__INTADDR__(&{member}) == {field.offset}", f"sizeof({member}) == {field.size}"]
    assert compile_facts(tiles, facts).cubin_bytes


def test_a_disagreement_on_the_layout_is_named():
    with pytest.raises(KernelError, match=r"static assertion failed with .sizeof\(View\) == 1"):
        compile_facts(MMA_TILES, ["sizeof(View) == 1"])


@pytest.mark.parametrize(
    ("program", "macro", "size"),
    [
        *((program, "HEAD_DIM", size) for program in PROGRAMS for size in (32, 96, 512)),
        *((program, "HEAD_DIM", 256) for program in ("regroup", "sparse prepare", "sparse wgmma", "sparse mma")),
        *((program, "BLOCK_N", size) for program in ("prepare", "wgmma", "mma") for size in (32, 96, 256)),
        *((program, "BLOCK_M", size) for program in ("wgmma", "mma") for size in (32, 96, 256)),
        ("prepare", "PREPARE_THREADS", 128),
        ("prepare", "SELECT_THREADS", 100),
        ("wgmma", "CTAS_PER_SM", 2),
        ("mma", "STAGES", 3),
        ("regroup", "PROBES", 32),
        ("regroup", "SKETCH_THREADS", 100),
        ("regroup", "FIT_THREADS", 128),
        ("regroup", "SEGMENT", 1000),
        ("regroup", "LEAF", 8),
        *((program, "BLOCK_N", 64) for program in ("sparse prepare", "sparse wgmma", "sparse mma")),
        *((program, "BLOCK_M", 64) for program in ("sparse wgmma", "sparse mma")),
        ("sparse prepare", "GATHERED", 0),
        ("sparse prepare", "GROUP_ROWS", 32),
        ("sparse prepare", "SAMPLE_ROW", 8),
        ("sparse prepare", "MERIT_BINS", 256),
        ("sparse prepare", "PACK_THREADS", 96),
        ("sparse prepare", "MEASURE_THREADS", 96),
        ("sparse mma", "STAGES", 3),
        ("kv_sums", "KV_SUMS_THREADS", 128),
    ],
)
def test_an_unsupported_size_does_not_compile(program, macro, size):
    config = PROGRAMS[program]
    flags = [f"-D{macro}={size}" if flag.startswith(f"-D{macro}=") else flag for flag in programs.flags(config)]
    with pytest.raises(KernelError, match=f"static assertion failed with .{macro} must"):
        compiled(config.source, programs.included_sources(config.source), flags)
