"""Compiles CUDA C++ with the NVRTC that ships beside torch."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from ....errors import KernelError

FOLDERS = ("lib", "cuda_nvrtc/lib", "cuda_nvrtc/bin", "cu[0-9]*/lib", "cu[0-9]*/bin/*")
"""Of torch on Windows, then of NVIDIA's wheels for CUDA 12 and 13, on Linux and on Windows."""


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_cubin(name: str, sources: Mapping[str, bytes], flags: Sequence[str]) -> tuple[bytes, str]:
    """Compiles `sources[name]`, which may include the other sources. Returns the cubin and the compiler's log."""
    library = _library()
    headers = {header.encode(): text for header, text in sources.items() if header != name}
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    texts, names = _strings(list(headers.values())), _strings(list(headers))
    _check(library.nvrtcCreateProgram(ctypes.byref(program), sources[name], name.encode(), len(headers), texts, names))
    try:
        failed = library.nvrtcCompileProgram(program, len(flags), _strings([flag.encode() for flag in flags]))
        _check(library.nvrtcGetProgramLogSize(program, ctypes.byref(size)))
        _check(library.nvrtcGetProgramLog(program, log_buffer := ctypes.create_string_buffer(size.value)))
        log = log_buffer.value.decode(errors="replace").strip()
        if failed:
            raise KernelError(f"NVRTC could not compile {name}: {log[:1000] or _error_name(failed)}")
        _check(library.nvrtcGetCUBINSize(program, ctypes.byref(size)))
        _check(library.nvrtcGetCUBIN(program, cubin := ctypes.create_string_buffer(size.value)))
        return cubin.raw, log
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(items: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*items)


def _error_name(status: int) -> str:
    describe = _library().nvrtcGetErrorString
    describe.restype = ctypes.c_char_p
    return str(describe(status).decode())


def _check(status: int) -> None:
    if status:
        raise KernelError(f"NVRTC failed with {_error_name(status)}")


def library_paths(roots: Iterable[Path], major: str, windows: bool) -> list[Path]:
    """What to load, in order, from the first of these package folders (torch's, nvidia's) that has NVRTC."""
    if windows:
        name, builtins = f"nvrtc64_{major}0_0.dll", f"nvrtc-builtins64_{major}*.dll"
    else:
        name, builtins = f"libnvrtc.so.{major}", f"libnvrtc-builtins.so.{major}*"
    for root, folder in itertools.product(roots, FOLDERS):
        for path in root.glob(f"{folder}/{name}"):
            # NVRTC opens its builtins by bare name, which only works once they are loaded.
            return [*path.parent.glob(builtins), path]
    # A torch built against a toolkit, as conda's is, leaves it to the system's search path.
    return [Path(name)]


@functools.cache
def _library() -> ctypes.CDLL:
    nvidia = importlib.util.find_spec("nvidia")
    roots = [Path(torch.__file__).parent, *map(Path, (nvidia and nvidia.submodule_search_locations) or ())]
    # A cubin from another major version than torch's may be too new for the driver.
    major = (torch.version.cuda or "1[2-9]").split(".")[0]
    try:
        return [ctypes.CDLL(str(path)) for path in library_paths(roots, major, sys.platform == "win32")][-1]
    except OSError as error:
        raise KernelError(f"NVRTC, which comes with every CUDA build of torch, could not be loaded: {error}") from error
