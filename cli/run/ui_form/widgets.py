"""Gives a node's saved values to the widgets that the server declares, or refuses them; and saves them again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ..workflow import RunError
from . import scripts
from .declared import AUTOGROW, CONTROLS, DYNAMIC_COMBO, MATCH_TYPE, Declared
from .saved import Input
from .text import escape_prompt
from .tree import CHECK_VALUES, Node

UPLOADS = ("image_upload", "video_upload", "animated_image_upload", "audio_upload")
COMPANIONS = {"control_after_generate", "control_filter_list", "upload"}
"""Widgets that the editor adds and saves, and that are no inputs."""

Assigned = tuple[dict[str, Any], list[Any]]
"""Values by the name of their input, and those that are left over."""


def restore(node: Node) -> None:
    """Sets the node's `widgets` and `inputs`, and its `fault` if it has one."""
    declared = list(node.declared.values())
    values, node.surplus = _by_name(node, declared) or _by_position(node, declared)
    values = scripts.migrate(node, values)
    shown = list(shown_inputs(declared, values))
    node.widgets = {spec.name: _value(spec, values) for spec in shown if spec.widget}
    if scripts.may_send(node):
        cause = f"the server has no input for its saved values {node.surplus!r:.80}, so its own script may build some"
        node.fault = node.refusal(cause)
    for spec in shown:
        node.fault = node.fault or _misfit(node, spec)
    node.inputs = _inputs(node, declared, shown)
    scripts.add_widgets(node)


def as_widget(value: Any, spec: Declared | None) -> Any:
    """What a widget must hold for the editor to send this value."""
    if isinstance(value, str) and spec and spec.options.get("dynamicPrompts"):
        return escape_prompt(value)
    return value.get("__value__", value) if isinstance(value, dict) else value


def saved_values(node: Node) -> dict[str, Any]:
    """The keys of the node's JSON that hold its `widgets`: the reverse of `restore`."""
    saved = node.saved
    if saved.named_values and not saved.values:
        # The old size would override the two sides.
        named = {name: value for name, value in saved.named_values.items() if name != "force_size"} | node.widgets
        return {"widgets_values": named, "widgets_values_named": named}
    values = list(saved.values) if node.positions else []
    for name, index in node.positions.items():
        values += [None] * (index + 1 - len(values))
        values[index] = node.widgets.get(name, values[index])
    controls = (value for value in saved.values if value in CONTROLS)
    for spec in shown_inputs(node.declared.values(), node.widgets):
        if spec.widget not in (None, "IMAGECOMPARE"):
            value = _value(spec, node.widgets)
            companions = [next(controls, "fixed")] if spec.has_control else []
            if spec.widget == "BOUNDING_BOX" and isinstance(value, dict):
                companions = list(value.values())
            values += [value, *(companions + [""] * spec.companions)[: spec.companions]]
    values += ["image"] * _has_upload_button(node.declared.values()) + scripts.surplus_of(node)
    if not saved.named_values:
        return {"widgets_values": values}
    # Where the names no longer fit, the list must do.
    names = saved.named_values if len(saved.named_values) == len(values) else ()
    return {"widgets_values": values, "widgets_values_named": dict(zip(names, values, strict=False))}


def _has_upload_button(declared: Iterable[Declared]) -> bool:
    return any(spec.options.get(upload) for spec in declared for upload in UPLOADS)


def shown_inputs(declared: Iterable[Declared], values: dict[str, Any]) -> Iterator[Declared]:
    """Lazy, so that a caller may fill in a combo's value before the inputs that depend on it are looked up."""
    for spec in declared:
        yield spec
        if spec.widget:
            yield from shown_inputs(spec.revealed_by(_value(spec, values)), values)


def _value(spec: Declared, values: dict[str, Any]) -> Any:
    value = values.get(spec.name, spec.default)
    if value is None and spec.widget in ("COMBO", DYNAMIC_COMBO):
        return next(iter(spec.choices), None)
    return value


def _by_name(node: Node, declared: list[Declared]) -> Assigned | None:
    """Names are safer than positions, which shift when a node gains a widget."""
    former_names = node.definition.get("fallbackWidgetsValuesNames") or []
    named = node.saved.named_values or dict(zip(former_names, node.saved.values, strict=False))
    if not named:
        return None
    shown = list(shown_inputs(declared, named))
    known = {spec.name for spec in shown} | COMPANIONS
    surplus = [value for name, value in named.items() if name not in known]
    # A widget that was renamed still has its place.
    was_renamed = surplus and any(spec.widget and spec.name not in named for spec in shown)
    if was_renamed and node.saved.values and not former_names:
        return None
    return named, surplus


def _by_position(node: Node, declared: list[Declared]) -> Assigned:
    remaining = _without_placeholders(list(node.saved.values), declared)
    values: dict[str, Any] = {}
    for spec in shown_inputs(declared, values):
        if not remaining:
            break
        if spec.widget in (None, "IMAGECOMPARE"):
            continue
        values[spec.name] = remaining.pop(0)
        companions = remaining[: spec.companions]
        del remaining[: spec.companions]
        is_shifted = spec.has_control and companions and companions[0] not in (*CONTROLS, True, False, None, "")
        if is_shifted:
            cause = f'{companions[0]!r:.60} stands where the "control after generate" of {spec.name} belongs'
            node.fault = node.refusal(cause, CHECK_VALUES)
    # The upload button comes last.
    if _has_upload_button(declared):
        remaining = remaining[1:]
    return values, remaining


def _without_placeholders(values: list[Any], declared: list[Declared]) -> list[Any]:
    """Older editors also saved a value for each input that is forced to be a socket. Only the count tells."""
    kept = []
    for spec in declared:
        if spec.widget or spec.options.get("forceInput"):
            kept += [bool(spec.widget)] * (1 + spec.has_control)
    if len(kept) != len(values):
        return values
    return [value for value, keep in zip(values, kept, strict=True) if keep]


def _inputs(node: Node, declared: list[Declared], shown: list[Declared]) -> list[Input]:
    """In the editor's order, on which a bypass depends: sockets, widgets, and then what a script added."""
    saved = {slot.name: slot for slot in node.inputs}
    sockets = [spec for spec in declared if not spec.widget]
    inputs = []
    for spec in sockets + [spec for spec in shown if spec not in sockets]:
        if spec.type == AUTOGROW:
            # The newest editors also give the group itself a socket.
            inputs += [saved.pop(name) for name in list(saved) if f"{name}.".startswith(f"{spec.name}.")]
            continue
        slot = saved.pop(spec.name, Input(spec.name, "*"))
        # An input that matches others has the type of what they are linked to.
        kind = slot.type if spec.type == MATCH_TYPE else spec.type
        inputs.append(Input(spec.name, kind, slot.link, bool(spec.widget)))
    # The editor drops the socket of a widget that no longer exists.
    return inputs + [slot for slot in saved.values() if not slot.is_widget]


def _misfit(node: Node, spec: Declared) -> RunError | None:
    saved = node.input(spec.name)
    if not spec.widget:
        is_scripted = scripts.fills_in(spec, saved)
        return node.refusal(f"its input {spec.name} is filled in by a script") if is_scripted else None
    value = node.widgets[spec.name]
    if (saved and saved.link) or _fits(spec, value):
        return None
    return node.refusal(f"its saved value {value!r:.60} does not fit the input {spec.name}", CHECK_VALUES)


def _fits(spec: Declared, value: Any) -> bool:
    """False for a misplaced value that the server would cast without a word. What it rejects is left to it."""
    match spec.widget:
        case "INT":
            return value.is_integer() if isinstance(value, float) else not isinstance(value, bool)
        case "FLOAT":
            return not isinstance(value, bool)
        case "BOOLEAN":
            return value in (True, False, None)
        case "STRING":
            return isinstance(value, str | None)
    # The chosen option says which inputs the next values belong to.
    return spec.widget != DYNAMIC_COMBO or value in spec.choices
