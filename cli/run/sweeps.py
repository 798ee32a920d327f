"""`--sweep`: wires an Attention Sweep to the decoded images that the workflow saves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..progress import note
from . import patches
from .node_types import NodeTypes
from .workflow import RunError, Workflow, label, new_ids, source_of, upstream

SWEEP = "AttentionPatchSweep"


def ensure_swept(workflow: Workflow, types: NodeTypes, reserved_ids: Iterable[str]) -> None:
    if any(node["class_type"] == SWEEP for node in workflow.values()):
        return
    types.require(SWEEP)
    patches.ensure_patched(workflow, types, reserved_ids, "--sweep")
    outputs = [node_id for node_id, node in workflow.items() if types.may_be_output(node["class_type"])]
    found = (_nearest(workflow, types, node_id, "IMAGE") for node_id in outputs)
    # The longest way leads to the finished video, and not to a preview of an earlier stage.
    ends = [(len(list(upstream(workflow, end[1]))), *end) for end in found if end]
    if not ends:
        raise RunError("--sweep has nothing to compare: no output node here gets decoded images from a patched model")
    _, user, images = max(ends, key=lambda end: end[0])
    sounds = (_nearest(workflow, types, node_id, "AUDIO") for node_id in (user, *outputs))
    audio = next(({"audio": sound[1]} for sound in sounds if sound), {})
    node_id = next(new_ids(workflow, reserved_ids))
    workflow[node_id] = {"class_type": SWEEP, "inputs": {"images": images, **audio, "settings": ""}}
    note(f"added an Attention Sweep as node {node_id}, after node {label(workflow, images[0])}")


def _nearest(workflow: Workflow, types: NodeTypes, start: str, kind: str) -> tuple[str, Any] | None:
    """The last node on the way to `start` that takes this kind of thing from a patched model, and its link."""
    patch_ids = set(patches.patch_ids(workflow))
    for node_id in upstream(workflow, [start, 0]):
        for link in workflow[node_id]["inputs"].values():
            source = source_of(workflow, link)
            is_of_kind = source and kind in types.outputs(workflow[source]["class_type"])[link[1] : link[1] + 1]
            if is_of_kind and not patch_ids.isdisjoint(upstream(workflow, link)):
                return node_id, link
    return None
