"""Places a template's groups and nodes.

The template browser zooms until the nodes fill three quarters of the window, and below a zoom of 0.57 the canvas
draws no text. In a window of 1440 x 790, that leaves 1,870 x 1,016 for the nodes, with their title bars.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .graph import Group, Node, Template
from .schema import Schema

NODE_TITLE = 30
"""A node's title bar lies above its position."""
GROUP_TITLE = 44
MARGIN = 10
GAP = 16
COLLAPSED = 22
"""With the gap, this holds a title bar."""
WIDTH = 270
WIDE = 350
"""For a prompt or a picture, and for the first column, whose loaders show the names of files."""
# Nodes 2.0 draws taller rows than the canvas does, and the same file must suit both.
SOCKET_ROW = 24
WIDGET_ROW = 28
PADDING = 20
TEXT_BOX = 60


class Size(NamedTuple):
    width: int
    height: int


SIZES = {
    "MarkdownNote": Size(WIDE, 440),
    # With room for their panels and previews.
    "AttentionPatch": Size(400, 590),
    "AttentionPatchLoader": Size(WIDE, 195),
    "AttentionPatchReport": Size(WIDE, 250),
    "AttentionPatchCompare": Size(620, 900),
    "AttentionPatchSweep": Size(640, 940),
    "LoadImage": Size(WIDE, 320),
    "SaveVideo": Size(WIDE, 290),
}
LOWEST_PATCH = Size(400, 340)
"""A patch grows when the user chooses sla. One that has no node beneath it needs no room for that."""


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


@dataclass
class Layout:
    nodes: dict[Node, Box] = field(default_factory=dict)
    groups: dict[Group, Box] = field(default_factory=dict)


def arrange(template: Template, schemas: dict[str, Schema], note: Node) -> Layout:
    """The note stands at the top of the first column, and takes what height that column has to spare."""
    columns = [[Group("About", note), *template.columns[0]], *template.columns[1:]]
    lowest = [column[-1].nodes[-1] for column in columns]
    sizes = {node: _size(node, schemas, node in lowest) for node in (note, *template.nodes)}
    rooms = {node: COLLAPSED if template.is_collapsed(node) else NODE_TITLE + sizes[node].height for node in sizes}
    height = max(_column_height(column, rooms) for column in columns)
    spare = height - _column_height(columns[0], rooms)
    sizes[note] = Size(WIDE, sizes[note].height + spare)
    rooms[note] += spare

    layout = Layout()
    x = 0
    for column in columns:
        width = max(sizes[node].width for group in column for node in group.nodes)
        y = 0
        for group in column:
            # All columns end level.
            bottom = height if group is column[-1] else y + _group_height(group, rooms)
            layout.groups[group] = Box(x, y, width + 2 * MARGIN, bottom - y)
            y += GROUP_TITLE
            for node in group.nodes:
                layout.nodes[node] = Box(x + MARGIN, y + NODE_TITLE, width, sizes[node].height)
                y += rooms[node] + GAP
            y = bottom + GAP
        x += width + 2 * MARGIN + GAP
    # The note is transparent, so neither a group nor the wires to the next column may lie behind it.
    del layout.groups[columns[0][0]]
    layout.nodes[note] = layout.nodes[note]._replace(width=WIDE - 2 * MARGIN)
    return layout


def _size(node: Node, schemas: dict[str, Schema], is_lowest: bool) -> Size:
    if node.kind == "AttentionPatch" and is_lowest:
        return LOWEST_PATCH
    if node.kind in SIZES:
        return SIZES[node.kind]
    schema = schemas[node.kind]
    text_boxes = sum(widget.is_text_box for widget in schema.widgets)
    widgets = len(schema.widgets) + sum(widget.is_seed for widget in schema.widgets)
    sockets = max(len(schema.sockets), len(schema.outputs))
    height = PADDING + sockets * SOCKET_ROW + widgets * WIDGET_ROW + text_boxes * TEXT_BOX
    return Size(WIDE if text_boxes else WIDTH, height)


def _group_height(group: Group, rooms: dict[Node, int]) -> int:
    return GROUP_TITLE + sum(rooms[node] + GAP for node in group.nodes) - GAP + MARGIN


def _column_height(column: Sequence[Group], rooms: dict[Node, int]) -> int:
    return sum(_group_height(group, rooms) + GAP for group in column) - GAP
