"""Loads cubins and launches their kernels through the CUDA driver."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import torch

from ....errors import KernelError

_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8
"""CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"""


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("shape", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


_DEPENDENT_LAUNCH = _LaunchAttribute(6, (1,))
"""CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION. A kernel's launch then overlaps the one before."""


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise KernelError(f"the CUDA driver could not be loaded: {error}") from error


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        # Memory may be free again later, so that is no reason to give up on a kernel.
        error = torch.cuda.OutOfMemoryError if status == _OUT_OF_MEMORY else KernelError
        raise error(f"{function} failed with {name.value.decode() if name.value else status}")


@functools.cache
def _primary_context(device_index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), device_index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


class on_device:
    """Makes torch's context for this device current: the thread may have another's, or none yet."""

    def __init__(self, device_index: int) -> None:
        self._context = _primary_context(device_index)

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def current_stream(device_index: int) -> int:
    # What Triton's launcher calls too. The public way builds an object, which takes ten times as long.
    return torch._C._cuda_getCurrentRawStream(device_index)


class Module:
    """A cubin on the device that is current when it is made. It stays loaded for the life of the process."""

    def __init__(self, cubin: bytes, dynamic_shared_bytes: dict[str, int], is_dependent: bool = False) -> None:
        """`dynamic_shared_bytes` names the kernels, each with the most that it will be launched with.

        With `is_dependent`, each kernel must itself wait for those before it.
        """
        self._attributes = ctypes.addressof(_DEPENDENT_LAUNCH), is_dependent
        module = ctypes.c_void_p()
        _call("cuModuleLoadData", ctypes.byref(module), cubin)
        self._kernels = {name: ctypes.c_void_p() for name in dynamic_shared_bytes}
        for name, kernel in self._kernels.items():
            _call("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
            _call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_BYTES, dynamic_shared_bytes[name])

    def launch(
        self, name: str, argument: ctypes.Structure, stream: int, blocks: int, threads: int, shared_bytes: int = 0
    ) -> None:
        arguments = ctypes.byref(ctypes.c_void_p(ctypes.addressof(argument)))
        config = _LaunchConfig((blocks, 1, 1, threads, 1, 1, shared_bytes), stream, *self._attributes)
        _call("cuLaunchKernelEx", ctypes.byref(config), self._kernels[name], arguments, None)
