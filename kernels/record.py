"""What really ran."""

from __future__ import annotations

import functools
import logging
import threading
from dataclasses import dataclass, field

_latest = threading.local()


@dataclass(frozen=True)
class Run:
    """One finished call."""

    requested: str
    """The mode that the caller named."""
    mode: str
    """The arithmetic that ran: never `auto`."""
    backend: str
    """`wgmma`, `mma`, `triton`, `reference`, one of torch's (`cudnn`, `flash`, `efficient`, `sdpa`), or `blockwise`."""
    reason: str | None = None
    """Why this is not exactly what was requested, or None when it is."""
    exact_share: float = field(default=1.0, compare=False)
    """The share of pairs of blocks that `sla` computed exactly, those of `keep` included."""

    @property
    def kernel(self) -> str:
        return f"{self.mode} on {self.backend}"


def last_run() -> Run | None:
    """The calling thread's latest `attention()` call, or None before its first."""
    return getattr(_latest, "run", None)


def record(run: Run) -> None:
    _latest.run = run
    if run.reason and run.requested != "auto":
        _warn_once(run)


@functools.lru_cache(maxsize=256)
def _warn_once(run: Run) -> None:
    logging.getLogger("attention_patch").warning("%s ran as %s: %s", run.requested, run.kernel, run.reason)
