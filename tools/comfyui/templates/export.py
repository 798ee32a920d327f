"""Turns a template into the two files that ComfyUI reads: the editor's form and the API's."""

from __future__ import annotations

import graphlib
import json
from typing import Any, NamedTuple

from . import layout, note
from .graph import Group, Node, Template
from .schema import Input, Schema, schemas_of

GROUP_COLOUR = "#3f789e"
ATTENTION_COLOUR = "#b58b2a"
EMPTY_NOTE: dict[str, Any] = {"inputs": [], "outputs": [], "properties": {}}
# The canvas behind a note suits its links in both themes. No colour of a node's own does.
NOTE_COLOURS = {"color": "transparent", "bgcolor": "transparent"}


class Link(NamedTuple):
    """In the order in which a workflow stores it."""

    id: int
    source: int
    source_slot: int
    target: int
    target_slot: int
    type: str


def api_form(template: Template, object_info: dict[str, Any]) -> str:
    schemas = schemas_of(template.nodes, object_info)
    lines = [f'  "{node.id}": {json.dumps(_api_node(node, schemas[node.kind]))}' for node in template.nodes]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def ui_form(template: Template, object_info: dict[str, Any]) -> str:
    schemas = schemas_of(template.nodes, object_info)
    read_me = Node(template.nodes[-1].id + 1, "MarkdownNote", "Read me")
    places = layout.arrange(template, schemas, read_me)
    links = _links(template.nodes, schemas)
    contents = {node: _contents(node, schemas[node.kind], links) for node in template.nodes}
    contents[read_me] = EMPTY_NOTE | NOTE_COLOURS | {"widgets_values": [note.text(template)]}
    sources = {node: [output.node for output in node.sources.values()] for node in contents}
    order = list(graphlib.TopologicalSorter(sources).static_order())
    nodes = []
    for node, content in contents.items():
        frame = _frame(node, places.nodes[node], template.is_collapsed(node))
        nodes.append(frame | {"order": order.index(node)} | content)
    workflow = {
        "version": 0.4,
        "last_node_id": read_me.id,
        "last_link_id": len(links),
        "nodes": nodes,
        "links": links,
        "groups": [_group(id, group, box) for id, (group, box) in enumerate(places.groups.items(), 1)],
    }
    return _with_a_line_for_each_item(workflow)


def _api_node(node: Node, schema: Schema) -> dict[str, Any]:
    inputs = {}
    for each in schema.inputs:
        if source := node.sources.get(each.name):
            inputs[each.name] = [str(source.node.id), source.slot]
        elif each.is_widget:
            inputs[each.name] = each.widget_value(node)
    return {"class_type": node.kind, "inputs": inputs}


def _slots(node: Node, schema: Schema) -> list[Input]:
    """A widget is stored as an input too, once it has a link."""
    return [*schema.sockets, *(widget for widget in schema.widgets if widget.name in node.sources)]


def _links(nodes: list[Node], schemas: dict[str, Schema]) -> list[Link]:
    links: list[Link] = []
    for node in nodes:
        for slot, each in enumerate(_slots(node, schemas[node.kind])):
            if source := node.sources.get(each.name):
                links.append(Link(len(links) + 1, source.node.id, source.slot, node.id, slot, each.type))
    return links


def _frame(node: Node, box: layout.Box, is_collapsed: bool) -> dict[str, Any]:
    title = {"title": node.title} if node.title else {}
    place = {"pos": [box.x, box.y], "size": [box.width, box.height]}
    flags = {"collapsed": True} if is_collapsed else {}
    return {"id": node.id, "type": node.kind, **title, **place, "flags": flags, "mode": 0}


def _contents(node: Node, schema: Schema, links: list[Link]) -> dict[str, Any]:
    # The front end offers to download those of these files that are missing.
    models = [{"name": file.name, "url": file.url, "directory": file.directory} for file in node.files]
    return {
        "inputs": _inputs(node, schema, links),
        "outputs": _outputs(node, schema, links),
        "properties": {"models": models} if models else {},
        "widgets_values": _widget_values(node, schema),
    }


def _inputs(node: Node, schema: Schema, links: list[Link]) -> list[dict[str, Any]]:
    arriving = {link.target_slot: link.id for link in links if link.target == node.id}
    inputs = []
    for slot, each in enumerate(_slots(node, schema)):
        widget = {"widget": {"name": each.name}} if each.is_widget else {}
        inputs.append({"name": each.name, "type": each.type, **widget, "link": arriving.get(slot)})
    return inputs


def _outputs(node: Node, schema: Schema, links: list[Link]) -> list[dict[str, Any]]:
    outputs = []
    for slot, (name, kind) in enumerate(schema.outputs):
        leaving = [link.id for link in links if (link.source, link.source_slot) == (node.id, slot)]
        outputs.append({"name": name, "type": kind, "links": leaving})
    return outputs


def _widget_values(node: Node, schema: Schema) -> list[Any]:
    values = []
    for each in schema.widgets:
        values.append(each.widget_value(node))
        if each.is_seed:
            values.append("fixed")
    return values


def _group(id: int, group: Group, box: layout.Box) -> dict[str, Any]:
    colour = ATTENTION_COLOUR if group.title in ("Attention", "Sweep") else GROUP_COLOUR
    return {"id": id, "title": group.title, "bounding": box, "color": colour, "font_size": 24, "flags": {}}


def _with_a_line_for_each_item(workflow: dict[str, Any]) -> str:
    """So that a diff shows which nodes changed."""
    entries = []
    for key, value in workflow.items():
        if isinstance(value, list):
            items = ",\n".join(f"    {json.dumps(item)}" for item in value)
            entries.append(f'  "{key}": [\n{items}\n  ]')
        else:
            entries.append(f'  "{key}": {json.dumps(value)}')
    return "{\n" + ",\n".join(entries) + "\n}\n"
