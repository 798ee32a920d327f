"""The values that a subgraph's instance holds for the widgets inside it.

A widget is promoted by linking it to an input of the subgraph, and the instance saves a value for each such input.
The other forms in which editors save a promotion are turned into that one.
"""

from __future__ import annotations

from typing import Any

from .saved import SUBGRAPH_INPUTS, Input, Link
from .tree import CHECK_VALUES, Node

OWN_INPUT = "-1"
"""In place of an inner node's id, it says that a proxy stands for one of the subgraph's inputs."""


def promote(host: Node) -> None:
    """Sets the instance's `widgets`. The nodes inside must have theirs already."""
    for port in host.inputs:
        for node, slot in _fed_by(host, port):
            # A node that the server lacks has no values, but its widgets still take a place among the saved ones.
            if slot.is_widget or slot.name in node.widgets:
                host.widgets.setdefault(port.name, node.widgets.get(slot.name))
    if proxies := host.saved.properties.get("proxyWidgets"):
        _restore_proxies(host, proxies if isinstance(proxies, list) else [proxies])
    else:
        _restore_values(host)


def _restore_values(host: Node) -> None:
    saved = host.saved
    values = saved.named_values or dict(zip(host.widgets, saved.values, strict=False))
    host.positions = {name: index for index, name in enumerate(saved.named_values or host.widgets)}
    if len(saved.values) > len(values):
        host.fault = host.refusal(f"it has {len(saved.values)} saved values for {len(values)} widgets", CHECK_VALUES)
    host.widgets |= {name: value for name, value in (values | _set_aside(host)).items() if value is not None}

    # The newest editors keep the inputs that a promoted combo reveals, such as "format.codec", on the instance.
    links = {slot.name: slot.link for slot in saved.inputs}
    for name in links | values:
        if host.input(name) is None:
            _hand_down(host, host.add_input(name, links.get(name)))


def _set_aside(host: Node) -> dict[str, Any]:
    """An editor that could not migrate a proxy keeps its value apart, and prefers it from then on."""
    entries = host.saved.properties.get("proxyWidgetErrorQuarantine")
    values: dict[str, Any] = {}
    for entry in entries if isinstance(entries, list) else []:
        match entry:
            case {"originalEntry": [node_id, str(name), *_], "hostValue": value} if node_id == OWN_INPUT:
                values.setdefault(name, value)
    return values


def _hand_down(host: Node, revealed: Input) -> None:
    """Links a revealed input to each node inside that its combo is linked to."""
    combo = next((port for port in host.inputs if revealed.name.startswith(f"{port.name}.")), None)
    if combo is None:
        return
    for node, slot in _fed_by(host, combo):
        name = slot.name + revealed.name.removeprefix(combo.name)
        _connect(host, revealed, node, node.input(name) or node.add_input(name))


def _restore_proxies(host: Node, proxies: list[Any]) -> None:
    """Older editors list each promoted widget as [inner node, widget], and save the values in that order."""
    for index, proxy in enumerate(proxies):
        match proxy:
            case [node_id, str(name)] if str(node_id) == OWN_INPUT:
                holder = host
            case [node_id, str(name), *owner]:
                node = host.inner.nodes.get(str(node_id)) if host.inner else None
                if node is None:
                    continue
                holder, name = _holder(host, node, _nested_name(node, name, owner) if node.inner else name)
            case _:
                raise host.refusal(f"{proxy!r:.60} does not name a promoted widget")
        value = host.saved.values[index] if index < len(host.saved.values) else None
        if holder is host and name in host.widgets:
            host.positions[name] = index
        if value is not None and name in holder.widgets:
            holder.widgets[name] = value


def _holder(host: Node, node: Node, name: str) -> tuple[Node, str]:
    """The node and the widget that take a proxy's value. The instance gains an input for it if it has none."""
    slot = node.input(name)
    if slot and slot.link is None and name in node.widgets:
        added = host.add_input(f"{node.saved.id}: {name}")
        host.widgets[added.name] = node.widgets[name]
        _connect(host, added, node, slot)
    if slot and slot.link and slot.link.origin == SUBGRAPH_INPUTS and slot.link.slot < len(host.inputs):
        return host, host.inputs[slot.link.slot].name
    return node, name


def _nested_name(host: Node, proxied: str, owner: list[Any]) -> str:
    """Which input of a nested instance a proxy means. The id of the widget's own node may come as "3: seed"."""
    *prefixes, name = proxied.split(": ")
    owner_id = next(map(str, prefixes[-1:] + owner), None)
    for port in host.inputs:
        for node, slot in _fed_by(host, port):
            *inner_ids, widget = slot.name.split(": ")
            if name in (port.name, widget) and owner_id in (None, node.saved.id, *inner_ids):
                return port.name
    return name


def _fed_by(host: Node, port: Input) -> list[tuple[Node, Input]]:
    """What an input of an instance is linked to inside, in the order in which the links were made."""
    link = _link_from(host, port)
    fed = [(node, slot) for node, slot in host.inner.users[link] if slot.link == link] if host.inner else []
    return sorted(fed, key=lambda pair: pair[1].link.rank if pair[1].link else 0)


def _connect(host: Node, port: Input, node: Node, slot: Input) -> None:
    link = _link_from(host, port)
    node.scope.users[link].append((node, slot))
    slot.link = link


def _link_from(host: Node, port: Input) -> Link:
    return Link(SUBGRAPH_INPUTS, host.inputs.index(port))
