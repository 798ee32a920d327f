"""Follows a link back to what feeds it: through reroutes, bypassed nodes, and the borders of subgraphs."""

from __future__ import annotations

from typing import NamedTuple

from .saved import BYPASSED, MUTED, SUBGRAPH_INPUTS, Input, Link
from .scripts import GET, REROUTES, VIRTUAL
from .tree import Node, Scope

RELINK = "Link it again in ComfyUI"


class Output(NamedTuple):
    node: Node
    slot: int


class Widget(NamedTuple):
    node: Node
    name: str


class _Step(NamedTuple):
    scope: Scope
    link: Link | None
    type: str
    """What is wanted of the link, which decides the way through a bypassed node."""


def source_of(node: Node, slot: Input) -> Output | Widget | None:
    """A widget is that of a subgraph's instance."""
    step: _Step | Output | Widget | None = _Step(node.scope, slot.link, slot.type)
    visited = set()
    while isinstance(step, _Step):
        if step in visited:
            raise node.refusal(f"the link to its input {slot.name} runs in a circle", RELINK)
        visited.add(step)
        link = step.link
        host = step.scope.host
        if link is None:
            step = None
        elif (link, step.type) in step.scope.followed:
            step = step.scope.followed[link, step.type]
        elif host and link.origin == SUBGRAPH_INPUTS and link.slot < len(host.inputs):
            step = _outside(host, host.inputs[link.slot])
        elif link.origin in step.scope.nodes:
            step = _behind(step.scope.nodes[link.origin], link.slot, step.type)
        else:
            raise node.refusal(f"the link to its input {slot.name} comes from nowhere", RELINK)
    for each in visited:
        each.scope.followed[each.link, each.type] = step
    return step


def _outside(host: Node, slot: Input) -> _Step | Widget:
    if slot.link is None and slot.name in host.widgets:
        return Widget(host, slot.name)
    return _Step(host.scope, slot.link, slot.type)


def _behind(node: Node, slot: int, wanted: str) -> _Step | Output | None:
    """One step back from an output."""
    if node.saved.mode == MUTED:
        return None
    if node.saved.mode == BYPASSED:
        through = _bypass(node, slot, wanted)
        return _Step(node.scope, through.link, through.type) if through else None
    if node.inner:
        outputs = node.inner.graph.outputs
        if slot >= len(outputs):
            raise node.refusal(f"a link starts at its output {slot}, which it does not have", RELINK)
        return _Step(node.inner, outputs[slot], wanted)
    if node.type == GET:
        node = _setter(node)
    if node.type in REROUTES and node.inputs:
        return _Step(node.scope, node.inputs[0].link, wanted)
    return None if node.type in VIRTUAL else Output(node, slot)


def _setter(getter: Node) -> Node:
    """KJNodes' Get reads the Set of the same name, in its own graph or in one around it."""
    name = getter.widgets.get("value")
    for scope in getter.scope.outward():
        if setter := scope.setters.get(str(name)):
            return setter
    raise getter.refusal(f"no Set node is named {name!r}", "Choose its name again in ComfyUI")


def _bypass(node: Node, slot: int, wanted: str) -> Input | None:
    """The input that a bypassed node hands on: the one opposite the output if its type allows, else the first."""
    opposite = node.inputs[slot : slot + 1]
    if wanted == "*":
        return next(iter(opposite + node.inputs), None)
    given = node.saved.output_types[slot] if slot < len(node.saved.output_types) else "*"
    fitting = [each for each in node.inputs if _connects(each.type, given) and _connects(each.type, wanted)]
    exact = [each for each in node.inputs if each.type == wanted]
    return next(iter([each for each in opposite if each in fitting] + exact + fitting), None)


def _connects(first: str, second: str) -> bool:
    """A type may list several, with commas."""
    firsts = set(first.lower().split(","))
    seconds = set(second.lower().split(","))
    return "*" in firsts | seconds or bool(firsts & seconds)
