"""A workflow in API form, and the way along its links."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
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


def sources(workflow: Workflow, node_id: str) -> list[str]:
    return [value[0] for value in workflow[node_id]["inputs"].values() if source_of(workflow, value) is not None]


def users(workflow: Workflow) -> defaultdict[str | None, list[Place]]:
    """By a node's id, the inputs that are linked to it."""
    found = defaultdict(list)
    for node_id, name, value in all_inputs(workflow):
        found[source_of(workflow, value)].append((node_id, name))
    return found


def upstream(workflow: Workflow, node_ids: Iterable[str]) -> Iterator[str]:
    """These nodes, and all that feed them, nearest first."""
    return _walk(node_ids, lambda node_id: sources(workflow, node_id))


def downstream(workflow: Workflow, node_ids: Iterable[str]) -> set[str]:
    """These nodes, and all that they feed."""
    users_of = users(workflow)
    return set(_walk(node_ids, lambda node_id: [user for user, _ in users_of[node_id]]))


def _walk(starts: Iterable[str], neighbours: Callable[[str], list[str]]) -> Iterator[str]:
    pending, seen = deque(starts), set()
    while pending:
        if (node_id := pending.popleft()) not in seen:
            seen.add(node_id)
            pending += neighbours(node_id)
            yield node_id


def new_ids(workflow: Workflow, reserved_ids: Iterable[str]) -> Iterator[str]:
    # A node inside a subgraph has an id like 12:3.
    outer_ids = [node_id.partition(":")[0] for node_id in (*workflow, *reserved_ids)]
    return map(str, itertools.count(max((int(outer) for outer in outer_ids if is_number(outer)), default=0) + 1))


def is_number(text: str) -> bool:
    """Of an id. Python refuses to read thousands of digits."""
    return text.isdecimal() and len(text) < 20


def label(workflow: Workflow, node_id: str) -> str:
    return f"{node_id} ({workflow[node_id]['class_type']})"
