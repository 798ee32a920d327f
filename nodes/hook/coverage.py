"""Whether the model's self-attention reached the patch, and if not, what kept it away."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.nn import Module

from ...kernels.record import last_run, record
from ...runtime.report.run_report import is_own
from ...runtime.run import SamplingRun
from .call import HOST_KERNEL
from .hooked_pass import Block, HookedPass

NO_HOOK = "Never called: this model does not use ComfyUI's attention hook, or another node keeps it from the hook."
BUILT_IN = {"nodes_sparse_attention": "ComfyUI's Model Sparse Attention"}
"""By the file that defines its hook."""


@dataclass
class Coverage:
    """Of one sampler's run, on all its cards."""

    hook: object
    """What the model calls for attention, while the run lasts."""
    blocks: set[int] = field(default_factory=set)
    """The transformer blocks that ran. A cache node may skip some."""
    latest_blocks: set[int] = field(default_factory=set)
    """Those that have run since this was emptied."""
    attended: set[int] = field(default_factory=set)
    """Those whose self-attention arrived."""
    known: set[int] = field(init=False)
    """Those whose later calls need no look: the same set, until a call may be another's to compute."""
    visits: int = 0
    """Of blocks, over the passes in which another node's hook was in front."""
    taken: int = 0
    """Those in which self-attention did not arrive. A node may take it only at some steps."""
    has_square_call: bool = False
    """Whether any call had as many keys as queries, which needs no knowledge of the model."""
    replaced: dict[int, str | None] = field(default_factory=dict)
    """For a block whose self-attention did not arrive, which of its layers another pack replaced."""
    library_kernel: str | None = None
    """What ran when another pack called the library during a pass, as through our `sageattention`."""
    checked_step: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.known = self.attended

    def look_at_every_call(self) -> None:
        self.known = set()

    @contextlib.contextmanager
    def watching(self, model_pass: HookedPass, blocks: list[Block]) -> Iterator[None]:
        """Notes which blocks ran in a pass, and who else computed attention in it."""
        run, modules = model_pass.run, model_pass.locator.modules
        if has_rival := self.hook is not model_pass.override:
            self.look_at_every_call()
        # The hook's own calls leave no record. Calls of one kind leave the same object, so a copy marks the start.
        if before := copy.copy(last_run()):
            record(before)
        yield
        ran = {block.number for block in blocks if block.has_run}
        for number in ran - self.attended - self.replaced.keys():
            self.replaced[number] = _replaced_layer(modules[number])
        if has_rival:
            with self.lock:
                self.visits += len(ran)
                self.taken += len(ran - model_pass.attended)
        self.blocks |= ran
        self.latest_blocks |= ran
        # A declined call may end in sageattention too.
        took_all = all(is_own(kernel) for kernel, _ in list(run.stats.calls))
        if (latest := last_run()) and latest is not before and took_all:
            self.library_kernel = latest.kernel

    def other_hooks(self, own: object, earlier: object) -> list[str]:
        warnings = []
        if self.hook is not own:
            warnings.append(f"{_name_of(self.hook)} runs in front of this patch, and may keep calls from it.")
        # A node that takes the hook again at every step is both.
        if earlier and (self.hook is own or _name_of(earlier) != _name_of(self.hook)):
            warnings.append(f"This patch took over from {_name_of(earlier)}, which only gets the calls it declines.")
        return warnings

    def why_missed(self, own: object, run: SamplingRun) -> str | None:
        in_front = None if self.hook is own else _name_of(self.hook)
        if not run.stats.calls and in_front:
            text: str | None = f"Never called: a later node replaced this patch with {in_front}."
        elif not run.stats.calls and not self.library_kernel and not any(self.replaced.values()):
            text = NO_HOOK
        else:
            text = self._why_blocks_missed(in_front)
        if text and self.library_kernel:
            text += f" It ran through this pack's sageattention as {self.library_kernel}, without this node's settings."
        return text

    def _why_blocks_missed(self, hook_in_front: str | None) -> str | None:
        """A block may have no self-attention by design, so a miss counts only with a cause, or if it is total."""
        missed = self.blocks - self.attended
        replaced = [cause for block in sorted(missed) if (cause := self.replaced.get(block))]
        if replaced:
            cause = f"{replaced[0]}. Remove that node"
        elif hook_in_front and self.attended and self.taken > len(missed):
            return (
                f"Self-attention did not reach this patch in {self.taken} of {self.visits} calls:"
                f" {hook_in_front} ran those. Remove that node."
            )
        elif hook_in_front and (missed or not self.attended):
            cause = f"{hook_in_front} took the calls. Remove that node"
        elif self.library_kernel and (missed or not self.attended):
            cause = "another node calls sageattention itself. Remove that node"
        elif not self.attended and not self.has_square_call:
            cause = "the model, or a node that patches it, computes it without ComfyUI's attention hook"
        else:
            return None
        where = f" in {len(missed)} of {len(self.blocks)} blocks" if missed and self.attended else ""
        return f"Self-attention did not reach this patch{where}: {cause}."


def _name_of(hook: object) -> str:
    if hook is None:
        return HOST_KERNEL
    return BUILT_IN.get(pack := pack_of(hook), f"the attention of {pack}")


def _replaced_layer(block: Module) -> str | None:
    """Nodes replace a `forward` only while the model is loaded, so this is read during a pass."""
    for name, layer in _attention_layers(block):
        forward = _function_of(layer.forward)
        is_patched = "forward" in vars(layer) and forward is not _function_of(type(layer).forward)
        if is_patched or not _is_defined_in(forward, type(layer).__mro__):
            return f"a node of {pack_of(forward)} replaced {name}"
    return None


def pack_of(function: Any) -> str:
    """Or its file, without this machine's path."""
    function = _function_of(function)
    code = getattr(function, "__code__", None)
    parts = Path(code.co_filename if code else type(function).__module__).parts
    pack = parts[parts.index("custom_nodes") + 1] if "custom_nodes" in parts[:-1] else parts[-1]
    return pack.removesuffix(".py")


def _attention_layers(block: Module) -> Iterator[tuple[str, Module]]:
    for name, layer in block.named_modules():
        own_name = name.rpartition(".")[2]
        if ("attn" in own_name or "attention" in own_name) and "cross" not in own_name:
            yield f"the forward of {name}", layer
    yield "the blocks' forward", block


def _function_of(method: Any) -> Any:
    while isinstance(method, functools.partial):
        method = method.func
    return inspect.unwrap(getattr(method, "__func__", method))


def _is_defined_in(function: Any, classes: Collection[type]) -> bool:
    return getattr(function, "__module__", None) in {kind.__module__ for kind in classes}
