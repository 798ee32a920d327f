"""Tells the stand-in for `sageattention` whether anyone asked for it. Otherwise its attention is exact."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Iterable
from typing import Any

from comfy.cli_args import args
from comfy_execution.progress import get_progress_state
from server import PromptServer

import nodes as comfy_nodes

from ..kernels.asked import Asked
from . import default_mode
from .reporting.prompt_graph import Prompt, running_ids, upstream_in

SAGE = re.compile(r"(?<![A-Za-z])(?i:sage|sparge)|(?<!Sheet)Sage|Sparge|sageatt[en]|RadialAttn")
"""Not message, usage or SheetSage. RadialAttn is a pack that cannot run without Sage."""
FILE = re.compile(r"\.[A-Za-z]\w*( \[\w+\])?$")
OFF = ("", "0", "false", "no", "none", "off", "disable", "disabled")
MARK = "attention_patch_sage"
"""An input that no node declares, so that only ComfyUI's cache reads it."""

_first_answers: dict[str, bool] = {}
"""By class, of the nodes that got an answer which their own inputs do not explain."""


def install() -> None:
    if args.use_sage_attention:
        return
    Asked.by_host = _is_asked
    PromptServer.instance.add_on_prompt_handler(_on_prompt)


def _is_asked() -> bool:
    if not PromptServer.instance.prompt_queue.currently_running:
        return _default_mode_asks()
    # A pack's own thread has no running node, but belongs to the running prompt.
    return _answer(get_progress_state().prompt_id, running_ids()[1])


@functools.lru_cache(4)
def _answer(_prompt_id: str, node_id: str | None) -> bool:
    graph = get_progress_state().dynprompt
    prompt = {key: graph.get_node(key) for key in graph.all_node_ids()}
    answer = _default_mode_asks() or _any_asks(prompt.values())
    if node_id and not _any_asks(upstream_in(prompt, node_id).values()):
        _first_answers.setdefault(prompt[graph.get_real_node_id(node_id)]["class_type"], answer)
        for item in list(PromptServer.instance.prompt_queue.queue):
            _mark(item[2])
    if not answer:
        logging.getLogger("attention_patch").info(
            "Attention Patch: %s calls sageattention, and gets exact attention, because the workflow does not ask for"
            " Sage. For 8 bits, set the default mode, or start ComfyUI with --use-sage-attention.",
            prompt[node_id]["class_type"] if node_id else "a node",
        )
    return answer


def _on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    if _first_answers:
        # A prompt that cannot be read goes on to ComfyUI's own checks.
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            _mark(request["prompt"])
    return request


def _mark(prompt: Prompt) -> None:
    """ComfyUI's cache knows a node by its inputs, and would give the result that it got under the other answer."""
    answer = _default_mode_asks() or _any_asks(prompt.values())
    for node in prompt.values():
        if _first_answers.get(node["class_type"], answer) != answer:
            node["inputs"][MARK] = answer


def _default_mode_asks() -> bool:
    return default_mode.read().mode not in (None, "dense")


def _any_asks(nodes: Iterable[dict[str, Any]]) -> bool:
    return any(map(_asks, nodes))


def _asks(node: dict[str, Any]) -> bool:
    name, inputs = node["class_type"], node["inputs"]
    if name.startswith("AttentionPatch"):
        return inputs.get("mode", "dense") != "dense" and inputs.get("enabled") is not False
    for key, value in inputs.items():
        if key != MARK and SAGE.search(key) and str(value).lower() not in OFF:
            return True
        if isinstance(value, str) and SAGE.search(value) and not FILE.search(value) and _is_combo(name, key):
            return True
    return bool(SAGE.search(name))


def _is_combo(class_name: str, input_name: str) -> bool:
    """A text may speak of a sage."""
    types = comfy_nodes.NODE_CLASS_MAPPINGS[class_name].INPUT_TYPES()
    declared = {**types.get("required", {}), **types.get("optional", {})}
    # A dynamic combo's own inputs have its name before theirs.
    kind = declared.get(input_name.partition(".")[0], ("",))[0]
    return not isinstance(kind, str) or "COMBO" in kind
