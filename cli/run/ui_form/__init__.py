"""Turns a workflow saved from ComfyUI's editor into the prompt that the editor's Export (API) would give.

The steps: read the JSON (saved), lay out the subgraphs (tree), give the saved values to the widgets (widgets,
promoted), and write each node (entries) with its links followed to their source (links).
`stored` goes the other way.
"""

from __future__ import annotations

from typing import Any

from ..workflow import RunError, Workflow, all_inputs, upstream
from . import scripts
from .entries import Entries
from .promoted import promote
from .tree import Node, lay_out
from .widgets import restore

INSTALL = "Install the pack that has it, or open the workflow in ComfyUI, replace the node and use File > Export (API)"


def to_prompt(saved: dict[str, Any], object_info: dict[str, Any]) -> Workflow:
    return convert(saved, object_info).prompt


def convert(saved: dict[str, Any], object_info: dict[str, Any]) -> Entries:
    """`object_info` is the server's answer to GET /object_info.

    Raises RunError for a node that cannot be converted faithfully. If no output needs that node, it is left out.
    """
    entries = Entries(lay_out(saved, object_info))
    nodes = list(entries.root.walk())
    # Backwards, because an instance of a subgraph starts from the values inside it.
    for node in reversed(nodes):
        _restore(node)

    outputs = []
    faults: dict[str, RunError] = {}
    # As in the editor, only a subgraph at the top takes the nodes inside along when it is muted or bypassed.
    for node in (node for node in nodes if node.is_on and node.top.is_on):
        if cause := scripts.acts_on_graph(node):
            raise node.refusal(cause)
        if node.inner and node.fault:
            raise node.fault
        if node.inner or node.type in scripts.VIRTUAL:
            continue
        if _may_be_output(node):
            outputs.append(node.id)
        try:
            entries.add(node)
        except RunError as fault:
            faults[node.id] = fault
        # Running out of it is no fault of one node.
        entries.budget.spend()

    prompt = entries.prompt
    for node_id in upstream(prompt | {node_id: {"inputs": {}} for node_id in faults}, outputs or faults):
        if node_id in faults:
            raise faults[node_id]
    if not prompt:
        raise RunError("the workflow has no node to run: it is empty, or all of its nodes are muted or bypassed")
    for node_id, name, value in all_inputs(prompt):
        if isinstance(value, list) and value[0] not in prompt:
            del prompt[node_id]["inputs"][name]
    entries.work_out_texts(prompt)
    return entries


def _restore(node: Node) -> None:
    if node.inner:
        promote(node)
    elif node.type in scripts.VIRTUAL:
        node.widgets = dict(zip(["value"], node.saved.values, strict=False))
        node.positions = {"value": 0}
    elif node.definition:
        restore(node)
    else:
        node.fault = node.refusal("the server has no node of this type", INSTALL)


def _may_be_output(node: Node) -> bool:
    """An unknown node that is given something may be the one that saves the video."""
    if not node.definition:
        return any(slot.link is not None for slot in node.inputs)
    return bool(node.definition.get("output_node"))
