"""The part of `doctor` that checks the cache folder, and compiles into it ahead of the first prompt."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

from ..kernels.backends import BACKENDS
from ..kernels.backends.base import Plan
from ..kernels.backends.cuda.backend import CudaBackend
from ..kernels.backends.cuda.jit import cache, programs
from ..kernels.backends.cuda.variants import all_variants
from ..kernels.call.spec import MODES
from ..kernels.planner.machine import Machine
from ..kernels.planner.plan import kernels_to_time, plan_typical_call, typical_call
from .progress import show_progress
from .whole_files import check_writable

MAX_THREADS = 8


def problem() -> str | None:
    try:
        check_writable(cache.folder())
    except OSError as error:
        return error.strerror
    return None


def fill(machine: Machine) -> int:
    """Compiles every variant that a mode can need, or that a timing under another driver can. Returns their number."""
    plans = (plan_typical_call(mode, machine) for mode in MODES)
    kernels = [(chosen.backend, chosen.pv) for chosen in plans if isinstance(chosen, Plan) and chosen.pv]
    kernels += [kernel for mode in MODES for kernel in kernels_to_time(typical_call(mode), machine)]
    of_cuda = (kernel for kernel in set(kernels) if isinstance(BACKENDS[kernel[0]], CudaBackend))
    variants = {variant for kernel in of_cuda for variant in all_variants(machine.card.table_sm, *kernel)}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
        for done, _ in enumerate(pool.map(programs.cubin, variants), 1):
            show_progress("Compiling", done, len(variants))
    return len(variants)
