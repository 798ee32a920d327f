"""Follows a pass through a ComfyUI model's layers, with hooks that torch.compile traces without a break.

A graph that read a block's number would be compiled again for each block. So a hook only passes on a `Block`, whose
tensor the graph hands to the attention operator.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from ...runtime.model_pass import ModelPass, current
from ...runtime.schedule import Step
from ..models.blocks import uncompiled
from ..models.locator import Locator
from .host import MODELS_CHOICE, PREFERRED, SLOT, Attention

if TYPE_CHECKING:
    from .override import Override

NO_BLOCK = -1


class Block:
    """A transformer block, in one pass."""

    def __init__(self, number: int) -> None:
        self.number, self.number_tensor = number, _number_tensor(number)
        self.has_run = False


class HookedPass(ModelPass):
    def __init__(self, override: Override, step: Step, options: dict[str, Any], locator: Locator) -> None:
        super().__init__(override.run, step, locator.blocks)
        self.override, self.locator = override, locator
        self.options = options.copy()
        """The sampler's `transformer_options`, before the model adds to them."""
        self.block = Block(NO_BLOCK)
        """The latest that was entered."""
        self.attended: set[int] = set()
        """The blocks whose self-attention was seen to arrive."""
        self.catches_calls = False
        """Only within the model's layers, because a patch may run a VAE or an encoder between them."""

    @contextlib.contextmanager
    def following(self, model: Module, modules: Sequence[Module]) -> Iterator[list[Block]]:
        """Makes this the current pass, and yields a `Block` for each of `modules`. Clones share them: no hook stays."""
        blocks = [Block(number) for number in range(len(modules))]
        # Other layers lie in lists of their own, as VACE's do. Deeper lists belong to encoders that the model carries.
        lists = [child for child in uncompiled(model).children() if isinstance(child, ModuleList)]
        layers: dict[Module, Block | None] = {uncompiled(layer): None for one in lists for layer in one.children()}
        layers.update(zip(map(uncompiled, modules), blocks, strict=True))
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, current, "model_pass", current.model_pass)
            current.model_pass = self
            for layer, block in layers.items():
                undo.enter_context(layer.register_forward_pre_hook(functools.partial(_enter, block)))
                undo.enter_context(layer.register_forward_hook(_leave))
                if self.run.branches and torch.is_grad_enabled():
                    undo.enter_context(layer.register_forward_pre_hook(_with_own_options, with_kwargs=True))
            yield blocks


def catching_stray_calls(attention: Attention) -> Attention:
    """Brings to the hook the calls that reach ComfyUI's attention without `transformer_options`.

    Cache nodes replace a model's loop over its blocks and leave the options out, and some models never pass them.
    """

    def catcher(*args: Any, **kwargs: Any) -> Tensor:
        model_pass = current.model_pass
        if not isinstance(model_pass, HookedPass) or not model_pass.catches_calls:
            return attention(*args, **kwargs)
        options = kwargs.get("transformer_options")
        # A node that took the hook out of the sampler's own options meant the call to go without it.
        if options is None or (SLOT not in options and "sigmas" not in options):
            kwargs["transformer_options"] = model_pass.options
        if torch.compiler.is_dynamo_compiling() and kwargs.get(PREFERRED) is not None:
            kwargs[MODELS_CHOICE] = kwargs[PREFERRED].function
        # Another node's hook may call this name again, to get ComfyUI's own attention.
        model_pass.catches_calls = False
        try:
            return attention(*args, **kwargs)
        finally:
            model_pass.catches_calls = True

    # Packs reach the function behind the hook through `__wrapped__`, so the attributes stay the original's.
    functools.update_wrapper(catcher, attention)
    vars(catcher).update(vars(attention))
    return catcher


def _enter(block: Block | None, *_: Any) -> None:
    model_pass = current.model_pass
    if isinstance(model_pass, HookedPass):
        model_pass.catches_calls = True
        if block is not None:
            model_pass.block = block
            block.has_run = True


def _with_own_options(_layer: Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Gradient checkpointing runs a block again after the pass, when the shared options would name the last block."""
    return args, {name: dict(x) if name == "transformer_options" else x for name, x in kwargs.items()}


def _leave(*_: Any) -> None:
    model_pass = current.model_pass
    if isinstance(model_pass, HookedPass):
        model_pass.catches_calls = False


@functools.cache
def _number_tensor(number: int) -> Tensor:
    # Tensors made in and out of inference mode would each get a compiled graph of their own.
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")
