"""Warns when a model that has a linear branch, or has lost one, is sampled without an Attention Patch."""

from __future__ import annotations

from typing import Any

from comfy.patcher_extension import WrappersMP

from .hook import wrappers
from .models.linear_branches import ATTACHMENT
from .reporting import model_files, status, training_warnings

KEY = "attention_patch_loader"


def add_to(model: Any) -> None:
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _warn)


def _warn(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """The warnings show on our loader. In a workflow without it, only the log has them."""
    attachments = executor.class_obj.model_patcher.attachments
    patch, warnings = attachments.get(wrappers.KEY), []
    # The default mode has no node of its own to show a warning on.
    if not patch or getattr(patch, "source", None):
        warnings = training_warnings.lost_branches(attachments)
        if (branches := attachments.get(ATTACHMENT)) and not (patch and patch.settings.mode == "sla"):
            remedy = "add an Attention Patch in mode sla"
            warnings.append(f"{branches.file_name} was trained with SLA, but is running without it: {remedy}.")
    loaders = (key for key, node in model_files.model_nodes().items() if node["class_type"] == "AttentionPatchLoader")
    status.publish_warnings(next(loaders, None), warnings)
    return executor(*args, **kwargs)
