"""`--set NODE.INPUT=VALUE`."""

from __future__ import annotations

import json

from .node_types import NodeTypes
from .patches import spell_out
from .workflow import Place, RunError, Workflow, label


def assign(workflow: Workflow, assignment: str, types: NodeTypes) -> Place:
    """Returns the input that it set."""
    target, equals, text = assignment.partition("=")
    if not equals or "." not in target:
        raise RunError(f"--set {target}: write it as NODE.INPUT=VALUE")
    node_id, name = _find(workflow, target.strip())
    class_type, inputs = workflow[node_id]["class_type"], workflow[node_id]["inputs"]
    declared = types.require(class_type)
    if name not in declared and name not in inputs:
        raise RunError(f"--set {target}: {class_type} has no input {name!r}. It has {', '.join(declared)}")
    kind = types.input(class_type, name).type
    is_text = kind == "STRING" or isinstance(inputs.get(name), str)
    spell_out(workflow[node_id], types)
    inputs[name] = text if is_text else _parse(target, text, kind)
    return node_id, name


def _parse(target: str, text: str, kind: str) -> object:
    try:
        value = json.loads(text.lower() if kind == "BOOLEAN" else text)
    except json.JSONDecodeError:
        value = text
    # ComfyUI would read any text as true, and cut 2.5 steps down to 2.
    if kind == "BOOLEAN" and value not in (True, False):
        raise RunError(f"--set {target}: {text!r} is neither true nor false")
    if kind == "INT" and isinstance(value, float) and not value.is_integer():
        raise RunError(f"--set {target}: {text!r} is not a whole number")
    return value


def _find(workflow: Workflow, target: str) -> Place:
    """A node goes by its id, its title or its class. Titles and inputs may both hold dots."""
    for dot in (at for at, letter in enumerate(target) if letter == "."):
        wanted = target[:dot]
        named = [key for key, x in workflow.items() if wanted in (x["class_type"], x.get("_meta", {}).get("title"))]
        if len(found := [wanted] if wanted in workflow else named) > 1:
            raise RunError(f"--set {target}: nodes {', '.join(found)} are all called {wanted!r}. Use an id")
        if found:
            return found[0], target[dot + 1 :]
    nodes = ", ".join(label(workflow, node_id) for node_id in workflow)
    raise RunError(f"--set {target}: there is no such node. The workflow has {nodes}")
