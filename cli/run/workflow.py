"""Reads a workflow in API form, and applies the command line's changes to it."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Workflow = dict[str, dict[str, Any]]
PATCH = "AttentionPatch"


class RunError(Exception):
    """Its message is for the user, and names the cause."""


def read(path: Path) -> Workflow:
    try:
        # From bytes, json works out UTF-8, UTF-16 and a byte-order mark by itself.
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise RunError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RunError(f"{path} is not UTF-8 or UTF-16 text: save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise RunError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}") from None
    if isinstance(stored, dict) and isinstance(stored.get("nodes"), list):
        raise RunError(f"{path} is in ComfyUI's UI format. Open it there, and save it with File > Export (API)")
    # The body of a POST /prompt.
    if isinstance(stored, dict) and isinstance(stored.get("prompt"), dict) and "class_type" not in stored["prompt"]:
        stored = stored["prompt"]
    if not isinstance(stored, dict) or not stored:
        raise RunError(f"{path} is not a workflow: it must be a JSON object of nodes, by id")
    for node_id, node in stored.items():
        if not (isinstance(node, dict) and isinstance(node.get("class_type"), str)):
            raise RunError(f"{path} is not a workflow in API form: {node_id!r} has no class_type")
        if not isinstance(node.setdefault("inputs", {}), dict):
            raise RunError(f"{path}: the inputs of node {node_id} must be a JSON object")
    return stored


def set_on_patches(workflow: Workflow, name: str, value: object) -> None:
    patches = [node for node in workflow.values() if node["class_type"] == PATCH]
    if not patches:
        raise RunError(f"--{name} needs an Attention Patch node, and this workflow has none")
    for node in patches:
        node["inputs"][name] = value


def assign(workflow: Workflow, assignment: str, inputs_of: Callable[[str], dict[str, Any]]) -> None:
    """`inputs_of` gives a node class's inputs as the server declares them."""
    target, equals, text = assignment.partition("=")
    if not equals or "." not in target:
        raise RunError(f"--set {assignment}: write it as NODE.INPUT=VALUE")
    node_id, name = _find(workflow, target.strip())
    node = workflow[node_id]
    declared = inputs_of(node["class_type"])
    if name not in declared and name not in node["inputs"]:
        raise RunError(f"--set {target}: {node['class_type']} has no input {name!r}. It has {', '.join(declared)}")
    kind = declared[name][0] if name in declared else None
    if kind == "STRING" or isinstance(node["inputs"].get(name), str):
        node["inputs"][name] = text
        return
    try:
        value = json.loads(text.lower() if kind == "BOOLEAN" else text)
    except json.JSONDecodeError:
        value = text
    # ComfyUI would read any text as true, and cut 2.5 steps down to 2.
    if kind == "BOOLEAN" and value not in (True, False):
        raise RunError(f"--set {target}: {text!r} is neither true nor false")
    if kind == "INT" and isinstance(value, float) and not value.is_integer():
        raise RunError(f"--set {target}: {text!r} is not a whole number")
    node["inputs"][name] = value


def _find(workflow: Workflow, target: str) -> tuple[str, str]:
    """A node goes by its id, its title or its class. Titles and inputs may both hold dots."""
    for dot in (at for at, letter in enumerate(target) if letter == "."):
        wanted = target[:dot]
        named = [key for key, x in workflow.items() if wanted in (x["class_type"], x.get("_meta", {}).get("title"))]
        if len(found := [wanted] if wanted in workflow else named) > 1:
            raise RunError(f"--set {target}: nodes {', '.join(found)} are all called {wanted!r}. Use an id")
        if found:
            return found[0], target[dot + 1 :]
    nodes = ", ".join(f"{key} ({node['class_type']})" for key, node in workflow.items())
    raise RunError(f"--set {target}: there is no such node. The workflow has {nodes}")
