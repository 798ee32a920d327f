"""The Attention Patch node for raylight, which keeps a model in Ray workers and passes only their handles around."""

from __future__ import annotations

import operator
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from .patch import read_inputs, setting_inputs

BOOTSTRAP = Path(__file__).with_name("hook") / "raylight_bootstrap.py"
RayActors = io.Custom("RAY_ACTORS")

_changes: dict[str | None, tuple[dict[str, Any], int]] = {}
"""By node, its latest inputs and how often they have changed."""


class AttentionPatchRaylight(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        enabled = io.Boolean.Input(
            "enabled",
            default=True,
            tooltip="The workers keep a patch when its node is bypassed or deleted. Run once with this off to end it.",
        )
        return io.Schema(
            node_id="AttentionPatchRaylight",
            display_name="Attention Patch (raylight)",
            category="model/patch",
            description="Runs attention on faster kernels in raylight's workers. The log shows which ones really ran.",
            inputs=[RayActors.Input("ray_actors", tooltip="From raylight's model loader."), enabled, *setting_inputs()],
            outputs=[RayActors.Output(display_name="ray_actors", tooltip="For raylight's sampler.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> int:
        """The workers hold only the latest settings, so going back to earlier ones must not be answered from cache."""
        latest, count = _changes.get(cls.hidden.unique_id, (inputs, 0))
        count += inputs != latest
        _changes[cls.hidden.unique_id] = inputs, count
        return count

    @classmethod
    def execute(cls, ray_actors: dict[str, Any], enabled: bool = True, **inputs: Any) -> io.NodeOutput:
        import ray  # type: ignore[import-not-found]

        arguments = _patch_model(), enabled, vars(read_inputs(inputs))
        ray.get([worker.model_function_runner.remote(*arguments) for worker in ray_actors["workers"]])
        return io.NodeOutput(ray_actors)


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
