"""Reads the prompt that is running. A node's own copy may be out of date, because its result is cached."""

from __future__ import annotations

from typing import Any

from comfy_execution.utils import get_executing_context
from server import PromptServer


def running_ids() -> tuple[str | None, str | None]:
    """Of the prompt and of its node. Both are None outside a queued prompt."""
    context = get_executing_context()
    return (context.prompt_id, context.node_id) if context else (None, None)


def upstream(*input_names: str) -> dict[str, dict[str, Any]]:
    """By id, the running node and those that it depends on through inputs of these names, or through any."""
    prompt_id, start = running_ids()
    running = PromptServer.instance.prompt_queue.currently_running.copy().values() if prompt_id else ()
    prompt: dict[str, Any] = next((item[2] for item in running if item[1] == prompt_id), {})
    found, waiting = {}, [start or ""]
    while waiting:
        if (node_id := waiting.pop()) in prompt and node_id not in found:
            found[node_id] = prompt[node_id]
            inputs = found[node_id]["inputs"]
            links = (inputs.get(name) for name in input_names or inputs)
            waiting += [link[0] for link in links if isinstance(link, list) and link and isinstance(link[0], str)]
    return found
