"""The inputs of a newly added Attention Patch, as a running ComfyUI gives them."""

from __future__ import annotations

from typing import Any

from tools.comfyui.server import ComfyUI


def node_defaults(comfyui: ComfyUI) -> dict[str, Any]:
    """A template has values of its own, and an input that is left out may mean what it did in an older workflow."""
    inputs = comfyui.inputs_of("AttentionPatch")
    return {name: options["default"] for name, (_, options) in inputs.items() if "default" in options}
