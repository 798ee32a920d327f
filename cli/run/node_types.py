"""What the server declares about its nodes, asked for only when it is needed."""

from __future__ import annotations

import functools
import urllib.parse
from typing import Any

from .connection import Connection, Refused
from .ui_form.declared import Declared, declared_inputs
from .workflow import RunError, Workflow


class NodeTypes:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[str, Any] = {}
        self._inputs: dict[str, dict[str, Declared]] = {}

    @functools.cached_property
    def object_info(self) -> dict[str, Any]:
        """Every node's declaration, which can take many megabytes."""
        everything = self._connection.get("/object_info")
        self._known |= everything
        return everything

    def outputs(self, class_type: str) -> list[str]:
        """Each one's type."""
        return [kind if isinstance(kind, str) else "COMBO" for kind in self._declaration(class_type).get("output", ())]

    def may_be_output(self, class_type: str) -> bool:
        """A proxy may hide a node's declaration."""
        declaration = self._declaration(class_type)
        return not declaration or bool(declaration.get("output_node"))

    def inputs(self, class_type: str) -> dict[str, Declared]:
        if class_type not in self._inputs:
            self._inputs[class_type] = declared_inputs(self._declaration(class_type))
        return self._inputs[class_type]

    def input(self, class_type: str, name: str) -> Declared:
        """Its type is empty if the server does not declare it."""
        return self.inputs(class_type).get(name, Declared(name, "", {}, is_required=False))

    def require(self, class_type: str) -> dict[str, Declared]:
        """As `inputs`, but a node that the server lacks is an error."""
        if not self._declaration(class_type):
            raise RunError(f"the server has no node {class_type}: install its pack there, and restart ComfyUI")
        return self.inputs(class_type)

    def require_all(self, workflow: Workflow) -> None:
        for node in workflow.values():
            self.require(node["class_type"])

    def _declaration(self, class_type: str) -> dict[str, Any]:
        """Empty for a node that the server lacks, which the server itself names when it gets the prompt."""
        if class_type not in self._known:
            try:
                answer = self._connection.get(
                    f"/object_info/{urllib.parse.quote(class_type, safe='', errors='replace')}"
                )
            except Refused as error:
                # A proxy may pass on only the routes that run a prompt, or take a slash in the name for a path.
                if error.status not in (403, 404):
                    raise
                answer = {}
            self._known[class_type] = answer.get(class_type, {})
        return self._known[class_type]
