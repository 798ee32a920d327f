"""Python and CUDA agree on every struct and tile, and a size that a kernel does not support does not compile."""

import ctypes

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
from attention_patch.kernels.cards import PV

WGMMA_TILES = PrepareConfig(90, True, PV.FP8, 64, True)
MMA_TILES = PrepareConfig(80, False, PV.FP16, 128, True, 64)
PROGRAMS = {
    "prepare": WGMMA_TILES,
    "wgmma": AttentionConfig.choose(WGMMA_TILES, 128, masked=True),
    "mma": AttentionConfig.choose(MMA_TILES, 128, masked=True),
    "regroup": RegroupConfig.matching(MMA_TILES),
    "kv_sums": KvSumsConfig.matching(MMA_TILES),
}
MIRRORS = [x for x in vars(params).values() if isinstance(x, type) and issubclass(x, ctypes.Structure)]


def compile_facts(tiles, facts):
    """As static assertions, after the definition of every struct."""
    files = ("layout/params.cuh", "regroup/params.cuh", "linear/kv_sums.cu")
    lines = [*(f'#include "{name}"' for name in files), *(f'static_assert({fact}, "{fact}");' for fact in facts)]
    sources = {"layout.cu": "\n".join(lines).encode()}
    for name in files:
        sources |= programs.included_sources(name)
    configs = (tiles, RegroupConfig.matching(tiles), KvSumsConfig.matching(tiles))
    flags = dict.fromkeys(flag for config in configs for flag in programs.flags(config))
    return compiled("layout.cu", sources, list(flags))


@pytest.mark.parametrize("tiles", [WGMMA_TILES, MMA_TILES], ids=["wgmma", "mma"])
def test_python_and_cuda_agree_on_the_layout(tiles):
    assert {params.View, params.Sequences, params.Params} <= set(MIRRORS)
    facts = [
        f"sizeof(ChannelStats) == {params.channel_stats_bytes(tiles.head_dim)}",
        f"CORE_BYTES == {CORE_BYTES}",
        f"TILE_BYTES_WITHOUT_BIAS == {tiles.tile_bytes(has_mask=False)}",
        f"TILE_BYTES_WITH_BIAS == {tiles.tile_bytes(has_mask=True)}",
    ]
    for mirror in MIRRORS:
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
        *((program, "HEAD_DIM", size) for program in PROGRAMS for size in (32, 96, 256)),
        *((program, "BLOCK_N", size) for program in ("prepare", "wgmma", "mma") for size in (32, 96, 256)),
        *((program, "BLOCK_M", size) for program in ("wgmma", "mma") for size in (32, 96, 256)),
        ("prepare", "PREPARE_THREADS", 128),
        ("prepare", "SELECT_THREADS", 100),
        ("wgmma", "CTAS_PER_SM", 2),
        ("mma", "STAGES", 3),
        ("regroup", "PROBES", 32),
        ("regroup", "SUMMARY_PROBES", 16),
        ("regroup", "SKETCH_THREADS", 128),
        ("regroup", "MAX_BLOCK_N", 48),
        ("kv_sums", "KV_SUMS_THREADS", 128),
    ],
)
def test_an_unsupported_size_does_not_compile(program, macro, size):
    config = PROGRAMS[program]
    flags = [f"-D{macro}={size}" if flag.startswith(f"-D{macro}=") else flag for flag in programs.flags(config)]
    with pytest.raises(KernelError, match=f"static assertion failed with .{macro} must"):
        compiled(config.source, programs.included_sources(config.source), flags)
