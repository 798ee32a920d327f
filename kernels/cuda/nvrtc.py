"""Compiles CUDA C++ with the NVRTC that ships beside torch."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from ..errors import KernelError

OLDEST = (12, 1)


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_cubin(name: str, sources: Mapping[str, bytes], flags: Sequence[str]) -> tuple[bytes, str]:
    """Compiles `sources[name]`, which may include the other sources. Returns the cubin and the compiler's log."""
    library = _library()
    if (found := version()) < OLDEST:
        raise KernelError("the kernels need NVRTC {}.{} or later; torch brought {}.{}".format(*OLDEST, *found))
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


def _folders() -> Iterator[Path]:
    yield Path(torch.__file__).parent / "lib"
    if spec := importlib.util.find_spec("nvidia"):
        for root in spec.submodule_search_locations or ():
            for pattern in ("cu[0-9]*/lib", "cu[0-9]*/bin/*", "cuda_nvrtc/lib", "cuda_nvrtc/bin"):
                yield from Path(root).glob(pattern)


@functools.cache
def _library() -> ctypes.CDLL:
    # A cubin from another major version than torch's may be too new for the driver.
    major = (torch.version.cuda or "1[2-9]").split(".")[0]
    if sys.platform == "win32":
        name, builtins = f"nvrtc64_{major}0_0.dll", f"nvrtc-builtins64_{major}*.dll"
    else:
        name, builtins = f"libnvrtc.so.{major}", f"libnvrtc-builtins.so.{major}*"
    try:
        for folder in _folders():
            for path in folder.glob(name):
                # NVRTC opens its builtins by bare name, which only works once they are loaded.
                for builtins_path in folder.glob(builtins):
                    ctypes.CDLL(str(builtins_path))
                return ctypes.CDLL(str(path))
        return ctypes.CDLL(name)
    except OSError as error:
        raise KernelError(f"NVRTC, which comes with every CUDA build of torch, could not be loaded: {error}") from error
