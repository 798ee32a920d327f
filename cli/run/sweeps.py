"""`--sweep`: wires an Attention Sweep to the decoded images that the workflow saves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ..progress import note
from . import patches
from .node_types import NodeTypes
from .workflow import RunError, Workflow, all_inputs, downstream, label, new_ids, source_of, upstream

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
    earlier = set(upstream(workflow, *(x for _, link in ends for x in workflow[link[0]]["inputs"].values())))
    latest = {link[0]: (user, link) for user, link in reversed(ends) if link[0] not in earlier}
    user, images = max(
        reversed(latest.values()), key=lambda end: len(list(upstream(workflow, end[1]))), default=ends[0]
    )
    audio = next(({"audio": link} for _, link in _nearest(workflow, types, patched, [user, *outputs], "AUDIO")), {})
    node_id = next(new_ids(workflow, reserved_ids))
    workflow[node_id] = {"class_type": SWEEP, "inputs": {"images": images, **audio, "settings": ""}}
    note(f"added an Attention Sweep as node {node_id}, after node {label(workflow, images[0])}")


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
        yield next((node_id, takers[node_id]) for node_id in upstream(workflow, [start, 0]) if node_id in takers)
