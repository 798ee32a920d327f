"""The Attention Patch node for raylight, which keeps a model in Ray workers and passes only their handles around."""

from __future__ import annotations

import operator
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from . import raylight_reset
from .patch import read_inputs, setting_inputs
from .reporting import model_files, prompt_graph, training_warnings

BOOTSTRAP = Path(__file__).with_name("hook") / "raylight_bootstrap.py"
RayActors = io.Custom(raylight_reset.ACTORS)
FILE_INPUTS = {"unet_name": ("diffusion_models", "checkpoints"), "lora_name": ("loras",)}
"""Of raylight's loaders, with their folders."""


class AttentionPatchRaylight(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        enabled = io.Boolean.Input(
            "enabled",
            default=True,
            tooltip="Off is the same as bypassing the node.",
        )
        return io.Schema(
            node_id=raylight_reset.NODE,
            display_name="Attention Patch (raylight)",
            category="model/patch",
            description="Runs attention on faster kernels in raylight's workers. The log shows which ones really ran.",
            inputs=[RayActors.Input("ray_actors", tooltip="From raylight's model loader."), enabled, *setting_inputs()],
            outputs=[RayActors.Output(display_name="ray_actors", tooltip="For raylight's sampler.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> int:
        return raylight_reset.fingerprint()

    @classmethod
    def execute(cls, ray_actors: dict[str, Any], enabled: bool = True, **inputs: Any) -> io.NodeOutput:
        import ray  # type: ignore[import-not-found]

        settings = read_inputs(inputs)
        if enabled:
            training_warnings.stop_for(list(_lost_branches()), settings)
        arguments = _patch_model(), enabled, vars(settings)
        ray.get([worker.model_function_runner.remote(*arguments) for worker in ray_actors["workers"]])
        return io.NodeOutput(ray_actors)


def _lost_branches() -> Iterator[str]:
    for inputs in (node["inputs"] for node in prompt_graph.upstream().values()):
        for name, folders in FILE_INPUTS.items():
            is_used = isinstance(file := inputs.get(name), str) and inputs.get("strength_model") != 0
            if is_used and any(training_warnings.has_branch(folder, file) for folder in folders):
                remedy = f"run it on one card, with {training_warnings.LOADER}"
                yield f"{model_files.base_name(file)} has a linear branch, which raylight drops: {remedy}."


class _WhenUnpickled:
    """Arrives in a worker as the result of this call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _patch_model() -> _WhenUnpickled:
    """A worker loads no packs, so it could not import a function or a class of ours by name."""
    script = _WhenUnpickled(runpy.run_path, str(BOOTSTRAP), None, "__worker__")
    return _WhenUnpickled(operator.getitem, script, "patch_model")
