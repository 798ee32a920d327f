"""Spells the names of models in subfolders as the server does: with backslashes on Windows, and slashes elsewhere."""

from __future__ import annotations

from pathlib import PureWindowsPath

from .node_types import NodeTypes
from .ui_form.declared import Declared
from .workflow import Workflow, all_inputs


def match_separators(workflow: Workflow, types: NodeTypes) -> None:
    """Only a name that the server lists is changed, so a backslash in a prompt's text stays."""
    for node_id, name, value in all_inputs(workflow):
        node = workflow[node_id]
        if _is_in_a_subfolder(value):
            node["inputs"][name] = _as_listed(value, types.input(node["class_type"], name))
        # A row of a node for several LoRAs, which declares no list of its own.
        elif isinstance(value, dict) and _is_in_a_subfolder(value.get("lora")):
            node["inputs"][name] = value | {"lora": _as_listed(value["lora"], types.input("LoraLoader", "lora_name"))}


def _is_in_a_subfolder(value: object) -> bool:
    return isinstance(value, str) and ("/" in value or "\\" in value) and "\n" not in value and "." in value


def _as_listed(name: str, declared: Declared) -> str:
    listed = [choice for choice in declared.choices if isinstance(choice, str)]
    alike = (choice for choice in listed if PureWindowsPath(choice).parts == PureWindowsPath(name).parts)
    return name if name in listed else next(alike, name)
