"""`--count`: finds a workflow's seeds, and gives each run of a batch its own."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator

from .node_types import NodeTypes
from .workflow import Place, Workflow, all_inputs, downstream, source_of, users

MAX_FRESH_SEED = 2**31 - 1
"""Some nodes declare a wider range than the library behind them takes."""


def plan(workflow: Workflow, types: NodeTypes, assigned: Collection[Place]) -> dict[Place, Iterator[int]]:
    """Each seed's values, run after run. They count up from a random number, or from the one that `--set` gave."""
    planned: dict[Place, Iterator[int]] = {}
    # Seeds that were equal stay equal, as those of two experts that share a video's steps often are.
    groups = defaultdict(list)
    for node_id, name in _seed_places(workflow, types):
        groups[(node_id, name) in assigned, str(workflow[node_id]["inputs"][name])].append((node_id, name))
    for (is_assigned, _), group in groups.items():
        declared = [types.input(workflow[node_id]["class_type"], name).options for node_id, name in group]
        lowest = max(0, *(int(settings.get("min", 0)) for settings in declared))
        highest = min(int(settings.get("max", 2**64 - 1)) for settings in declared)
        node_id, name = group[0]
        first = _whole_number(workflow[node_id]["inputs"][name]) if is_assigned else None
        if first is None:
            highest = min(highest, lowest + MAX_FRESH_SEED)
            first = lowest + secrets.randbelow(highest - lowest + 1)
        planned |= {place: _counting(first, lowest, highest) for place in group}
    return planned


def _counting(seed: int, lowest: int, highest: int) -> Iterator[int]:
    while True:
        yield seed
        seed = seed + 1 if seed < highest else lowest


def _seed_places(workflow: Workflow, types: NodeTypes) -> list[Place]:
    places: list[Place] = []
    computed: list[Place] = []
    users_of = users(workflow)
    primitive_input = functools.cache(lambda source: _primitive_input(workflow, types, source, users_of[source]))
    for node_id, name, value in all_inputs(workflow):
        if not _is_seed(workflow, types, node_id, name):
            continue
        source = source_of(workflow, value)
        if source is None:
            places.append((node_id, name))
        elif primitive := primitive_input(source):
            places.append((source, primitive))
        else:
            computed.append((node_id, name))
    # A seed that is worked out from another one follows it. Any other gets a number in the place of its link.
    following = downstream(workflow, (node_id for node_id, _ in places))
    places += [(node_id, name) for node_id, name in computed if workflow[node_id]["inputs"][name][0] not in following]
    return list(dict.fromkeys(places))


def _is_seed(workflow: Workflow, types: NodeTypes, node_id: str, name: str) -> bool:
    """By name, because `control_after_generate` also marks numbers that are no seeds, and misses some that are."""
    if "seed" not in name.lower().replace(".", "_").split("_"):
        return False
    kind, value = types.input(workflow[node_id]["class_type"], name).type, workflow[node_id]["inputs"][name]
    is_number = _whole_number(value) is not None or source_of(workflow, value) is not None
    return is_number and kind in ("INT", "")


def _primitive_input(workflow: Workflow, types: NodeTypes, source: str, fed: list[Place]) -> str | None:
    """The input of a node that only holds a number, unless that number is also a size, a count of steps or such."""
    inputs = workflow[source]["inputs"]
    numbers = [name for name, value in inputs.items() if _whole_number(value) is not None]
    if len(numbers) != 1 or any(source_of(workflow, value) for value in inputs.values()):
        return None
    for node_id, name in fed:
        if types.input(workflow[node_id]["class_type"], name).options.get("max", MAX_FRESH_SEED) < MAX_FRESH_SEED:
            return None
    return numbers[0]


def _whole_number(value: object) -> int | None:
    """As ComfyUI reads it, which also takes "5" and 5.0."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return int(value)
    return None
