"""`--sweep`: wires an Attention Sweep to the decoded images that the workflow saves."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator
from typing import Any

from ..progress import note
from . import patches
from .node_types import NodeTypes
from .workflow import RunError, Workflow, all_inputs, downstream, label, new_ids, source_of, sources, upstream

SWEEP = "AttentionPatchSweep"


def ensure_swept(workflow: Workflow, types: NodeTypes, reserved_ids: Iterable[str]) -> None:
    if any(node["class_type"] == SWEEP for node in workflow.values()):
        return
    types.require(SWEEP)
    patches.ensure_patched(workflow, types, reserved_ids, "--sweep")
    patched = downstream(workflow, patches.patch_ids(workflow))
    outputs = [key for key, node in workflow.items() if key in patched and types.may_be_output(node["class_type"])]
    ends = list(_nearest(workflow, types, patched, outputs, "IMAGE"))
    if not ends:
        raise RunError("--sweep has nothing to compare: no output node here gets decoded images from a patched model")
    # The longest way leads to the finished video, and not to a preview of an earlier stage.
    depths = _depths(workflow)
    user, images = max(ends, key=lambda end: depths[end[1][0]])
    audio = next(({"audio": link} for _, link in _nearest(workflow, types, patched, [user, *outputs], "AUDIO")), {})
    node_id = next(new_ids(workflow, reserved_ids))
    workflow[node_id] = {"class_type": SWEEP, "inputs": {"images": images, **audio, "settings": ""}}
    note(f"added an Attention Sweep as node {node_id}, after node {label(workflow, images[0])}")


def _depths(workflow: Workflow) -> dict[str, int]:
    """By node, the longest way that leads to it."""
    before = {node_id: sources(workflow, node_id) for node_id in workflow}
    depths: dict[str, int] = {}
    try:
        for node_id in graphlib.TopologicalSorter(before).static_order():
            depths[node_id] = 1 + max((depths[source] for source in before[node_id]), default=0)
    except graphlib.CycleError as error:
        raise RunError(f"the links of node {label(workflow, error.args[1][0])} run in a circle") from None
    return depths


def _nearest(
    workflow: Workflow, types: NodeTypes, patched: set[str], starts: list[str], kind: str
) -> Iterator[tuple[str, Any]]:
    """On the way to each start, the last node that takes this kind of thing from a patched model, and its link."""
    takers = {}
    for node_id, _, link in reversed(all_inputs(workflow)):
        source = source_of(workflow, link)
        if source in patched and kind in types.outputs(workflow[link[0]]["class_type"])[link[1] : link[1] + 1]:
            takers[node_id] = link
    reached = downstream(workflow, takers)
    for start in filter(reached.__contains__, starts):
        yield next((node_id, takers[node_id]) for node_id in upstream(workflow, [start]) if node_id in takers)
