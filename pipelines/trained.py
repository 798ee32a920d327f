"""Finds a linear branch that a model was trained with, and that diffusers would not run."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from .families import is_from_diffusers

BRANCH = "proj_l"
REMEDY = (
    "Give it an attention processor that calls attention_patch.SparseLinearAttention, or run it in ComfyUI."
    ' To go without the branch, pass skipped="summarize".'
)


def check_branch(model: Any) -> None:
    processors = [module.processor for module in model.modules() if hasattr(module, "processor")]
    # A processor of the user's own may run it.
    if not processors or not all(is_from_diffusers(type(processor).__call__) for processor in processors):
        return
    names = [name for name, _ in model.named_parameters()] + _stored_names(model)
    if any(BRANCH in name.split(".") for name in names):
        name = type(model).__name__
        raise ValueError(f"{name} was trained with a linear branch ({BRANCH}), which diffusers leaves out. {REMEDY}")


def _stored_names(model: Any) -> list[str]:
    """diffusers drops the weights that its class lacks, but notes the folder that they came from."""
    source = getattr(getattr(model, "config", None), "_name_or_path", None)
    if not source or not is_from_diffusers(type(model)):
        return []
    from safetensors import SafetensorError, safe_open

    names = []
    # It does not note a `subfolder`.
    folder = Path(source) if Path(source, "config.json").is_file() else Path(source, "transformer")
    for path in folder.glob("diffusion_pytorch_model*.safetensors"):
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            names += file.keys()
    return names
