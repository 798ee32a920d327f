"""`--mode` and the sliders: sets them on the workflow's patches, and adds patches to a workflow that has none."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...nodes.sampler_rule import may_sample, sampled_inputs
from ..progress import note
from .node_types import NodeTypes
from .workflow import PATCH, PATCH_FORMAT_1, Place, RunError, Workflow, downstream, label, new_ids, source_of, upstream

PATCH_TYPES = (PATCH, "AttentionPatchRaylight")
REPORT = "AttentionPatchReport"


def patch_ids(workflow: Workflow) -> list[str]:
    return [node_id for node_id, node in workflow.items() if node["class_type"] in PATCH_TYPES]


def set_on_patches(workflow: Workflow, name: str, value: object) -> None:
    if not patch_ids(workflow):
        raise RunError(f"--{name} needs an Attention Patch node, and this workflow has none. --mode sla adds one")
    for node_id in patch_ids(workflow):
        workflow[node_id]["inputs"][name] = value


def set_forecast(workflow: Workflow, value: float, types: NodeTypes) -> None:
    """ComfyUI ignores an input that a node does not have."""
    for node_id in patch_ids(workflow):
        if "forecast" not in types.require(workflow[node_id]["class_type"]):
            raise RunError(f"--forecast: node {label(workflow, node_id)} has no such input on this server")
    set_on_patches(workflow, "forecast", value)


def spell_out(node: dict[str, Any], types: NodeTypes) -> None:
    """Writes in the inputs that a patch lacks, or setting sparse_start or references would change their meaning."""
    inputs = node["inputs"]
    if node["class_type"] == PATCH and "references" not in inputs:
        meant = _new_inputs(types) | (PATCH_FORMAT_1 if "sparse_start" in inputs else {})
        inputs |= meant | inputs


def ensure_patched(
    workflow: Workflow, types: NodeTypes, reserved_ids: Iterable[str] = (), option: str = "--mode"
) -> None:
    """A workflow that uses a patch keeps its wiring, because it may leave a model unpatched on purpose."""
    patches = patch_ids(workflow)
    sampled = _sampled_models(workflow, types)
    patched = downstream(workflow, patches)
    if patched.difference(patches):
        for node_id, name in sampled:
            if workflow[node_id]["inputs"][name][0] not in patched:
                note(f"{option} does not reach node {label(workflow, node_id)}, whose {name} has no Attention Patch")
        return
    if not sampled:
        types.require_all(workflow)
        raise RunError(f"{option} has no place for an Attention Patch: no sampler or guider here takes a MODEL")
    _insert(workflow, sampled, types, reserved_ids)


def _sampled_models(workflow: Workflow, types: NodeTypes) -> list[Place]:
    places = []
    for node_id, node in workflow.items():
        class_type = node["class_type"]
        if may_sample(class_type, outputs := types.outputs(class_type)):
            sampled = sampled_inputs({name: spec.type for name, spec in types.inputs(class_type).items()}, outputs)
            places += [(node_id, name) for name in sampled if source_of(workflow, node["inputs"].get(name))]
    return places


def _insert(workflow: Workflow, sampled: list[Place], types: NodeTypes, reserved_ids: Iterable[str]) -> None:
    """Last on the model's way, where no LoRA, merge or other attention node can undo it."""
    free_ids = new_ids(workflow, reserved_ids)
    patch_of: dict[tuple[str, int], str] = {}
    for node_id, name in sampled:
        inputs = workflow[node_id]["inputs"]
        source, slot = inputs[name]
        if (source, slot) not in patch_of:
            patch_id = patch_of[source, slot] = next(free_ids)
            workflow[patch_id] = {
                "class_type": PATCH,
                "inputs": {"model": [source, slot], **_new_inputs(types)},
                "_meta": {"title": "Attention Patch"},
            }
            note(f"added an Attention Patch as node {patch_id}, after node {label(workflow, source)}")
        inputs[name] = [patch_of[source, slot], 0]
    _rewire_reports(workflow, set(patch_of.values()))


def _new_inputs(types: NodeTypes) -> dict[str, object]:
    return {name: x.options["default"] for name, x in types.require(PATCH).items() if "default" in x.options}


def _rewire_reports(workflow: Workflow, added: set[str]) -> None:
    """An Attention Report reads its facts from the patched model that made its samples."""
    for inputs in (node["inputs"] for node in workflow.values() if node["class_type"] == REPORT):
        model, samples = source_of(workflow, inputs.get("model")), source_of(workflow, inputs.get("samples"))
        if model and samples:
            patches = (node_id for node_id in upstream(workflow, [samples]) if node_id in added)
            if patch := next((node_id for node_id in patches if model in upstream(workflow, [node_id])), None):
                inputs["model"] = [patch, 0]
