"""Writes the defaults of a newly added Attention Patch into both forms of every template."""

from __future__ import annotations

import json
from typing import Any

from attention_patch.nodes import defaults

from ..checkout import ROOT


def patch_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """A template in mode sla keeps its sparsity, which is its checkpoint's."""
    sparsity = inputs["sparsity"] if inputs["mode"] == "sla" else defaults.SPARSITY
    added = {"max_error": 0.0, "references": defaults.REFERENCES}
    return inputs | {"sparsity": sparsity, "sparse_start": defaults.SPARSE_START} | added


def widget_values(inputs: dict[str, Any]) -> list[Any]:
    return [value for value in inputs.values() if not isinstance(value, list)]


def main() -> None:
    for api_path in (ROOT / "workflows" / "api").glob("*.json"):
        ui_path = ROOT / "workflows" / api_path.name
        api, ui = api_path.read_text("utf-8"), ui_path.read_text("utf-8")
        for node in json.loads(api).values():
            if node["class_type"] == "AttentionPatch":
                old, new = node["inputs"], patch_inputs(node["inputs"])
                # As text, because the files are laid out with a node on each line.
                api = api.replace(json.dumps(old), json.dumps(new))
                ui = ui.replace(json.dumps(widget_values(old)), json.dumps(widget_values(new)))
        api_path.write_text(api, "utf-8")
        ui_path.write_text(ui, "utf-8")


if __name__ == "__main__":
    main()
