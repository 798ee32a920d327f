"""The loader node: ComfyUI's own, and SLA checkpoints besides."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
import torch
from comfy_api.latest import io

from . import branch_tracking
from .models import checkpoint, linear_branches, weight_files
from .models.load_check import LoadCheck
from .reporting import results

WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
SIZE_MISMATCH = re.compile(r"size mismatch for (\S+): .*?Size\(\[(.*?)\]\).*?Size\(\[(.*?)\]\)")


class AttentionPatchLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = folder_paths.get_filename_list("diffusion_models")
        return io.Schema(
            node_id="AttentionPatchLoader",
            display_name="Load Diffusion Model (Attention Patch)",
            category="model/loaders",
            description="Loads any diffusion model, and keeps the linear branch of one that was trained with SLA.",
            inputs=[
                io.Combo.Input("unet_name", options=files, tooltip="A file in models/diffusion_models."),
                io.Combo.Input(
                    "weight_dtype",
                    options=list(WEIGHT_DTYPES),
                    default="default",
                    tooltip="How the weights are held, as in ComfyUI's loader. A linear branch stays in fp32.",
                ),
                io.Combo.Input(
                    "block_size",
                    options=["auto", *linear_branches.BLOCK_SIZES],
                    default="auto",
                    optional=True,
                    tooltip="The blocks on which a model was trained with SLA, as queries x keys. auto: what the file"
                    " says, and otherwise 128x64, as in every published model.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model. One trained with SLA needs an Attention Patch in mode sla.")],
        )

    @classmethod
    def execute(cls, unet_name: str, weight_dtype: str = "default", block_size: str = "auto") -> io.NodeOutput:
        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        model = load(path, dict(WEIGHT_DTYPES[weight_dtype]), block_size)
        if not (branches := model.attachments.get(linear_branches.ATTACHMENT)):
            return io.NodeOutput(model)
        size, feature_map = branches.training
        shown = {
            "attention_loader": [f"Its linear branch runs on blocks of {size}, with the {feature_map} feature map."]
        }
        results.add_output(shown)
        return io.NodeOutput(model, ui=shown)


def load(path: str, model_options: dict[str, Any], block_size: str, **options: Any) -> Any:
    try:
        model = _load(Path(path), model_options, block_size, options)
    except (MemoryError, torch.cuda.OutOfMemoryError):
        # ComfyUI frees memory when it sees these.
        raise
    except Exception as error:
        raise ValueError(f"{Path(path).name}: {_cause(error)}") from error
    # torch.compile and a second card load the model again through this.
    model.cached_patcher_init = (load, (path, model_options, block_size))
    return model


def _load(path: Path, model_options: dict[str, Any], block_size: str, options: dict[str, Any]) -> Any:
    weights, metadata = weight_files.read(path)
    if not weights:
        raise ValueError("it holds no weights")
    if block_size != "auto":
        metadata = (metadata or {}) | {"sla_block_size": block_size}
    branches = None
    if checkpoint.needs_converting(weights):
        dtype = model_options.get("dtype")
        weights, metadata, branches = checkpoint.convert(weights, metadata or {}, path.name, dtype)
    # Older releases of ComfyUI take none.
    if "metadata" in inspect.signature(comfy.sd.load_diffusion_model_state_dict).parameters:
        options = options | {"metadata": metadata}
    with LoadCheck(weights, path.name) as check:
        model = comfy.sd.load_diffusion_model_state_dict(weights, model_options, **options)
    if model is None:
        raise ValueError(
            "ComfyUI does not recognise this as a diffusion model. It may be a LoRA, a VAE or one part of a model that"
            " is split over several files, or it may lack the weights by which ComfyUI knows a model."
        )
    check.verify(model.model.diffusion_model, has_optional_parts=not linear_branches.wan_blocks(model))
    if (training := linear_branches.Training.read(metadata or {})) != linear_branches.PUBLISHED:
        model.set_attachments(linear_branches.TRAINING, training)
    if branches:
        branch_tracking.attach(model, branches)
    return model


def _cause(error: Exception) -> str:
    """ComfyUI trips over a bad weight in many ways."""
    if isinstance(error, KeyError):
        return f"{error.args[0]} is missing"
    if match := SIZE_MISMATCH.search(str(error)):
        return f"{match[1]} has shape ({match[2]}), but must be ({match[3]})"
    return str(error) if type(error) is ValueError else f"it cannot be loaded. ({type(error).__name__}: {error})"
