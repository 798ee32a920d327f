"""Keeps a card's timings in the cache folder. Whatever goes wrong here costs only another timing."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import json
import logging
import os
import platform
import sys
import uuid
from pathlib import Path

import torch
from torch.backends import cuda

from .. import backends
from ..backends.base import Toolchain
from ..backends.cuda.jit import cache
from ..backends.eager import chunked, flash3
from ..backends.eager.sdpa import guessed_order
from ..cards import PV, Card
from ..planner.timings import Timings

EXACT_NAMES = {*guessed_order(Card("any")), "sdpa", chunked.NAME, flash3.NAME}
MAX_FIGURE = 1e6
"""Of TFLOPS or of a speed-up, and its inverse is the least. Far beyond any card's."""
MAX_BYTES = 1 << 16


def path_for(toolchain: Toolchain) -> Path:
    """Its name stands for all that a speed depends on, so that machines can share a folder."""
    interface = flash3.interface_for(toolchain.card)
    versions = driver_version(), torch.__version__, torch.version.cuda, toolchain.nvrtc, toolchain.triton
    flash3_build = interface and (interface.__name__, os.path.getsize(interface.__file__ or os.devnull))
    enabled = cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    key = repr((toolchain.card, sys.platform, versions, _kernels_digest(), flash3_build, enabled))
    return cache.folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.timings.json"


def load(path: Path) -> Timings:
    """Empty if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(MAX_BYTES))
        exact = {str(name): _positive(tflops) for name, tflops in stored["exact"]}
        kernels = {(str(backend), PV[pv]): _positive(speed) for backend, pv, speed in stored["kernels"]}
        is_known = exact and exact.keys() <= EXACT_NAMES and all(name in backends.BACKENDS for name, _ in kernels)
        return Timings(exact, kernels, _positive(stored["slowest_tflops"])) if is_known else Timings()
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return Timings()


def save(path: Path, timings: Timings) -> None:
    kernels = [(backend, pv.name, speed) for (backend, pv), speed in timings.kernels.items()]
    stored = {"exact": list(timings.exact.items()), "kernels": kernels, "slowest_tflops": timings.slowest_tflops}
    # Renamed into place, so that another process never reads half a file.
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(stored), "utf-8")
        partial.replace(path)
    except OSError as error:
        logging.getLogger("attention_patch").warning("The kernels will be timed at every start: %s", error)
        with contextlib.suppress(OSError):
            partial.unlink()


@functools.cache
def driver_version() -> str | None:
    if torch.version.hip:
        # AMD's driver comes with the operating system's kernel.
        return f"ROCm {torch.version.hip} on {platform.release()}"
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    version = ctypes.create_string_buffer(80)
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    return version.value.decode() or None


@functools.cache
def _kernels_digest() -> str:
    """A checkout changes between releases, so its version would not do."""
    files = Path(backends.__file__).parent.rglob("*")
    sources = sorted(path for path in files if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _positive(figure: float) -> float:
    if isinstance(figure, bool) or not 1 / MAX_FIGURE < figure < MAX_FIGURE:
        raise ValueError(f"{figure} is no speed")
    return figure
