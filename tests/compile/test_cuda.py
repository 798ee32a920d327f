"""The CUDA variants compile for every architecture, with no GPU, into the instructions that they are named for.

There are three tiers: one variant of each program, then enough to cover every pair of options, and then the rest.
The second has each card's defaults too, and runs only after a change.
Turing has no pairs: its sources are those of the other cards, but for its wrappers and loaders.
"""

import dataclasses
import itertools
import re
from collections import defaultdict

import pytest
from cuda_compiler import compiled

from attention_patch.kernels.backends import BACKENDS
from attention_patch.kernels.backends.base import Toolchain
from attention_patch.kernels.backends.cuda.config import AttentionConfig, KvSumsConfig, PrepareConfig, RegroupConfig
from attention_patch.kernels.backends.cuda.jit import nvrtc, programs
from attention_patch.kernels.backends.cuda.sparse.config import SparseAttentionConfig, SparsePrepareConfig
from attention_patch.kernels.backends.cuda.variants import all_variants
from attention_patch.kernels.cards import ARCHITECTURES, PV, Card

TURING = 75
REGISTERS = 65536
MAX_SPILLED_BYTES = 192
"""A few registers. An array that lands in local memory is 256 bytes."""
MAX_SPILLED_BY_STAND_INS = 512
"""Hopper's builds of the RTX cards' FP8 and FP16 kernels are slower than exact attention, and there to be tested."""
PV_TYPES = {PV.FP8: "f32.e4m3.e4m3", PV.FP8_HALF: "f16.e4m3.e4m3", PV.INT8: "s32.u8.s8", PV.FP16: "f32.f16.f16"}
PV_TYPES[PV.FP16_HALF] = "f16.f16.f16"


def kernels_by_variant():
    """Every variant, with the (backend, pv) of each kernel that can need it."""
    kernels = defaultdict(list)
    for (sm, architecture), backend in itertools.product(ARCHITECTURES.items(), ("wgmma", "mma", "mma75")):
        for pv in architecture.kernels.get(backend, ()):
            for variant in all_variants(sm, backend, pv):
                kernels[variant].append((backend, pv))
    return dict(kernels)


def options(variant):
    """Its fields and those of its tiles, so that a new field is covered as soon as it exists."""
    fields = dataclasses.asdict(variant)
    return fields.pop("tiles", {}) | fields


def variant_id(variant):
    words = (f"{name}={getattr(value, 'name', value)}" for name, value in options(variant).items())
    return "-".join([variant.source, *words])


def option_pairs(variant):
    return {(variant.sm, variant.source, *pair) for pair in itertools.combinations(options(variant).items(), 2)}


def cover_pairs(variants, already_chosen):
    """Keeps taking the variant that has the most pairs still missing, and among equals the first."""
    covered = set().union(*map(option_pairs, already_chosen))
    missing = {variant: option_pairs(variant) - covered for variant in variants}
    chosen = []
    while missing := {variant: pairs for variant, pairs in missing.items() if pairs}:
        chosen.append(max(missing, key=lambda variant: len(missing[variant])))
        covered = missing[chosen[-1]]
        missing = {variant: pairs - covered for variant, pairs in missing.items()}
    return chosen


def one_of_each_program(tiles):
    """What a sparse call of a video model runs."""
    attention = AttentionConfig.choose(tiles, query_block_size=128, masked=True)
    units = dataclasses.replace(tiles, gathered=True)
    sparse = SparsePrepareConfig(units), SparseAttentionConfig.choose(units, query_block_size=128, masked=False)
    return [tiles, attention, RegroupConfig.matching(tiles), KvSumsConfig.matching(tiles), *sparse]


def default_attention(sm):
    """What `auto` and `sla` run for a video model on this card's fastest kernel."""
    backend, speeds = next(iter(ARCHITECTURES[sm].kernels.items()))
    tiles = PrepareConfig(sm, backend == "wgmma", max(speeds, key=speeds.get), 128, bf16=True, turing=sm == TURING)
    sparse = SparseAttentionConfig.choose(dataclasses.replace(tiles, gathered=True), query_block_size=128, masked=False)
    return AttentionConfig.choose(tiles, query_block_size=None, masked=False), sparse


VARIANTS = kernels_by_variant()
QUICK = [
    *one_of_each_program(PrepareConfig(89, False, PV.FP8_HALF, head_dim=128, bf16=True)),
    *one_of_each_program(PrepareConfig(90, True, PV.FP8, head_dim=128, bf16=True)),
    *one_of_each_program(PrepareConfig(TURING, False, PV.INT8, head_dim=128, bf16=False, turing=True)),
    # The smallest program that multiplies bf16.
    KvSumsConfig(TURING, head_dim=64, bf16=True, turing=True),
]
PAIRWISE = cover_pairs([variant for variant in VARIANTS if variant.sm != TURING], QUICK)
PAIRWISE += [variant for sm in ARCHITECTURES for variant in default_attention(sm) if variant not in QUICK + PAIRWISE]
CHOSEN = {*QUICK, *PAIRWISE}
REST = [variant for variant in VARIANTS if variant not in CHOSEN]


@pytest.mark.parametrize("variant", QUICK, ids=variant_id)
def test_one_variant_of_each_program(variant):
    check_variant(variant)


@pytest.mark.on_change(
    "NVRTC {}.{}".format(*nvrtc.version()),
    files=["kernels/backends/cuda/csrc/**/*.cu*"],
    values=[(programs.flags(x), x.kernels, VARIANTS[x], ARCHITECTURES[x.sm].shared_kilobytes) for x in PAIRWISE],
)
@pytest.mark.parametrize("variant", PAIRWISE, ids=variant_id)
def test_every_pair_of_options(variant):
    check_variant(variant)


@pytest.mark.every_variant
@pytest.mark.parametrize("variant", REST, ids=variant_id)
def test_every_other_variant(variant):
    check_variant(variant)


def test_every_kernel_first_waits_for_those_before_it():
    starts = [x for text in programs.sources().values() for x in re.findall(rb"(?m)^KERNEL.*\s+void .*\s+(.*);", text)]
    assert len(starts) >= len({name for variant in QUICK for name in variant.kernels})
    assert set(starts) == {b"wait_for_earlier_kernels()"}


def test_the_first_tier_has_every_program():
    assert {variant.source for variant in QUICK} == {name for name in programs.sources() if name.endswith(".cu")}
    assert set(QUICK) <= set(VARIANTS)


@pytest.mark.parametrize("sm", [sm for sm in ARCHITECTURES if sm != TURING])
def test_the_first_two_tiers_cover_every_pair_of_options(sm):
    every = [{"source": variant.source, **options(variant)} for variant in VARIANTS if variant.sm == sm]
    chosen = [{"source": variant.source, **options(variant)} for variant in QUICK + PAIRWISE if variant.sm == sm]
    names = set().union(*every)
    assert names >= {"wgmma", "pv", "head_dim", "bf16", "block_n", "block_m", "has_mask", "gathered"}
    for first, second in itertools.combinations(names, 2):
        wanted = {(row["source"], row.get(first), row.get(second)) for row in every}
        assert {(row["source"], row.get(first), row.get(second)) for row in chosen} == wanted, (first, second)


def check_variant(variant):
    toolchain = Toolchain(Card("card", variant.sm), nvrtc.version())
    reasons = [BACKENDS[backend].unavailable(toolchain, pv) for backend, pv in VARIANTS[variant]]
    if all(reasons):
        pytest.skip(reasons[0])
    _, log, instructions = compiled(variant.source, programs.included_sources(variant.source), programs.flags(variant))

    reports = dict(re.findall(r"entry function '(\w+)'(.*?Used.*?)$", log, re.DOTALL | re.MULTILINE))
    assert set(re.findall(r"entry function '(\w+)'", log)) == set(reports) == set(variant.kernels)
    assert "warning" not in log.lower() and "serialized" not in log
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= max_spilled_bytes(variant)
    for name, report in reports.items():
        static = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
        assert static + variant.kernels[name] <= ARCHITECTURES[variant.sm].shared_kilobytes * 1024, name
    if isinstance(variant, AttentionConfig):
        check_attention(variant, log, instructions)


def max_spilled_bytes(variant):
    is_stand_in = variant.sm == 90 and all(backend == "mma" and pv is not PV.INT8 for backend, pv in VARIANTS[variant])
    return MAX_SPILLED_BY_STAND_INS if is_stand_in else MAX_SPILLED_BYTES


def check_attention(variant, log, instructions):
    tiles = variant.tiles
    opening = r"wgmma\.mma_async\.sync\.aligned\.\w+" if tiles.wgmma else r"\bmma\.sync\.aligned\.\S+\.row\.col"
    types = set(re.findall(opening + r"\.(\w+\.\w+\.\w+)", " ".join(instructions)))
    rotation = set() if tiles.wgmma else {"f32.bf16.bf16" if tiles.bf16 and not tiles.turing else "f32.f16.f16"}
    assert types == {"s32.s8.s8", PV_TYPES[tiles.pv], *rotation}
    is_block_scaled = any("block_scale" in instruction for instruction in instructions)
    assert is_block_scaled == (tiles.sm == 120 and tiles.pv is PV.FP8)
    if tiles.wgmma:
        # With fewer registers at launch, the consumers would wait for theirs for ever.
        assert f"Used {REGISTERS // variant.threads // variant.ctas_per_sm // 8 * 8} registers" in log
