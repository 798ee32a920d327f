"""What the scripts of the editor, of this pack and of popular packs do to a prompt, and which cannot be followed."""

from __future__ import annotations

from typing import Any

from ..workflow import PATCH, PATCH_FORMAT_1
from .declared import CONTROLS, Declared
from .saved import Input
from .tree import SET, Node

GET = "GetNode"
REROUTES = ("Reroute", "Reroute (rgthree)", SET)
"""Each hands on what it is given."""
PRIMITIVE = "PrimitiveNode"
_RGTHREE_CONTROLS = (
    "Bookmark",
    "Fast Actions Button",
    "Fast Bypasser",
    "Fast Groups Bypasser",
    "Fast Groups Muter",
    "Fast Muter",
    "Label",
    "Mute / Bypass Relay",
    "Mute / Bypass Repeater",
    "Node Collector",
)
"""What they did is saved in the modes of other nodes."""
VIRTUAL = {*REROUTES, GET, PRIMITIVE, "Note", "MarkdownNote", *(f"{name} (rgthree)" for name in _RGTHREE_CONTROLS)}
"""Nodes that exist only in the editor."""

POWER_LORA_LOADER = "Power Lora Loader (rgthree)"
CUSTOM_COMBO = "CustomCombo"
SCRIPTED_WIDGETS = ("LOAD_3D", "WEBCAM", "AUDIO_RECORD", "COMFY_DYNAMICGROUP_V3")
"""The editor's own widgets whose value is made when the workflow is queued."""


def acts_on_graph(node: Node) -> str | None:
    """Why the prompt cannot be known while this node is on, even if nothing is linked to it."""
    if node.type.startswith(("workflow>", "workflow/")):
        return "it is a group node, which the editor rebuilds as a subgraph when it loads one"
    broadcasts = node.type.startswith(("Anything Everywhere", "Prompts Everywhere"))
    is_linked = any(slot.link is not None for slot in node.saved.inputs)
    if (broadcasts and is_linked) or node.type == "Seed Everywhere" or node.saved.properties.get("ue_convert"):
        return "its script links it to other nodes when the workflow is queued"
    if node.type == "Random Unmuter (rgthree)":
        return "its script turns other nodes on when the workflow is queued"
    if node.type == "VHS_SelectLatest":
        return "its script looks for a file when the workflow is queued"
    return None


def fills_in(spec: Declared, saved: Input | None) -> bool:
    """Whether an input that is none of the plain widgets is some script's widget, and not a socket."""
    if spec.options.get("forceInput") or spec.options.get("defaultInput") or spec.type == "RESOLUTION_PREVIEW":
        return False
    if spec.options.get("widgetType", spec.type) in SCRIPTED_WIDGETS:
        return True
    if saved:
        return saved.is_widget
    # Every socket is saved, linked or not.
    return spec.is_required and not spec.type.startswith("COMFY_")


def may_send(node: Node) -> bool:
    """Whether values saved beyond the declared widgets may be inputs that a pack's script adds."""
    if not str(node.definition.get("python_module")).startswith("custom_nodes"):
        return False
    # The rows of LoRAs are converted. The others save only their buttons and the state of their previews.
    if node.type in (POWER_LORA_LOADER, "Seed (rgthree)") or (node.type.startswith("VHS_") and node.saved.named_values):
        return False
    # Such a node saves the text or the pictures that it last showed.
    if node.definition.get("output_node") and not node.widgets:
        return False
    return any(value not in (None, "", *CONTROLS) for value in node.surplus)


def migrate(node: Node, values: dict[str, Any]) -> dict[str, Any]:
    """The changes that scripts make to saved values."""
    values = dict(values)
    if node.type == PATCH:
        for name, absent in (PATCH_FORMAT_1 | {"forecast": 0}).items():
            # Some editors saved the status panel's empty text after the last input.
            if values.get(name) in (None, ""):
                values[name] = absent
    elif node.type.startswith("VHS_"):
        _migrate_video_helper(node, values)
    return values


def _migrate_video_helper(node: Node, values: dict[str, Any]) -> None:
    if "save_image" in values:
        values.setdefault("save_output", values["save_image"])
    # force_size was a choice such as "Disabled", "Custom Width" or "512x?". Now a side of 0 is left free.
    size = str(values.get("force_size", "Custom"))
    if "x" in size:
        for name, side in zip(("custom_width", "custom_height"), size.split("x"), strict=False):
            values[name] = int(side) if side.isdecimal() else 0
    if size in ("Disabled", "Custom Height"):
        values["custom_width"] = 0
    if size in ("Disabled", "Custom Width"):
        values["custom_height"] = 0


def add_widgets(node: Node) -> None:
    """The widgets that the server does not declare."""
    values = node.saved.values
    if node.type == CUSTOM_COMBO:
        # Saved as the choice, its index and the options. Older editors saved no index.
        options = [value for value in values[1:] if isinstance(value, str)]
        if not options or options[-1]:
            options.append("")
        node.widgets |= {f"option{number}": option for number, option in enumerate(options, 1)}
    elif node.type == POWER_LORA_LOADER:
        rows = [dict(value) for value in values if isinstance(value, dict) and "lora" in value]
        for number, row in enumerate(rows, 1):
            clip_strength = row.pop("strengthTwo", None)
            if node.saved.properties.get("Show Strengths") == "Separate Model & Clip":
                row["strengthTwo"] = 1 if clip_strength is None else clip_strength
            node.widgets[f"lora_{number}"] = row


def surplus_of(node: Node) -> list[Any]:
    """The reverse of `add_widgets`, for the rows of LoRAs."""
    if node.type != POWER_LORA_LOADER:
        return node.surplus
    rows = (row for name, row in node.widgets.items() if name.startswith("lora_"))
    return [next(rows) if isinstance(value, dict) and "lora" in value else value for value in node.surplus]


def computed_inputs(node: Node, inputs: dict[str, Any]) -> dict[str, Any]:
    """Those that follow from the node's other inputs."""
    if node.type != CUSTOM_COMBO:
        return {}
    options = [value for name, value in node.widgets.items() if name.startswith("option")]
    choice = node.widgets["choice"] if isinstance(inputs["choice"], list) else inputs["choice"]
    return {"index": options.index(choice) if choice in options else -1}
