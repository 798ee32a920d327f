"""Warns when a model that was trained or distilled with sparse attention runs otherwise, or stops it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import folder_paths

from ...runtime.settings import Settings
from ..models import linear_branches, weight_files
from . import model_files, prompt_graph

SLA_IN_NAME = re.compile(r"(?<![a-z])sla(?![a-z])|turbowan", re.IGNORECASE)
LOADER = "Load Diffusion Model (Attention Patch)"
TO_GO_WITHOUT = (
    "To run without the branch on purpose, use an Attention Patch in mode dense, or in sla with skipped set."
)
STOCK_LOADERS = {
    "UNETLoader": ("unet_name", "diffusion_models", f"load it with {LOADER} instead"),
    "CheckpointLoaderSimple": ("ckpt_name", "checkpoints", f"move it to diffusion_models, and load it with {LOADER}"),
}
HOOK_LORA = ("lora_name", "loras", "apply it with a LoRA loader instead")
"""Of each kind of node that drops a branch: its input, the file's folder and the remedy."""


def warnings_for(settings: Settings, attachments: dict[str, Any]) -> list[str]:
    """For the running sampler, whose model has these attachments."""
    lost = lost_branches(attachments)
    stop_for(lost, settings)
    if branches := attachments.get(linear_branches.ATTACHMENT):
        return lost + [f"{branches.file_name} was trained {how}." for how in _against_training(settings)]
    names = dict.fromkeys(name for node in model_files.model_nodes().values() for name in model_files.names_in(node))
    unmentioned = [name for name in names if not any(name in warning for warning in lost)]
    return lost + _by_name(settings, unmentioned)


def stop_for(problems: list[str], settings: Settings | None) -> None:
    """A branch is left out only where the patch names another formula."""
    is_chosen = settings and (settings.mode == "dense" or (settings.mode == "sla" and settings.skipped != "auto"))
    if problems and not is_chosen:
        raise ValueError(" ".join([*problems, TO_GO_WITHOUT]))


def lost_branches(attachments: dict[str, Any]) -> list[str]:
    """Those that a file has, and the running sampler's model does not."""
    nodes = [(node, STOCK_LOADERS.get(node["class_type"])) for node in model_files.model_nodes().values()]
    # Hooks reach a sampler through its conditioning.
    hooks = (node for node in prompt_graph.upstream().values() if node["class_type"].startswith("CreateHookLora"))
    nodes += [(node, HOOK_LORA) for node in hooks if node["inputs"].get("strength_model") != 0]
    warnings = list(attachments.get(linear_branches.LOST, ()))
    for node, (input_name, folder, remedy) in ((node, facts) for node, facts in nodes if facts):
        if isinstance(file := node["inputs"].get(input_name), str) and has_branch(folder, file):
            name = model_files.base_name(file)
            warnings.append(f"{name} has a linear branch, which {node['class_type']} drops: {remedy}.")
    return warnings


def has_branch(folder: str, file: str) -> bool:
    try:
        names = weight_files.names_as_text(Path(folder_paths.get_full_path_or_raise(folder, file)))
    except (OSError, ValueError):
        return False
    return bool(re.search(r"[._]proj_l\.", names))


def _by_name(settings: Settings, names: list[str]) -> list[str]:
    """Where there is no branch, the names of the model's files are the only sign of distillation."""
    wanted = {"mode sla": settings.mode == "sla", "skipped drop": settings.skipped == "drop"}
    wanted |= {"regroup off": not settings.regroup, "sparse_start 0": settings.sparse_start == 0}
    unmet = ", ".join(name for name, met in wanted.items() if not met)
    return [
        f"By its name, {name} was distilled on top-k attention: set {unmet}."
        f" If it has a linear branch, load it with {LOADER} instead."
        for name in names
        if unmet and SLA_IN_NAME.search(name)
    ]


def _against_training(settings: Settings) -> Iterator[str]:
    if settings.mode != "sla":
        yield f"with SLA, but mode {settings.mode} runs it without: set mode to sla"
    elif settings.skipped != "auto":
        yield f"with a linear branch, which skipped {settings.skipped} leaves out: set skipped to auto"
    else:
        lowest, highest = linear_branches.LOWEST_SPARSITY, linear_branches.SPARSITY
        if not lowest <= round(settings.sparsity, 6) <= highest:
            yield f"with SLA, which is published at sparsity {lowest} to {highest}, not {settings.sparsity:g}"
        if settings.dense_blocks:
            yield "with every block sparse, but those in dense_blocks skip nothing and run without their linear branch"
