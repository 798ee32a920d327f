"""Stops a sampler whose model has a linear branch that no Attention Patch would run."""

from __future__ import annotations

from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from .hook import wrappers
from .models.linear_branches import ATTACHMENT
from .reporting import model_files, prompt_graph, status, training_warnings

KEY = "attention_patch_loader"


def add_to(model: Any) -> None:
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _check)


def _check(executor: Any, *args: Any, **kwargs: Any) -> Any:
    attachments = executor.class_obj.model_patcher.attachments
    patch, branches = attachments.get(wrappers.KEY), attachments.get(ATTACHMENT)
    # The default mode leaves training alone, and is nobody's choice for this model.
    if getattr(patch, "source", None) and (torch.is_grad_enabled() or patch.settings.mode != "sla"):
        patch = None
    problems = training_warnings.lost_branches(attachments)
    if branches and not branches.is_zero() and not (patch and patch.settings.mode == "sla"):
        remedy = "set the Attention Patch's mode to sla" if patch else "add an Attention Patch in mode sla"
        problems.append(
            f"{branches.file_name} was trained with SLA, and its video would be wrong without it: {remedy}."
        )
    loaders = (key for key, node in model_files.model_nodes().items() if node["class_type"] == "AttentionPatchLoader")
    # A patch shows them on its own node.
    status.publish_warnings(next(loaders, None), [] if patch else problems)
    # A LoRA brings a branch into any workflow, and one without our nodes must run as it does without the pack.
    classes = [node["class_type"] for node in prompt_graph.running_prompt().values()]
    if not classes or any(name.startswith("AttentionPatch") for name in classes):
        training_warnings.stop_for(problems, patch and patch.settings)
    return executor(*args, **kwargs)
