"""Writes entries of a prompt into the top graph of a saved workflow, as nodes and links."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..workflow import Place, Workflow, is_number, source_of
from .declared import declared_inputs
from .entries import Entries
from .saved import read_node
from .tree import Node
from .widgets import as_widget, saved_values

LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
NEW_NODE_SIZE = (400, 590)
GAP = 100


class Rewrite:
    def __init__(self, entries: Entries, prompt: Workflow, object_info: dict[str, Any]) -> None:
        """It changes the JSON that `entries` were read from."""
        self._entries, self._prompt, self._object_info = entries, prompt, object_info
        self._graph = entries.root.graph.raw
        self._nodes = {node_id: node.saved.raw for node_id, node in entries.root.nodes.items()}
        listed = filter(None, self._graph.get("links") or ())
        self._links = [x if isinstance(x, dict) else dict(zip(LINK_FIELDS, x, strict=False)) for x in listed]
        self._link_ids = itertools.count(_highest(link["id"] for link in self._links) + 1)

    def mend(self, wrong: set[Place], unpacks: bool) -> dict[str, Any]:
        """A link cannot cross a subgraph's border, so with `unpacks` the nodes inside come out, under the same ids."""
        if unpacks:
            top = self._entries.root.nodes
            self._nodes = {key: raw for key, raw in self._nodes.items() if not (top[key].inner and top[key].is_on)}
        changed = {node_id for node_id, _ in wrong}
        chosen = [key for key in self._prompt if unpacks or (key in changed and ":" not in key)]
        added = defaultdict(list)
        for node_id in chosen:
            raw = self._written(node_id)
            if node_id not in self._nodes:
                added[node_id.rpartition(":")[0] if node_id in self._entries.nodes else node_id].append(raw)
            self._nodes[node_id] = raw
        self._place(list(added.values()))
        for node_id in chosen:
            for name in self._prompt[node_id]["inputs"]:
                if unpacks or (node_id, name) in wrong:
                    self._link(node_id, name)
        return self._finished()

    def _written(self, node_id: str) -> dict[str, Any]:
        """With its values, and with slots of its own, since several instances may share the saved ones."""
        entry = self._prompt[node_id]
        node = self._entries.nodes.get(node_id) or self._new_node(node_id, entry["class_type"])
        values = {name: value for name, value in entry["inputs"].items() if not source_of(self._prompt, value)}
        node.widgets |= {name: as_widget(value, node.declared.get(name)) for name, value in values.items()}
        raw = node.saved.raw | saved_values(node)
        raw["id"] = int(node_id) if is_number(node_id) else node_id
        outside = {} if node.scope.host is None else {"link": None}
        raw["inputs"] = [slot | outside for slot in raw.get("inputs") or ()]
        raw["outputs"] = [dict(slot) for slot in raw.get("outputs") or ()]
        return raw

    def _new_node(self, node_id: str, class_type: str) -> Node:
        definition = self._object_info.get(class_type, {})
        raw: dict[str, Any] = {"id": node_id, "type": class_type, "size": NEW_NODE_SIZE}
        raw |= {"flags": {}, "order": 0, "mode": 0, "properties": {}}
        raw["inputs"] = [{"name": x.name, "type": x.type} for x in declared_inputs(definition).values() if not x.widget]
        raw["outputs"] = [{"name": str(kind), "type": kind} for kind in definition.get("output", ())]
        return Node(read_node(raw, {}, "the prompt"), self._entries.root, definition)

    def _place(self, groups: list[list[dict[str, Any]]]) -> None:
        """Each group keeps its layout, to the right of all that came before it."""
        moved = {id(raw) for group in groups for raw in group}
        staying = [raw for raw in self._nodes.values() if id(raw) not in moved]
        top = min((_pair(raw, "pos")[1] for raw in staying), default=0)
        right = max((_pair(raw, "pos")[0] + _pair(raw, "size")[0] for raw in staying), default=0)
        for group in groups:
            left, upper = (min(_pair(raw, "pos")[axis] for raw in group) for axis in (0, 1))
            for raw in group:
                x, y = _pair(raw, "pos")
                raw["pos"] = [x - left + right + GAP, y - upper + top]
            right = max(raw["pos"][0] + _pair(raw, "size")[0] for raw in group)

    def _link(self, node_id: str, name: str) -> None:
        """Gives an input the prompt's link, or none where the prompt has a value."""
        target, value = self._nodes[node_id], self._prompt[node_id]["inputs"][name]
        slots = target["inputs"]
        index = next((at for at, slot in enumerate(slots) if slot.get("name") == name), len(slots))
        link_id = None
        if origin := self._nodes.get(source_of(self._prompt, value) or ""):
            output: dict[str, Any] = next(iter((origin.get("outputs") or [])[value[1] :]), {})
            kind = output.get("type", "*")
            if index == len(slots):
                node = self._entries.nodes.get(node_id)
                widget = {"widget": {"name": name}} if node and name in node.widgets else {}
                slots.append({"name": name, "type": kind, **widget})
            link_id = next(self._link_ids)
            ends = link_id, origin["id"], value[1], target["id"], index, kind
            self._links.append(dict(zip(LINK_FIELDS, ends, strict=True)))
        if index < len(slots):
            slots[index]["link"] = link_id

    def _finished(self) -> dict[str, Any]:
        """The editor keeps each link three times: in the graph, and at both of its ends."""
        links = {str(link["id"]): link for link in self._links if str(link["origin_id"]) in self._nodes}
        kept, leaving = [], defaultdict(list)
        for slot in (slot for raw in self._nodes.values() for slot in raw.get("inputs") or ()):
            if link := links.get(str(slot.get("link"))):
                kept.append(link if self._graph.get("version") == 1 else [link.get(key) for key in LINK_FIELDS])
                leaving[str(link["origin_id"]), str(link["origin_slot"])].append(link["id"])
            else:
                slot["link"] = None
        for node_id, raw in self._nodes.items():
            for index, slot in enumerate(raw.get("outputs") or ()):
                slot["links"] = leaving[node_id, str(index)]
        last_node = _highest([self._graph.get("last_node_id"), *self._nodes])
        counters = {"last_node_id": last_node, "last_link_id": _highest([self._graph.get("last_link_id"), *links])}
        return self._graph | counters | {"nodes": list(self._nodes.values()), "links": kept}


def _highest(ids: Iterable[object]) -> int:
    return max((int(text) for text in map(str, ids) if is_number(text)), default=0)


def _pair(raw: dict[str, Any], key: str) -> tuple[float, float]:
    match raw.get(key):
        case [int() | float() as x, int() | float() as y] | {"0": int() | float() as x, "1": int() | float() as y}:
            return x, y
    return 0, 0
