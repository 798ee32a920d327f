"""Every CUDA variant compiles, with no GPU, into the instructions that it is named for; and the cache is safe."""

import ctypes
import re

import pytest

from attention_patch import KernelError
from attention_patch.kernels.cuda import cache, job, nvrtc, variants

HOPPER_SHARED_BYTES = 227 * 1024
REGISTERS = 65536


@pytest.mark.parametrize("variant", list(variants.all_variants()), ids=repr)
def test_variant(variant):
    flags = [*variants.flags(variant), "-Xptxas=-v"]
    cubin, log = nvrtc.compile_cubin(variant.source, variants.sources(), flags)
    assert cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"entry function '(\w+)'", log)) == set(variant.kernels)
    assert "warning" not in log.lower() and "serialized" not in log
    static = max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0)
    assert static + max(variant.kernels.values()) <= HOPPER_SHARED_BYTES
    if isinstance(variant, variants.Attend):
        assert "0 bytes stack frame, 0 bytes spill stores" in log
        # With fewer registers at launch, the consumers would wait for theirs for ever.
        assert f"Used {REGISTERS // (128 * (variant.consumers + 1)) // 8 * 8} registers" in log


@pytest.mark.parametrize(("half_accumulator", "accumulator"), [(False, "f32"), (True, "f16")])
def test_sage2_plus_plus_really_accumulates_in_fp16(half_accumulator, accumulator):
    variant = variants.Attend(variants.Prepare(128, True, half_accumulator), sparse=False)
    # With line information, the cubin carries its PTX.
    cubin, _ = nvrtc.compile_cubin(variant.source, variants.sources(), [*variants.flags(variant), "-lineinfo"])
    products = set(re.findall(rb"wgmma\.mma_async\.sync\.aligned\.m64n\d+k32\.(\S+)", cubin))
    assert products == {b"s32.s8.s8", f"{accumulator}.e4m3.e4m3".encode()}


@pytest.mark.parametrize("head_dim", [64, 128])
def test_python_and_cuda_agree_on_the_layout(head_dim):
    facts = [f"__INTADDR__(&((Job*)0)->{name}) == {getattr(job.Job, name).offset}" for name, _ in job.Job._fields_]
    facts += [f"sizeof(Job) == {ctypes.sizeof(job.Job)}", f"sizeof(Channels) == {job.channels_bytes(head_dim)}"]
    facts += [f"TILE_BYTES == {job.tile_bytes(head_dim)}"]
    source = '#include "job.cuh"\n' + "".join(f'static_assert({fact}, "{fact}");\n' for fact in facts)
    flags = variants.flags(variants.Prepare(head_dim, True, False))
    assert nvrtc.compile_cubin("layout.cu", variants.sources() | {"layout.cu": source.encode()}, flags)[0]


def test_a_compile_error_is_a_python_error():
    with pytest.raises(KernelError, match=r"broken\.cu.*undefined"):
        nvrtc.compile_cubin("broken.cu", {"broken.cu": b"__global__ void f() { missing(); }"}, ["-arch=sm_90a"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_the_cache_follows_the_variant_and_the_source(folder, monkeypatch):
    compiled = []
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: compiled.append(1) or (bytes(len(compiled)), ""))
    first, second = list(variants.all_variants())[:2]
    assert [len(variants.cubin(variant)) for variant in (first, second, first, second)] == [1, 2, 1, 2]
    edited = variants.sources() | {"common.cuh": b"// edited"}
    monkeypatch.setattr(variants, "sources", lambda: edited)
    assert len(variants.cubin(first)) == 3


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_built_again(folder, damage):
    cache.read_or_build("key", lambda: b"first")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read_or_build("key", lambda: b"second") == b"second"
    assert cache.read_or_build("key", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written(folder, caplog):
    folder.write_text("a file in the way")
    assert cache.read_or_build("key", lambda: b"built") == b"built"
    assert "compiled at every start" in caplog.text
