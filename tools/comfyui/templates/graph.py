"""What a template is written in: nodes, the groups that hold them, and the files that they load."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class ModelFile(NamedTuple):
    directory: str
    """Under ComfyUI's models folder."""
    url: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class Output(NamedTuple):
    node: Node
    slot: int


class Node:
    """An input is a value, a ModelFile, `node[slot]`, or a node for its first output. The rest keep their defaults."""

    def __init__(self, id: int, kind: str, title: str | None = None, /, **inputs: Any) -> None:
        self.id = id
        self.kind = kind
        self.title = title
        self.inputs = {name: value[0] if isinstance(value, Node) else value for name, value in inputs.items()}

    def __getitem__(self, slot: int) -> Output:
        return Output(self, slot)

    @property
    def sources(self) -> dict[str, Output]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, Output)}

    @property
    def files(self) -> list[ModelFile]:
        return [value for value in self.inputs.values() if isinstance(value, ModelFile)]


class Group:
    """Its nodes stand one above another."""

    def __init__(self, title: str, *nodes: Node) -> None:
        self.title = title
        self.nodes = nodes


@dataclass(frozen=True)
class Template:
    name: str
    model: str
    task: str
    advice: str
    """The note's own part, in Markdown."""
    columns: Sequence[Sequence[Group]]
    """From left to right, and each from the top."""
    collapsed: Collection[Node | str] = ()
    """The nodes, or kinds of node, that show only their title, so that a large template still opens readable."""

    def is_collapsed(self, node: Node) -> bool:
        return node in self.collapsed or node.kind in self.collapsed

    @property
    def nodes(self) -> list[Node]:
        nodes = (node for column in self.columns for group in column for node in group.nodes)
        return sorted(nodes, key=lambda node: node.id)

    @property
    def files(self) -> list[ModelFile]:
        return sorted({file for node in self.nodes for file in node.files})
