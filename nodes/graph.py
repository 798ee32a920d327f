"""Reads the prompt that is running. A node's own copy may be out of date, because its result is cached."""

from __future__ import annotations

from typing import Any

from comfy_execution.utils import get_executing_context
from server import PromptServer


def model_chain() -> dict[str, dict[str, Any]]:
    """By id, the running node and those that its model came through. Empty outside a queued prompt."""
    if not (context := get_executing_context()):
        return {}
    running = PromptServer.instance.prompt_queue.currently_running.copy().values()
    prompt: dict[str, Any] = next((item[2] for item in running if item[1] == context.prompt_id), {})
    chain, waiting = {}, [context.node_id]
    while waiting:
        if (node_id := waiting.pop()) in prompt and node_id not in chain:
            chain[node_id] = node = prompt[node_id]
            waiting += [link[0] for name in ("model", "guider") if isinstance(link := node["inputs"].get(name), list)]
    return chain
