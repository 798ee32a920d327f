"""Takes a program from its source in csrc/ to a module on a device."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from . import cache, driver, nvrtc

CSRC = Path(__file__).parent.with_name("csrc")
_INCLUDE = re.compile(rb'^#include "(.+)"', re.MULTILINE)


class Program(Protocol):
    """One source file with one set of macros, for one architecture."""

    @property
    def sm(self) -> int: ...

    @property
    def source(self) -> str:
        """Its path under csrc/."""

    @property
    def defines(self) -> Mapping[str, float]: ...

    @property
    def kernels(self) -> dict[str, int]:
        """Each entry point, with the most dynamic shared memory that it is launched with."""

    def __hash__(self) -> int: ...


@functools.cache
def sources() -> dict[str, bytes]:
    """Every file, by its path under csrc/. That is also how they include each other."""
    return {path.relative_to(CSRC).as_posix(): path.read_bytes() for path in sorted(CSRC.rglob("*.cu*"))}


def included_sources(source: str) -> dict[str, bytes]:
    """The file and all that it includes, directly or not, and whatever the macros."""
    every, pending = sources(), [source]
    found: dict[str, bytes] = {}
    while pending:
        name = pending.pop()
        # A missing header is left for the compiler to report.
        if name in every and name not in found:
            found[name] = every[name]
            pending += (header.decode() for header in _INCLUDE.findall(every[name]))
    return found


def flags(program: Program) -> list[str]:
    defines = (f"-D{name}={_literal(value)}" for name, value in program.defines.items())
    return [f"-arch=sm_{_target(program.sm)}", "-std=c++17", *defines]


def _target(sm: int) -> str:
    """wgmma and block-scaled FP8 need their card's own target. That of sm120's family also serves sm121."""
    if sm == 120:
        return "120f" if nvrtc.version() >= (12, 9) else "120a"
    return "90a" if sm == 90 else str(sm)


def _literal(value: float) -> str:
    return f"{value!r}f" if isinstance(value, float) else str(int(value))


def cache_key(program: Program) -> str:
    """All that the cubin depends on."""
    return repr((nvrtc.version(), program.source, flags(program), included_sources(program.source)))


def cubin(program: Program) -> bytes:
    def build() -> bytes:
        return nvrtc.compile_cubin(program.source, included_sources(program.source), flags(program))[0]

    return cache.read_or_build(cache_key(program), build)


@functools.cache
def module(program: Program, device_index: int) -> driver.Module:
    """The program on this device, which must be current."""
    return driver.Module(cubin(program), program.kernels, is_dependent=program.sm == 90)
