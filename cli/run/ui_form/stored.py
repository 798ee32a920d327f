"""Makes the copy of a saved workflow that the outputs carry, which must be the one that ran."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from ..workflow import Place, RunError, Workflow, all_inputs
from . import convert
from .entries import Entries
from .rewrite import Rewrite
from .tree import Node
from .widgets import as_widget, saved_values


def matching(
    saved: dict[str, Any], prompt: Workflow, object_info: dict[str, Any], exported: Workflow | None = None
) -> dict[str, Any] | None:
    """A copy of `saved` that converts to `prompt`, changed no more than it takes. None if widgets cannot say it.

    `exported` is the editor's own prompt for `saved`.
    """
    entries = convert(saved, object_info)
    prompt = copy.deepcopy(prompt)
    # The editor also sends what its previews and buttons hold, which no conversion gives.
    for node_id, name, value in all_inputs(exported or {}):
        is_extra = node_id in entries.prompt and name not in entries.prompt[node_id]["inputs"]
        if is_extra and prompt[node_id]["inputs"][name] == value:
            del prompt[node_id]["inputs"][name]
    if wrong := _differences(entries, prompt):
        _set_widgets(entries, prompt, wrong)
        entries = convert(entries.root.graph.raw, object_info)
    # What is left needs a node or a link, or differs between two users of one widget.
    for unpacks in (False, True):
        if wrong := _differences(entries, prompt):
            rewrite = Rewrite(convert(entries.root.graph.raw, object_info), prompt, object_info)
            with contextlib.suppress(RunError):
                rewritten = convert(rewrite.mend(wrong, unpacks), object_info)
                entries = entries if _differences(rewritten, prompt) else rewritten
    is_right = entries.prompt.keys() == prompt.keys() and not _differences(entries, prompt)
    return entries.root.graph.raw if is_right else None


def _differences(entries: Entries, prompt: Workflow) -> set[Place]:
    found = {(node_id, name): value for node_id, name, value in all_inputs(entries.prompt)}
    wanted = {(node_id, name): value for node_id, name, value in all_inputs(prompt)}
    wrong = {place for place, value in wanted.items() if place not in found or found[place] != value}
    return wrong | (entries.choices & wanted.keys())


def _set_widgets(entries: Entries, prompt: Workflow, wrong: set[Place]) -> None:
    holders: set[Node] = set()
    for node_id, name in wrong:
        value = prompt[node_id]["inputs"][name]
        node = entries.nodes.get(node_id)
        if node is None or isinstance(value, list):
            continue
        # An input that a combo has just revealed has no origin yet.
        holder, widget = entries.origins.get((node_id, name), (node, name))
        holder.widgets[widget] = as_widget(value, None if holder.inner else node.declared.get(name))
        holders.add(holder)
    for holder in holders:
        holder.saved.raw.update(saved_values(holder))
