"""What the editor makes of the inputs that the server declares: sockets, and widgets with their defaults."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

DYNAMIC_COMBO = "COMFY_DYNAMICCOMBO_V3"
AUTOGROW = "COMFY_AUTOGROW_V3"
MATCH_TYPE = "COMFY_MATCHTYPE_V3"

WIDGET_DEFAULTS: dict[str, Any] = {
    "INT": 0,
    "FLOAT": 0,
    "BOOLEAN": False,
    "STRING": "",
    "MARKDOWN": "",
    "TEXTAREA": "",
    "PAINTER": "",
    "COMBO": None,
    DYNAMIC_COMBO: None,
    "COLOR": "#000000",
    "COLORS": [],
    "BOUNDING_BOX": {"x": 0, "y": 0, "width": 512, "height": 512},
    "BOUNDING_BOXES": [],
    "CURVE": {"points": [[0, 0], [1, 1]], "interpolation": "monotone_cubic"},
    "RANGE": {"min": 0, "max": 1},
    "IMAGECOMPARE": ["", ""],
}
"""The widgets whose saved value is what the editor sends, with what each holds if the server names no default."""
CONTROLS = ("fixed", "increment", "decrement", "randomize", "increment-wrap")


@dataclass
class Declared:
    name: str
    type: str
    options: dict[str, Any]
    """Such as `default`, `max`, and a combo's `options`."""
    is_required: bool

    @property
    def widget(self) -> str | None:
        """The kind of its widget, or None for a socket."""
        if self.options.get("forceInput") or (self.options.get("defaultInput") and not self.is_required):
            return None
        kind = self.options.get("widgetType", self.type)
        # VideoHelperSuite's widgets draw a plain value in their own way.
        if kind.startswith("VHS"):
            kind = self.type
        return kind if kind in WIDGET_DEFAULTS else None

    @property
    def choices(self) -> list[Any]:
        choices = self.options.get("options") or []
        return [choice["key"] for choice in choices] if self.widget == DYNAMIC_COMBO else choices

    @property
    def default(self) -> Any:
        if self.options.get("multi_select"):
            return []
        if self.widget in ("COMBO", DYNAMIC_COMBO):
            return self.options.get("default") or next(iter(self.choices), None)
        default = self.options.get("default")
        return WIDGET_DEFAULTS[self.widget or ""] if default is None else default

    @property
    def has_control(self) -> bool:
        """Whether "control after generate" follows it."""
        is_seed = self.widget == "INT" and self.name in ("seed", "noise_seed")
        return bool(self.options.get("control_after_generate", is_seed))

    @property
    def companions(self) -> int:
        """How many widgets follow it that are saved, and are no inputs."""
        if self.widget == "BOUNDING_BOX":
            return len(WIDGET_DEFAULTS["BOUNDING_BOX"])
        count = int(self.has_control)
        # A combo's control comes with a filter.
        if self.widget == "COMBO":
            count *= 2
        # A list that the editor fetches has a switch for refreshing it, and may have a button.
        if remote := self.options.get("remote"):
            count += 1 + bool(remote.get("refresh_button"))
        return count

    def revealed_by(self, value: Any) -> list[Declared]:
        """The inputs that a combo adds when it has this value."""
        if self.widget == DYNAMIC_COMBO:
            chosen = (choice["inputs"] for choice in self.options["options"] if choice["key"] == value)
            return list(declared_inputs({"input": next(chosen, {})}, prefix=f"{self.name}.").values())
        # VideoHelperSuite lists the settings of each video format as [name, type, options].
        formats = self.options.get("formats")
        if isinstance(formats, dict):
            return [_declared(name, spec, is_required=False) for name, *spec in formats.get(str(value), [])]
        return []


def declared_inputs(definition: dict[str, Any], prefix: str = "") -> dict[str, Declared]:
    """By name. The definition's `input_order` survives a proxy that sorts the keys of JSON."""
    inputs = []
    for group in ("required", "optional"):
        specs = (definition.get("input") or {}).get(group) or {}
        names = [*(definition.get("input_order") or {}).get(group, []), *specs]
        inputs += [_declared(prefix + name, specs[name], group == "required") for name in names if name in specs]
    return {spec.name: spec for spec in inputs}


def _declared(name: str, spec: list[Any], is_required: bool) -> Declared:
    kind = spec[0] if spec else ""
    options = spec[1] if len(spec) > 1 and isinstance(spec[1], dict) else {}
    # Older nodes give a combo's options in the place of its type.
    if isinstance(kind, list):
        return Declared(name, "COMBO", options | {"options": kind}, is_required)
    return Declared(name, str(kind), options, is_required)
