"""Lays the subgraphs out, so that each instance of one has nodes of its own."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..limits import MAX_SUBGRAPH_DEPTH, MAX_SUBGRAPH_INPUTS, Budget
from ..workflow import RunError
from .declared import Declared, declared_inputs
from .saved import BYPASSED, MUTED, Graph, Input, Link, SavedNode, read_graphs

SET = "SetNode"
EXPORT = "Open the workflow in ComfyUI, save it with File > Export (API), and run that file"
CHECK_VALUES = "It may have been saved with another version of the node. Open the workflow in ComfyUI and check it"


@dataclass(eq=False)
class Scope:
    """The top graph, or one instance of a subgraph."""

    graph: Graph
    host: Node | None
    nodes: dict[str, Node] = field(default_factory=dict)
    followed: dict[tuple[Link | None, str], Any] = field(default_factory=dict)
    """Where each link has led, by the type that was wanted of it."""

    @functools.cached_property
    def setters(self) -> dict[str, Node]:
        """KJNodes' Set nodes, by name."""
        return {str(node.widgets.get("value")): node for node in reversed(self.nodes.values()) if node.type == SET}

    @functools.cached_property
    def users(self) -> defaultdict[Link | None, list[tuple[Node, Input]]]:
        """By where a link starts, the inputs that it ends at. The nodes must have been restored."""
        found = defaultdict(list)
        for node in self.nodes.values():
            for slot in node.inputs:
                found[slot.link].append((node, slot))
        return found

    def walk(self) -> Iterator[Node]:
        for node in self.nodes.values():
            yield node
            if node.inner:
                yield from node.inner.walk()

    def outward(self) -> Iterator[Scope]:
        yield self
        if self.host:
            yield from self.host.scope.outward()


@dataclass(eq=False)
class Node:
    saved: SavedNode
    scope: Scope
    definition: dict[str, Any]
    """The server's, from /object_info. Empty if it has none."""
    inner: Scope | None = None
    """Of a subgraph's instance."""
    inputs: list[Input] = field(default_factory=list)
    widgets: dict[str, Any] = field(default_factory=dict)
    """Values by name. A subgraph's instance has those of the widgets that were promoted to it."""
    positions: dict[str, int] = field(default_factory=dict)
    """Of a node that the server does not declare: each widget's place among the saved values."""
    surplus: list[Any] = field(default_factory=list)
    """The saved values that follow those of the declared widgets."""
    fault: RunError | None = None
    """Why it cannot be converted, which matters only if the run needs it."""

    @functools.cached_property
    def declared(self) -> dict[str, Declared]:
        return declared_inputs(self.definition)

    @functools.cached_property
    def id(self) -> str:
        return f"{self.scope.host.id}:{self.saved.prompt_id}" if self.scope.host else self.saved.prompt_id

    @property
    def type(self) -> str:
        return self.saved.type

    @property
    def title(self) -> str:
        default = self.inner.graph.name if self.inner else self.definition.get("display_name")
        return self.saved.title or default or self.type

    @property
    def is_on(self) -> bool:
        return self.saved.mode not in (MUTED, BYPASSED)

    @property
    def top(self) -> Node:
        """Itself, or the instance in the top graph that it is inside."""
        return self.scope.host.top if self.scope.host else self

    def input(self, name: str) -> Input | None:
        return next((slot for slot in self.inputs if slot.name == name), None)

    def add_input(self, name: str, link: Link | None = None) -> Input:
        self.inputs.append(Input(name, "*", link))
        return self.inputs[-1]

    def refusal(self, cause: str, remedy: str = EXPORT) -> RunError:
        kind = "subgraph" if self.inner else self.type
        return RunError(f'node "{self.title}" ({kind}, id {self.id}) cannot be converted: {cause}. {remedy}')


def lay_out(saved: dict[str, Any], object_info: dict[str, Any]) -> Scope:
    root, subgraphs = read_graphs(saved)
    budget = Budget("with its subgraphs written out, the workflow")

    def place(graph: Graph, host: Node | None) -> Scope:
        scope = Scope(graph, host)
        for saved_node in graph.nodes:
            node = Node(saved_node, scope, object_info.get(saved_node.type, {}))
            budget.spend(*saved_node.size, nodes=1)
            budget.spend(len(node.id))
            node.inputs = [replace(slot) for slot in saved_node.inputs]
            if scope.nodes.setdefault(saved_node.id, node) is not node:
                raise node.refusal("another node has the same id")
            if subgraph := subgraphs.get(node.type):
                if any(outer.graph is subgraph for outer in scope.outward()):
                    raise node.refusal(f"the subgraph {subgraph.name!r} contains itself", "Remove the node")
                if len(list(scope.outward())) > MAX_SUBGRAPH_DEPTH:
                    raise budget.refusal(f"{MAX_SUBGRAPH_DEPTH} levels of subgraph")
                proxies = saved_node.properties.get("proxyWidgets")
                listings = subgraph.inputs, saved_node.inputs, saved_node.named_values, proxies
                if any(isinstance(each, list | dict) and len(each) > MAX_SUBGRAPH_INPUTS for each in listings):
                    raise budget.refusal(f"{MAX_SUBGRAPH_INPUTS:,} inputs of one subgraph")
                budget.spend(values=len(subgraph.inputs))
                node.inner = place(subgraph, node)
                # A saved instance leaves out the inputs that are widgets without a link.
                links = {slot.name: slot.link for slot in saved_node.inputs}
                node.inputs = [replace(port, link=links.get(port.name)) for port in subgraph.inputs]
        return scope

    return place(root, None)
