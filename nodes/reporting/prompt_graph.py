"""Reads the prompt that is running. A node's own copy may be out of date, because its result is cached."""

from __future__ import annotations

import graphlib
import hashlib
import json
from typing import Any, TypeGuard

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context
from server import PromptServer

Prompt = dict[str, dict[str, Any]]


def running_ids() -> tuple[str | None, str | None]:
    """Of the prompt and of its node. Both are None outside a queued prompt."""
    context = get_executing_context()
    return (context.prompt_id, context.node_id) if context else (None, None)


def queued_id() -> str | None:
    """Of the running node, or of the one in the queued prompt that expanded into it."""
    _, node_id = running_ids()
    return node_id and get_progress_state().dynprompt.get_real_node_id(node_id)


def prompt_to_save() -> Prompt:
    """The one that save nodes write into their files. `running_prompt` is a copy of it."""
    return get_progress_state().dynprompt.get_original_prompt()


def running_prompt() -> Prompt:
    prompt_id, _ = running_ids()
    running = PromptServer.instance.prompt_queue.currently_running.copy().values() if prompt_id else ()
    return next((item[2] for item in running if item[1] == prompt_id), {})


def upstream(*input_names: str) -> Prompt:
    """From the running node."""
    return upstream_in(running_prompt(), running_ids()[1] or "", *input_names)


def upstream_in(prompt: Prompt, start: str, *input_names: str) -> Prompt:
    """A node, and those that it depends on through inputs of these names, or through any. The nearest come first."""
    found, waiting = {}, [start]
    while waiting:
        if (node_id := waiting.pop(0)) in prompt and node_id not in found:
            found[node_id] = prompt[node_id]
            inputs = found[node_id]["inputs"]
            waiting += [link[0] for link in map(inputs.get, input_names or inputs) if is_link(link)]
    return found


def signatures(prompt: Prompt) -> dict[str, str]:
    """By id, sources first: a digest of each node's inputs and of all that feeds it, in which ids play no part."""
    sources = {key: [x[0] for x in node["inputs"].values() if is_link(x)] for key, node in prompt.items()}
    found: dict[str, str] = {}
    try:
        order = [key for key in graphlib.TopologicalSorter(sources).static_order() if key in prompt]
    except graphlib.CycleError:
        return found

    def plain(value: Any) -> Any:
        if is_link(value):
            return found.get(value[0]), value[1]
        # ComfyUI's validation turns 8 into 8.0.
        return int(value) if isinstance(value, float) and value.is_integer() else value

    for key in order:
        inputs = {name: plain(value) for name, value in prompt[key]["inputs"].items()}
        text = json.dumps([prompt[key]["class_type"], inputs], sort_keys=True, default=repr)
        found[key] = hashlib.sha256(text.encode()).hexdigest()
    return found


def is_link(value: Any) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
