"""Finds where a result stopped being finite. The costly checks only run on a second pass, once one has gone wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .call_stats import CallStats
from .command_line import command_line

OVERFLOW_ADVICE = "Try --bf16-unet or --fp32-unet, turn LoRAs down, and check that the model's file is whole."
CAUSES = {
    "model inputs": "The latent or the prompt's embedding already held NaN or infinity before the model ran."
    " Check the nodes that make them, and try the text encoder and the VAE in fp32.",
    "attention inputs": "The model's q, k or v already held NaN or infinity, and no earlier attention had made any. "
    + OVERFLOW_ADVICE,
    "attention": "Attention turned finite inputs into NaN or infinity."
    f" Set the mode to dense, and report it with what this line prints: {command_line('doctor')}",
    "model": "Every attention call was finite, and the model then made NaN or infinity elsewhere. " + OVERFLOW_ADVICE,
    "sampler": "Every output of the model was finite, and the sampler made NaN or infinity from them."
    " Try a lower cfg, or another sampler or scheduler.",
}
UNTRACED = "The model's output holds NaN or infinity. If it does so in mode dense too, the cause is not attention."


def is_finite(*values: Any) -> bool:
    # The extremes need no memory, and show any NaN or infinity.
    tensors = [x for x in values if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
    return all(bool(extreme.isfinite()) for x in tensors for extreme in x.aminmax())


class NanTracer:
    """Watches the attention calls of one pass for the first that goes wrong."""

    def __init__(self) -> None:
        self.cause = "model"
        self.stats = CallStats()
        """This pass is not one of the sampler's, so its calls are counted apart."""

    def check(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        if self.cause == "model":
            self.cause = "attention inputs" if not is_finite(q, k, v) else "model" if is_finite(out) else "attention"


def cause(inputs: Iterable[Any], run_again: Callable[[NanTracer], object]) -> str:
    """Of a pass whose output was not finite."""
    if not is_finite(*inputs):
        return "model inputs"
    tracer = NanTracer()
    run_again(tracer)
    return tracer.cause
