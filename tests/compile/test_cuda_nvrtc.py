"""NVRTC is found where torch's builds put it, and its errors reach Python."""

from pathlib import Path

import pytest

from attention_patch import KernelError
from attention_patch.kernels.backends.cuda.jit import nvrtc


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
