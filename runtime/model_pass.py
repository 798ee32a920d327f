"""One pass through a model, the places that its attention calls can have, and which pass this thread is in."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

from ..kernels.call.tokens import Ranges

if TYPE_CHECKING:
    from .head_shares import HeadShares
    from .report.nan_trace import NanTracer
    from .request import Request
    from .run import SamplingRun
    from .schedule import Step
    from .token_orders import PassOrders

CROSS_ATTENTION = "cross-attention is never sparse"
NOT_VIDEO = "text and audio are never sparse"
NOT_MAIN = "refiner blocks, and references in calls of their own, are never sparse"
OTHER_ATTENTION = (CROSS_ATTENTION, NOT_MAIN, NOT_VIDEO)
"""Why a call is certainly not the video's self-attention."""
MAYBE_CROSS_ATTENTION = f"{CROSS_ATTENTION}, and this call could be one"
UNLOCATED = "this sequence may hold text, audio or reference tokens, which must not be skipped"


class SelfAttention(NamedTuple):
    """Over the video."""

    block: int
    """Counted through the whole model: double blocks first, then single ones."""
    keep: Ranges
    """Of the keys. Where there are fewer queries than keys, every query is the video's."""
    call: int = 0
    """Within the block. Some nodes save memory by calling attention for a few heads at a time."""


Place = SelfAttention | str
"""Any other call is described by why it must skip nothing."""


class ModelPass:
    """A host's subclass adds what it needs to find each call's place."""

    def __init__(self, run: SamplingRun, step: Step, blocks: int = 0) -> None:
        self.run, self.step, self.blocks = run, step, blocks
        self.orders: PassOrders | None = None
        self.head_shares: HeadShares | None = None
        self.nan_tracer: NanTracer | None = None
        """Only in a pass that repeats one which went wrong."""
        self.requests: dict[Hashable, Request] = {}
        """Most blocks make the same ones, and making one costs the host more than the rest of the hook."""


class _Current(threading.local):
    """With several cards, a host runs the model in a thread for each."""

    def __init__(self) -> None:
        self.model_pass: ModelPass | None = None


current = _Current()
