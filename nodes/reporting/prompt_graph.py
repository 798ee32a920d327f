"""Reads the prompt that is running. A node's own copy may be out of date, because its result is cached."""

from __future__ import annotations

from typing import Any, TypeGuard

from comfy_execution.utils import get_executing_context
from server import PromptServer

Prompt = dict[str, dict[str, Any]]


def running_ids() -> tuple[str | None, str | None]:
    """Of the prompt and of its node. Both are None outside a queued prompt."""
    context = get_executing_context()
    return (context.prompt_id, context.node_id) if context else (None, None)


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


def is_link(value: Any) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
