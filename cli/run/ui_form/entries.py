"""Writes the nodes as entries of a prompt, and notes where each value came from."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

from ..limits import Budget, count_values
from ..workflow import Place, Workflow, all_inputs
from . import scripts
from .links import Output, Widget, source_of
from .text import as_in_javascript, choose_prompt, fill_patterns, has_choice
from .tree import Node, Scope

EXPANDED = "with its shared values filled in, the workflow"


class Entries:
    def __init__(self, root: Scope) -> None:
        self.root = root
        self.nodes = {node.id: node for node in root.walk()}
        self.prompt: Workflow = {}
        self.origins: dict[Place, Widget] = {}
        """The widget that holds each value: the node's own, a primitive's, or that of a subgraph around it."""
        self.prompts: dict[Place, str] = {}
        self.patterns: dict[Place, str] = {}
        """Both are texts as they were saved, which the editor works out each time that it queues them."""
        self.budget = Budget(EXPANDED)

    def add(self, node: Node) -> None:
        if node.fault:
            raise node.fault
        origins = {name: Widget(node, name) for name in node.widgets} | _primitives(node)
        linked: dict[str, Any] = {}
        for slot in node.inputs:
            source = source_of(node, slot)
            if isinstance(source, Output):
                linked[slot.name] = [source.node.id, source.slot]
                origins.pop(slot.name, None)
            elif source:
                origins[slot.name] = source
        inputs = {name: self._value(node, name, origin) for name, origin in origins.items()} | linked
        inputs |= scripts.computed_inputs(node, inputs)
        self.prompt[node.id] = {"inputs": inputs, "class_type": node.type, "_meta": {"title": node.title}}

    def _value(self, node: Node, name: str, origin: Widget) -> Any:
        self.origins[node.id, name] = origin
        holder, value = origin.node, origin.node.widgets[origin.name]
        if holder is not node:
            text = json.dumps(value)
            self.budget.spend(len(text), count_values(text))
        # The editor sends what a subgraph's instance holds as it is, with its braces and patterns.
        spec = None if holder.inner else node.declared.get(name)
        if spec and isinstance(value, str):
            if spec.options.get("dynamicPrompts"):
                self.prompts[node.id, name] = value
            if name == "filename_prefix" or holder.saved.properties.get("Run widget replace on values"):
                self.patterns[node.id, name] = value
        if spec and spec.widget == "CURVE":
            return {"__type__": "CURVE", "__value__": value}
        # The server would take a bare list for a link.
        return {"__value__": value} if isinstance(value, list) else value

    @property
    def choices(self) -> set[Place]:
        """The prompts that come out differently each time."""
        return {place for place, text in self.prompts.items() if has_choice(text)}

    def work_out_texts(self, prompt: Workflow, assigned: Collection[Place] = ()) -> None:
        """`prompt` is this one, or a changed copy. A file's name then quotes the seed that it is made with."""
        changed = {(key, name) for key, name, value in all_inputs(self.prompt) if prompt[key]["inputs"][name] != value}
        changed.update(assigned)
        # A title counts only where no node has that type.
        named = {node.title: node for node in reversed(self.nodes.values())}
        named |= {str(x.saved.properties.get("Node name for S&R", x.type)): x for x in reversed(self.nodes.values())}
        budget = Budget(EXPANDED)

        def quote(name: str, widget: str) -> str | None:
            node = named.get(name)
            if node is None or widget not in node.widgets:
                return None
            value = node.widgets[widget]
            if (node.id, widget) in changed:
                value = prompt[node.id]["inputs"][widget]
            text = as_in_javascript(value)
            budget.spend(len(text))
            return text

        for place, text in (self.prompts | self.patterns).items():
            if place[0] in prompt and place not in changed:
                text = fill_patterns(text, quote) if place in self.patterns else text
                prompt[place[0]]["inputs"][place[1]] = choose_prompt(text) if place in self.prompts else text


def _primitives(node: Node) -> dict[str, Widget]:
    """A Primitive writes its value into the widgets that it is linked to."""
    found = {}
    for slot in node.inputs:
        origin = node.scope.nodes.get(slot.link.origin) if slot.link else None
        if origin and origin.type == scripts.PRIMITIVE and origin.widgets and slot.name in node.widgets:
            found[slot.name] = Widget(origin, "value")
    return found
