"""Reads the editor's JSON into graphs of nodes and links. Schemas 0.4 and 1 come out alike."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..limits import count_values
from ..workflow import RunError, is_number

MUTED = 2
BYPASSED = 4
SUBGRAPH_INPUTS = "-10"
"""The id at which a link starts when it comes from outside its subgraph."""

T = TypeVar("T")


@dataclass(frozen=True)
class Link:
    origin: str
    slot: int
    rank: int = field(default=0, compare=False)
    """Its place among the graph's links, which are saved in the order in which they were made."""


BROKEN = Link("", 0)
"""For a link that an input names and the file lacks."""


@dataclass(eq=False)
class Input:
    name: str
    type: str
    link: Link | None = None
    is_widget: bool = False


@dataclass
class SavedNode:
    raw: dict[str, Any]
    id: str
    type: str
    title: str
    mode: int
    inputs: list[Input]
    output_types: list[str]
    values: list[Any]
    named_values: dict[str, Any]
    """Saved by the newest editors beside the list, and by some packs in its place. Empty if unknown."""
    properties: dict[str, Any]
    prompt_id: str
    """Differs from `id` where another graph of the workflow has used that id."""

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """In bytes, and in values."""
        text = json.dumps(self.raw)
        return len(text), count_values(text)


@dataclass
class Graph:
    raw: dict[str, Any]
    """A part of a copy of the file's JSON."""
    name: str
    nodes: list[SavedNode]
    inputs: list[Input]
    outputs: list[Link | None]
    """Of a subgraph: the link that ends at each of its outputs."""


def read_graphs(saved: dict[str, Any]) -> tuple[Graph, dict[str, Graph]]:
    """The top graph, and the subgraphs by the type that their instances have."""
    saved = json.loads(json.dumps(saved), parse_float=_number)
    root = _graph(saved, "the workflow")
    subgraphs = {str(part.get("id")): _graph(part, f"subgraph {part.get('name')!r}") for part in _definitions(saved)}
    state = _field(saved, "state", dict, "the workflow")
    counters = (saved.get("last_node_id"), state.get("lastNodeId"))
    _renumber(root, list(subgraphs.values()), max(count if isinstance(count, int) else 0 for count in counters))
    return root, subgraphs


def _number(text: str) -> int | float:
    """To the editor, 1.0 and 1 are the same id."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1e21 else number


def _definitions(graph: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for subgraph in _objects(_field(graph, "definitions", dict, "the workflow"), "subgraphs", "the workflow"):
        yield subgraph
        yield from _definitions(subgraph)


def _graph(graph: dict[str, Any], owner: str) -> Graph:
    listed = (link for link in _field(graph, "links", list, owner) if link is not None)
    links = dict(_link(link, rank, owner) for rank, link in enumerate(listed))
    nodes = [read_node(node, links, owner) for node in _objects(graph, "nodes", owner)]
    inputs = [_input(port, links) for port in _objects(graph, "inputs", owner)]
    outputs = []
    for port in _objects(graph, "outputs", owner):
        link_ids = map(str, _field(port, "linkIds", list, owner))
        outputs.append(next((links[link_id] for link_id in link_ids if link_id in links), None))
    return Graph(graph, str(graph.get("name", "")), nodes, inputs, outputs)


def read_node(node: dict[str, Any], links: dict[str, Link], graph: str) -> SavedNode:
    if not isinstance(node.get("id"), int | str):
        raise RunError(f"{graph} is damaged: a node of type {node.get('type')} has no id")
    node_id = str(node["id"])
    owner = f"node {node_id} ({node.get('type')}) of {graph}"
    if not isinstance(node.get("type"), str):
        raise RunError(f"node {node_id} of {graph} is damaged: it has no type")
    values, named_values = _values(node, owner)
    return SavedNode(
        raw=node,
        id=node_id,
        type=node["type"],
        title=_field(node, "title", str, owner),
        mode=_field(node, "mode", int, owner),
        inputs=[_input(slot, links) for slot in _objects(node, "inputs", owner)],
        output_types=[_type(slot) for slot in _objects(node, "outputs", owner)],
        values=values,
        named_values=named_values,
        properties=_field(node, "properties", dict, owner),
        prompt_id=node_id,
    )


def _values(node: dict[str, Any], owner: str) -> tuple[list[Any], dict[str, Any]]:
    values = node.get("widgets_values")
    if isinstance(values, dict):
        # The editor also reads a list that was written as {"0": ..., "1": ...}.
        if "0" not in values:
            return [], values
        values = [values.get(str(index)) for index in range(len(values.keys() - {"length"}))]
    if not isinstance(values, list):
        # A few packs save their one text bare.
        values = [] if values is None else [values]
    named = _field(node, "widgets_values_named", dict, owner)
    # The editor reads the list, so names that disagree with it are stale.
    is_stale = values and list(named.values()) != values
    return values, {} if is_stale else named


def _input(slot: dict[str, Any], links: dict[str, Link]) -> Input:
    link = None if slot.get("link") is None else links.get(str(slot["link"]), BROKEN)
    return Input(str(slot.get("name")), _type(slot), link, bool(slot.get("widget")))


def _type(slot: dict[str, Any]) -> str:
    return "COMBO" if isinstance(slot.get("type"), list) else str(slot.get("type") or "*")


def _link(link: object, rank: int, owner: str) -> tuple[str, Link]:
    match link:
        case [link_id, origin, slot, *_] | {"id": link_id, "origin_id": origin, "origin_slot": slot}:
            if is_number(str(slot)):
                return str(link_id), Link(str(origin), int(str(slot)), rank)
    raise RunError(f"{owner} is damaged: {link!r:.80} is not a link")


def _renumber(root: Graph, subgraphs: list[Graph], last_id: int) -> None:
    """Older editors counted from 1 in each subgraph. On loading, the editor gives a repeated id the next free one."""
    used = {node.id for node in root.nodes}
    for node in (node for subgraph in subgraphs for node in subgraph.nodes):
        while node.prompt_id in used:
            last_id += 1
            node.prompt_id = str(last_id)
        used.add(node.prompt_id)
        if is_number(node.prompt_id):
            last_id = max(last_id, int(node.prompt_id))


def _field(parent: dict[str, Any], key: str, kind: type[T], owner: str) -> T:
    """What is absent or null counts as empty."""
    value = parent.get(key)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise RunError(f"{owner} is damaged: its {key!r} cannot be {value!r:.80}")
    return value


def _objects(parent: dict[str, Any], key: str, owner: str) -> list[dict[str, Any]]:
    items = _field(parent, key, list, owner)
    for item in items:
        if not isinstance(item, dict):
            raise RunError(f"{owner} is damaged: its {key!r} cannot hold {item!r:.80}")
    return items
