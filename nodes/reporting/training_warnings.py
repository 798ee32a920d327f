"""Warns when a model that was trained or distilled with sparse attention runs otherwise."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..models import linear_branches
from ..settings import Schedule, Settings

SLA_IN_NAME = re.compile(r"(?<![a-z])sla(?![a-z])|turbowan", re.IGNORECASE)


def warnings_for(
    settings: Settings, schedule: Schedule, branches: linear_branches.LinearBranches | None, files: list[str]
) -> list[str]:
    """`files` are the model's own and its LoRAs'. Their names are the only sign of distillation."""
    if branches:
        return [f"{branches.file_name} was trained {how}." for how in _against_training(settings, schedule)]
    wanted = {"mode sla": settings.mode == "sla", "skipped drop": settings.skipped == "drop"}
    wanted |= {"regroup off": not settings.regroup, "sparse_start 0": schedule.start == 0}
    unmet = ", ".join(name for name, met in wanted.items() if not met)
    return [
        f"By its name, {name} was distilled on top-k attention: set {unmet}."
        " If it has a linear branch, load it with Load Diffusion Model (Attention Patch) instead."
        for name in (re.split(r"[\\/]", file)[-1] for file in files)
        if unmet and SLA_IN_NAME.search(name)
    ]


def _against_training(settings: Settings, schedule: Schedule) -> Iterator[str]:
    if settings.mode != "sla":
        yield f"with SLA, but mode {settings.mode} runs it without: set mode to sla"
    elif settings.skipped != "auto":
        yield f"with a linear branch, which skipped {settings.skipped} leaves out: set skipped to auto"
    else:
        if abs(settings.sparsity - linear_branches.SPARSITY) > 1e-6:
            yield f"with SLA, which is published at sparsity {linear_branches.SPARSITY}, not {settings.sparsity:g}"
        if schedule.dense_blocks:
            yield "with every block sparse, but those in dense_blocks run dense and without their linear branch"


def model_files(nodes: Iterable[dict[str, Any]]) -> list[str]:
    used = [node["inputs"] for node in nodes if node["inputs"].get("strength_model") != 0]
    return [name for inputs in used for key in ("unet_name", "lora_name") if isinstance(name := inputs.get(key), str)]
