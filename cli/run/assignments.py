"""`--set NODE.INPUT=VALUE`."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from .limits import Budget
from .node_types import NodeTypes
from .patches import spell_out
from .ui_form.declared import Declared
from .ui_form.text import as_in_javascript
from .ui_form.widgets import shown_inputs
from .workflow import Place, RunError, Workflow, label


def assign(workflow: Workflow, assignment: str, types: NodeTypes) -> Place:
    """Returns the input that it set."""
    target, equals, text = assignment.partition("=")
    if not equals or "." not in target:
        raise RunError(f"--set {target}: write it as NODE.INPUT=VALUE")
    node_id, name = _find(workflow, target.strip())
    class_type, inputs = workflow[node_id]["class_type"], workflow[node_id]["inputs"]
    declared = {spec.name: spec for spec in shown_inputs(types.require(class_type).values(), inputs)}
    if name not in declared and name not in inputs:
        raise RunError(f"--set {target}: {class_type} has no input {name!r}. It has {', '.join(declared)}")
    value = _parse(target, text, declared.get(name) or types.input(class_type, name), inputs.get(name))
    spell_out(workflow[node_id], types)
    inputs[name] = value
    return node_id, name


def _parse(target: str, text: str, spec: Declared, before: object) -> object:
    """As the type that the server declares. Where that says nothing, text stays text."""
    kind = spec.widget or spec.type
    value: object = text
    with contextlib.suppress(ValueError):
        value = float(text)
    with contextlib.suppress(ValueError, RunError):
        value = Budget("--set").parse(text.lower() if kind == "BOOLEAN" else text)
    if spec.choices and not spec.options.get("multi_select"):
        spelled = [choice for choice in spec.choices if as_in_javascript(choice) == text]
        return next(iter(spelled + [choice for choice in spec.choices if choice == value]), text)
    if kind == "STRING" or (isinstance(before, str) and kind not in ("INT", "FLOAT", "BOOLEAN")):
        return text
    if kind == "FLOAT" and isinstance(value, float) and not math.isfinite(value):
        raise RunError(f"--set {target}: {text!r} is not a number")
    # ComfyUI would read any text as true, and cut 2.5 steps down to 2.
    if kind == "BOOLEAN" and value not in (True, False):
        raise RunError(f"--set {target}: {text!r} is neither true nor false")
    if kind == "INT" and isinstance(value, float) and not value.is_integer():
        raise RunError(f"--set {target}: {text!r} is not a whole number")
    return int(value) if kind == "INT" and isinstance(value, float) else value


def _find(workflow: Workflow, target: str) -> Place:
    """A node goes by its id, its title or its class. Titles and inputs may both hold dots."""
    for dot in (at for at, letter in enumerate(target) if letter == "."):
        wanted = target[:dot]
        named = [key for key, node in workflow.items() if wanted in _names(node)]
        if len(found := [wanted] if wanted in workflow else named) > 1:
            raise RunError(f"--set {target}: nodes {', '.join(found)} are all called {wanted!r}. Use an id")
        if found:
            return found[0], target[dot + 1 :]
    nodes = ", ".join(label(workflow, node_id) for node_id in workflow)
    raise RunError(f"--set {target}: there is no such node. The workflow has {nodes}")


def _names(node: dict[str, Any]) -> tuple[str | None, ...]:
    """The rest of the patch's title is only there for the editor's search."""
    title = node.get("_meta", {}).get("title")
    return node["class_type"], title, "Attention Patch" if title == "Attention Patch (Sage, sparse)" else None
