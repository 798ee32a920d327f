"""One pass through a patched model: finds the place of each call of torch's SDPA, and hands it to the generation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.call.tokens import Ranges
from ..kernels.planner.plan import Refusal
from ..kernels.torch_sdpa import Folded
from ..runtime.model_pass import CROSS_ATTENTION, NOT_MAIN, UNLOCATED, ModelPass, Place, SelfAttention
from ..runtime.report.stopwatch import Stopwatch
from ..runtime.request import Call
from .families import Layout, is_from_diffusers
from .generation import Generation
from .wan_animate import FrameByFrame

OWN_ORDER = "a custom attention processor, or context parallelism, may move the text, which must not be skipped"


class VideoAttention(NamedTuple):
    """A module that attends over the video."""

    module: Any
    block: int
    masks_padded_queries: bool

    @property
    def is_stock(self) -> bool:
        """Whether its tokens lie as diffusers lays them out on one card. On several, the text is cut up among them."""
        processor = self.module.processor
        processor = processor.stock if isinstance(processor, FrameByFrame) else processor
        is_split = getattr(getattr(processor, "_parallel_config", None), "context_parallel_config", None) is not None
        return is_from_diffusers(type(processor).__call__) and not is_split


Caller = VideoAttention | str
"""Of an attention call. Any other module is described by why it is never sparse."""


class SdpaCall(Call):
    fallback = "torch's attention"

    def __init__(self, folded: Folded | Refusal, on_torch: Callable[[], Tensor]) -> None:
        self._on_torch = on_torch
        if isinstance(folded, Refusal):
            self.refusal = folded
        else:
            self.q, self.k, self.v, self.mask, self.causal, self.scale = folded[:6]
            self._unfold = folded.unfold

    def fall_back(self) -> Tensor:
        return self._on_torch()

    def as_result(self, out: Tensor) -> Tensor:
        return self._unfold(out)


class PipelinePass(ModelPass):
    def __init__(self, generation: Generation, blocks: int, model_id: int) -> None:
        super().__init__(generation, generation.step(), blocks)
        self.generation, self.model_id = generation, model_id
        self.outer: ModelPass | None = None
        self.layout: Layout | None = None
        self.references: Ranges = ()
        """Those that must be exact."""
        self.stopwatch: Stopwatch | None = None
        self.was_called = False
        self._calls: Counter[int] = Counter()
        """By block."""

    def attend(self, caller: Caller, folded: Folded | Refusal, on_torch: Callable[[], Tensor]) -> Tensor:
        self.was_called = True
        call = SdpaCall(folded, on_torch)
        if (
            call.mask is not None
            and isinstance(caller, VideoAttention)
            and caller.masks_padded_queries
            and caller.is_stock
        ):
            call.mask = call.mask[:, :, :1]
        is_placed = self.run.settings.mode == "sla" and not call.refusal
        return self.run.attend(self, call, self._locate(caller, call) if is_placed else None)

    def _locate(self, caller: Caller, call: Call) -> Place:
        if isinstance(caller, str):
            return caller
        if self.layout and self.layout.has_text and not caller.is_stock:
            return OWN_ORDER
        tokens = call.k.shape[2]
        if self.layout and self.layout.queries is not None:
            # The words and the references have calls of their own.
            if call.q.shape[2] != self.layout.queries or tokens < self.layout.video:
                return NOT_MAIN
        elif call.q.shape[2] != tokens:
            return CROSS_ATTENTION
        keep = self.layout.keep(tokens, self.references) if self.layout else None
        if keep is None:
            return UNLOCATED
        self._calls[caller.block] += 1
        return SelfAttention(caller.block, keep, self._calls[caller.block] - 1)
