"""Every change that the pack makes to ComfyUI's own code, for want of an official hook.

| what | from when | until |
|---|---|---|
| `load_lora` | The start, because a LoRA's node is cached before any Attention Patch runs | Exit |
| The functions that apply, merge and save weights | The first file with a linear branch | Exit |
| `memory_required` | A patched model is loaded for a run that keeps token orders | It is loaded |
| `optimized_attention`, `pause_malloc_graph` | A patched model's sampler starts | It ends |
| raylight's attention | A pass starts in a worker | It ends |
"""

from __future__ import annotations

import contextlib
import functools
import logging
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from .hook.host import INSIDE_HOOK

Function = Callable[..., Any]

MODEL_PATCHER = "comfy.model_patcher:ModelPatcher"
ATTENTION_NAMES = ("optimized_attention", "optimized_attention_masked")
FUNCTIONS = (FunctionType, functools.partial)
PREFETCH, PAUSE = "comfy.model_prefetch", "pause_malloc_graph"


@contextlib.contextmanager
def guarded(feature: str) -> Iterator[None]:
    """A name that ComfyUI no longer has costs this feature and one line of the log, and nothing else."""
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        _warn_once(f"{feature} is off, because this ComfyUI differs from those that the pack knows ({error}).")


@functools.cache
def _warn_once(text: str) -> None:
    logging.getLogger("attention_patch").warning("Attention Patch: %s", text)


def watch_loras(load_lora: Function) -> None:
    with guarded("Finding linear branches in LoRAs"):
        _wrap(pkgutil.resolve_name("comfy.lora"), "load_lora", load_lora)


def follow_branches(
    add_patches: Function, get_key_patches: Function, state_dict: Function, save_checkpoint: Function, extract: Function
) -> None:
    with guarded("Applying linear branches from LoRAs and merges"):
        _wrap(pkgutil.resolve_name(MODEL_PATCHER), "add_patches", add_patches)
    with guarded("Merging linear branches"):
        _wrap(pkgutil.resolve_name(MODEL_PATCHER), "get_key_patches", get_key_patches)
    with guarded("Saving linear branches"):
        # Other packs' save nodes call the method too, but older releases of ComfyUI lack it.
        if hasattr(patcher := pkgutil.resolve_name(MODEL_PATCHER), "state_dict_for_saving"):
            _wrap(patcher, "state_dict_for_saving", state_dict)
        _wrap(pkgutil.resolve_name("comfy.sd"), "save_checkpoint", save_checkpoint)
    with guarded("Extracting linear branches into a LoRA"):
        # ComfyUI imports its extra nodes under their paths, so only the node leads to its module.
        node = pkgutil.resolve_name("nodes:NODE_CLASS_MAPPINGS")["LoraSave"]
        _wrap(sys.modules[node.__module__], "calc_lora_model", extract)


def _wrap(owner: Any, name: str, wrapper: Function) -> None:
    """`wrapper` gets the original function before its arguments."""
    original, mark = getattr(owner, name), f"attention_patch_wraps_{name}"
    # Or with a second copy of the pack, each LoRA and merge would count twice.
    if hasattr(owner, mark):
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    setattr(owner, mark, True)


@contextlib.contextmanager
def reserving(model: Any, size: int) -> Iterator[None]:
    """Adds to `memory_required`, which is all that ComfyUI asks. Every clone shares `model`, so this is undone."""

    def memory_required(*args: Any, **kwargs: Any) -> float:
        return estimate(*args, **kwargs) + size

    own = vars(model).get("memory_required")
    with guarded("Leaving room for token orders"):
        estimate = model.memory_required
        model.memory_required = memory_required
    try:
        yield
    finally:
        # Loading may have applied another node's patch of this method, which then holds on to ours.
        size = 0
        if vars(model).get("memory_required") is memory_required:
            del model.memory_required
            if own:
                model.memory_required = own


def around_attention(wrap: Callable[[Function], Function]) -> contextlib.AbstractContextManager[None]:
    def if_hooked(function: Function) -> Function:
        # Only what `wrap_attn` made looks for the hook, and is sure to take the options.
        is_hooked = isinstance(function, FunctionType) and INSIDE_HOOK in function.__code__.co_consts
        return wrap(function) if is_hooked else function

    return _replacing(ATTENTION_NAMES, if_hooked)


def around_raylights_attention(wrap: Callable[[Function], Function]) -> contextlib.AbstractContextManager[None]:
    return _replacing(("xfuser_optimized_attention",), wrap, "raylight.")


@contextlib.contextmanager
def _replacing(names: tuple[str, ...], wrap: Callable[[Any], Function], package: str = "") -> Iterator[None]:
    """In every module that has imported the function by name, also one that is imported meanwhile."""
    wrappers: dict[Function, Function] = {}
    try:
        for namespace, name, function in _bindings(names, package):
            namespace[name] = wrappers.setdefault(function, wrap(function))
        yield
    finally:
        originals = {wrapper: function for function, wrapper in wrappers.items()}
        for namespace, name, function in _bindings(names, package):
            namespace[name] = originals.get(function, function)


def _bindings(names: tuple[str, ...], package: str) -> Iterator[tuple[dict[str, Any], str, Function]]:
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(package) and issubclass(type(module), ModuleType):
            # Any ordinary look-up would load a lazy module.
            namespace = object.__getattribute__(module, "__dict__")
            yield from ((namespace, x, namespace[x]) for x in names if type(namespace.get(x)) in FUNCTIONS)


@contextlib.contextmanager
def around_pauses(wrap: Function) -> Iterator[None]:
    """`wrap` gets the original function before its arguments. An older ComfyUI has none."""
    module = sys.modules.get(PREFETCH)
    pause = getattr(module, PAUSE, None)
    if pause is None or getattr(pause, "func", None) is wrap:
        yield
        return
    setattr(module, PAUSE, functools.partial(wrap, pause))
    try:
        yield
    finally:
        setattr(module, PAUSE, pause)
