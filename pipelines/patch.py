"""`apply()`, which is the Attention Patch node for diffusers, and the handle that it returns."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module

from ..runtime.settings import Settings
from .families import TRAINING_TIMESTEPS, family_of, uncompiled
from .generation import Generation
from .model_patch import ModelPatch
from .trained import check_branch

DENOISERS = ("transformer", "unet")
"""In the names of a pipeline's components. Its text encoders and its VAE stay exact."""
NEVER_RAN = "No patched model has finished a pass yet."
REPLACED = "A later apply() replaced this patch."

_model_patches: weakref.WeakSet[ModelPatch] = weakref.WeakSet()
"""Each is held by its model alone, so that no handle keeps a model's weights in memory."""


def apply(
    pipeline_or_module: Any,
    mode: str = "auto",
    *,
    sparsity: float = Settings.sparsity,
    sparse_start: float = Settings.sparse_start,
    sparse_end: float = 1.0,
    dense_blocks: str | Iterable[int] = "",
    skipped: str = "auto",
    regroup: bool = True,
    strict: bool = False,
    max_error: float | None = Settings.max_error,
    references: str = Settings.references,
    scheduler: Any = None,
    forecast: float = Settings.forecast,
) -> Patch:
    """Runs the attention of a diffusers pipeline's denoisers, or of one model, on our kernels. It patches in place.

    The settings are the Attention Patch node's. `scheduler` tells a bare model where each step lies in the schedule,
    and a pipeline's own is found. A second call replaces the first.
    """
    if not isinstance(dense_blocks, str):
        dense_blocks = ",".join(map(str, dense_blocks)) if isinstance(dense_blocks, Iterable) else str(dense_blocks)
    settings = Settings.read(
        mode=mode,
        sparsity=sparsity,
        sparse_start=sparse_start,
        sparse_end=sparse_end,
        dense_blocks=dense_blocks,
        skipped=skipped,
        regroup=bool(regroup),
        strict=bool(strict),
        max_error=max_error,
        references=references,
        forecast=forecast,
    )
    if scheduler is not None and not hasattr(scheduler, "set_timesteps"):
        raise TypeError(f"scheduler must be one of diffusers' schedulers, not {type(scheduler).__name__}")
    models = _denoisers(pipeline_or_module)
    if settings.mode != "dense" and settings.skipped == "auto":
        for model in models:
            check_branch(model)

    # Read at each pass, because users swap a pipeline's scheduler.
    owner = weakref.ref(pipeline_or_module)
    patch = Patch(settings, lambda: scheduler or getattr(owner(), "scheduler", None))
    if ratio := getattr(getattr(pipeline_or_module, "config", None), "boundary_ratio", None):
        patch.boundary = ratio * TRAINING_TIMESTEPS
    covered = {module for model in models for module in model.modules()}
    for earlier in [earlier for earlier in _model_patches if earlier.model in covered]:
        earlier.patch.warnings.append(REPLACED)
        earlier.patch.generation.end()
        _take_off(earlier)
    _model_patches.update([ModelPatch(model, outer, patch) for model, outer in models.items()])
    return patch


class Patch:
    """What `apply()` returns. In a `with` statement, it is removed at the end."""

    def __init__(self, settings: Settings, scheduler: Callable[[], Any]) -> None:
        self.settings, self.scheduler = settings, scheduler
        self.generation = Generation(settings, torch.device("cpu"))
        self.boundary: float | None = None
        """The timestep under which a second expert runs."""
        self.warnings = self.generation.warnings.copy()

    def report(self) -> dict[str, Any]:
        """Attention Report's JSON, of the latest generation or, without a scheduler, of all. Waits for the device."""
        return self.generation.report(*self.warnings, *([] if self.generation.passes else [NEVER_RAN]))

    def remove(self) -> None:
        """Leaves the models as they were, and the report as it is."""
        for own in [own for own in _model_patches if own.patch is self]:
            _take_off(own)
        self.generation.end()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def generation_on(self, device: torch.device) -> Generation:
        """The one that a pass which starts now belongs to."""
        timesteps, latest = getattr(self.scheduler(), "timesteps", None), self.generation
        if timesteps is not latest.timesteps or not (latest.passes or device == latest.device):
            latest.end()
            self.generation = Generation(self.settings, device, timesteps)
        return self.generation


def _take_off(model_patch: ModelPatch) -> None:
    model_patch.remove()
    _model_patches.discard(model_patch)


def _denoisers(target: Any) -> dict[Module, Module]:
    """Each with the module that the pipeline calls for it."""
    if isinstance(target, Module):
        given = [target]
    elif isinstance(components := getattr(target, "components", None), dict):
        named = [part for name, part in components.items() if any(word in name for word in DENOISERS)]
        given = [part for part in named if isinstance(part, Module)]
        if not given:
            raise ValueError(f"{type(target).__name__} has no transformer or unet; pass the model to patch instead")
    else:
        raise TypeError(f"apply takes a diffusers pipeline or a torch.nn.Module, not {type(target).__name__}")
    # A known model may lie inside a wrapper, such as PEFT's.
    return {
        model: outer for outer in given for model in list(filter(family_of, outer.modules())) or [uncompiled(outer)]
    }
