"""Keeps what outlives a block out of the record that newer ComfyUIs make of each block's allocations, and replay.

Scratch space and outputs belong in the record, where they share pages with the rest of the block. It takes sizes that
change from step to step, but not a tensor that is left at the block's end, as token orders and measurements are.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..host_patches import PAUSE, PREFETCH, around_pauses

Pause = Callable[..., contextlib.AbstractContextManager[None]]


class _Pauses(threading.local):
    depth = 0


_models_pauses = _Pauses()


def pause() -> Pause | None:
    """No tensor of the model's may be freed within one: the record would not learn of it."""
    found = getattr(sys.modules.get(PREFETCH), PAUSE, None)
    return None if found is None or _models_pauses.depth else found


def respecting_pauses() -> contextlib.AbstractContextManager[None]:
    """Pauses do not nest, so the end of ours would end one that the model has put around a whole block."""
    return around_pauses(_CountedPause)


class _CountedPause:
    """As ComfyUI's, it can be entered again and again."""

    def __init__(self, pause: Pause, *args: Any, **kwargs: Any) -> None:
        self._pause = pause(*args, **kwargs)

    def __enter__(self) -> None:
        self._pause.__enter__()
        _models_pauses.depth += 1

    def __exit__(self, *error: Any) -> None:
        _models_pauses.depth -= 1
        self._pause.__exit__(*error)
