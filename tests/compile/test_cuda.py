"""Every CUDA variant compiles for every architecture, with no GPU, into the instructions that it is named for."""

import ctypes
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from attention_patch import KernelError
from attention_patch.kernels.cards import ARCHITECTURES, PV, Card
from attention_patch.kernels.cuda import job, nvrtc, variants
from attention_patch.kernels.machine import Machine
from attention_patch.kernels.plan import obstacle

REGISTERS = 65536
MAX_SPILLED_BYTES = 192
"""A few registers. An array that lands in local memory is 256 bytes."""
MAX_SPILLED_BY_STAND_INS = 512
"""Hopper's builds of the RTX cards' FP8 and FP16 kernels are slower than exact attention, and there to be tested."""
PV_TYPES = {PV.FP8: "f32.e4m3.e4m3", PV.FP8_HALF: "f16.e4m3.e4m3", PV.INT8: "s32.u8.s8", PV.FP16: "f32.f16.f16"}
KERNELS = [
    (sm, backend, pv)
    for sm, architecture in ARCHITECTURES.items()
    for backend in ("wgmma", "mma")
    for pv in architecture.kernels.get(backend, ())
]


@functools.cache
def compiled(variant):
    # With line information, the cubin carries its PTX.
    return nvrtc.compile_cubin(
        variant.source, variants.sources(), [*variants.flags(variant), "-Xptxas=-v", "-lineinfo"]
    )


@pytest.mark.parametrize(("sm", "backend", "pv"), KERNELS)
def test_every_variant(sm, backend, pv):
    if reason := obstacle(Machine(Card("card", sm), nvrtc.version()), backend, pv):
        pytest.skip(reason)
    most_spilled = MAX_SPILLED_BY_STAND_INS if (sm, backend) == (90, "mma") and pv is not PV.INT8 else MAX_SPILLED_BYTES
    every = list(variants.all_variants(sm, backend, pv))
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(compiled, every))
    for variant, (cubin, log) in zip(every, results, strict=True):
        assert set(re.findall(r"entry function '(\w+)'", log)) == set(variant.kernels), variant
        assert "warning" not in log.lower() and "serialized" not in log, variant
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= most_spilled, variant
        for name, report in re.findall(r"entry function '(\w+)'(.*?Used.*?)$", log, re.DOTALL | re.MULTILINE):
            static = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
            assert static + variant.kernels[name] <= ARCHITECTURES[sm].shared_kilobytes * 1024, variant
        if isinstance(variant, variants.Attend):
            check_products(variant, cubin, log)


def check_products(variant, cubin, log):
    tiles = variant.tiles
    instruction = rb"wgmma\.mma_async\.sync\.aligned\.\w+" if tiles.wgmma else rb"\bmma\.sync\.aligned\.\w+\.row\.col"
    products = {types.decode() for types in re.findall(instruction + rb"\.(\w+\.\w+\.\w+)", cubin)}
    rotation = set() if tiles.wgmma else {"f32.bf16.bf16" if tiles.bf16 else "f32.f16.f16"}
    assert products == {"s32.s8.s8", PV_TYPES[tiles.pv], *rotation}, variant
    if tiles.wgmma:
        # With fewer registers at launch, the consumers would wait for theirs for ever.
        assert f"Used {REGISTERS // variant.threads // variant.blocks_at_once // 8 * 8} registers" in log, variant


@pytest.mark.parametrize(
    "tiles", [variants.Prepare(90, True, PV.FP8, 64, True), variants.Prepare(80, False, PV.FP16, 128, True, 64)]
)
def test_python_and_cuda_agree_on_the_layout(tiles):
    facts = [f"sizeof(Channels) == {job.channels_bytes(tiles.head_dim)}"]
    for mirror in (job.Job, job.Pinned, job.Linear, job.LinearJob, job.Side, job.RegroupJob):
        name = mirror.__name__
        facts += [
            f"__INTADDR__(&(({name}*)0)->{field}) == {getattr(mirror, field).offset}" for field, _ in mirror._fields_
        ]
        facts.append(f"sizeof({name}) == {ctypes.sizeof(mirror)}")
    facts += [f"TILE_BIAS == {tiles.tile_bytes(False)}", f"GENERAL_TILE_BYTES == {tiles.tile_bytes(True)}"]
    source = "".join(f'#include "{name}"\n' for name in ("job.cuh", "sides.cuh", "linear_keys.cu"))
    source += "".join(f'static_assert({fact}, "{fact}");\n' for fact in facts)
    assert nvrtc.compile_cubin("layout.cu", variants.sources() | {"layout.cu": source.encode()}, variants.flags(tiles))[
        0
    ]


def test_a_compile_error_is_a_python_error():
    with pytest.raises(KernelError, match=r"broken\.cu.*undefined"):
        nvrtc.compile_cubin("broken.cu", {"broken.cu": b"__global__ void f() { missing(); }"}, ["-arch=sm_90a"])


@pytest.mark.parametrize(
    ("major", "folder", "builtins", "library"),
    [
        ("12", "torch/lib", "nvrtc-builtins64_128.dll", "nvrtc64_120_0.dll"),
        ("13", "torch/lib", "nvrtc-builtins64_130.dll", "nvrtc64_130_0.dll"),
        ("12", "nvidia/cuda_nvrtc/bin", "nvrtc-builtins64_128.dll", "nvrtc64_120_0.dll"),
        ("13", "nvidia/cu13/bin/x86_64", "nvrtc-builtins64_130.dll", "nvrtc64_130_0.dll"),
        ("12", "nvidia/cuda_nvrtc/lib", "libnvrtc-builtins.so.12.8", "libnvrtc.so.12"),
        ("13", "nvidia/cu13/lib", "libnvrtc-builtins.so.13.0", "libnvrtc.so.13"),
    ],
)
def test_where_nvrtc_is_found_on_windows_and_linux(tmp_path, major, folder, builtins, library):
    roots, windows = [tmp_path / "torch", tmp_path / "nvidia"], library.endswith(".dll")
    assert nvrtc.library_paths(roots, major, windows) == [Path(library)]
    (tmp_path / folder).mkdir(parents=True)
    decoys = ["nvrtc64_120_0.alt.dll", "libnvrtc.alt.so.13", "libnvrtc-builtins.alt.so.13.0", "nvrtc64_112_0.dll"]
    for name in (builtins, library, *decoys):
        (tmp_path / folder / name).touch()
    assert nvrtc.library_paths(roots, major, windows) == [tmp_path / folder / name for name in (builtins, library)]
