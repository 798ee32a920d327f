"""A workflow in API form, and the way along its links."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

Workflow = dict[str, dict[str, Any]]
Place = tuple[str, str]
"""A node's id, and the name of one of its inputs."""
PATCH = "AttentionPatch"
PATCH_FORMAT_1 = {"max_error": 0, "references": "exact"}
"""As in web/migration.js: what a patch that was saved before these inputs existed means by lacking them."""


class RunError(Exception):
    """Its message is for the user, and names the cause."""


def all_inputs(workflow: Workflow) -> list[tuple[str, str, Any]]:
    """Each as the node's id, the input's name and its value."""
    return [(node_id, name, value) for node_id, node in workflow.items() for name, value in node["inputs"].items()]


def source_of(workflow: Workflow, value: object) -> str | None:
    """The id of the node that an input is linked to. None if it holds a value of its own."""
    match value:
        case [str(node_id), int()] if node_id in workflow:
            return node_id
    return None


def upstream(workflow: Workflow, value: object) -> Iterator[str]:
    """The ids of all the nodes that an input's value comes from, nearest first."""
    values, seen = [value], set()
    while values:
        node_id = source_of(workflow, values.pop(0))
        if node_id is not None and node_id not in seen:
            seen.add(node_id)
            values += workflow[node_id]["inputs"].values()
            yield node_id


def new_ids(workflow: Workflow, reserved_ids: Iterable[str]) -> Iterator[str]:
    # A node inside a subgraph has an id like 12:3.
    outer_ids = [node_id.partition(":")[0] for node_id in (*workflow, *reserved_ids)]
    return map(str, itertools.count(max((int(outer) for outer in outer_ids if outer.isdecimal()), default=0) + 1))


def label(workflow: Workflow, node_id: str) -> str:
    return f"{node_id} ({workflow[node_id]['class_type']})"
