"""What each of the pack's nodes showed in the latest prompts, for a page that was elsewhere when they ran."""

from __future__ import annotations

from typing import Any

from server import PromptServer

from ...runtime.bounded import keep_latest
from . import prompt_graph

OUTPUT_KEYS = {"attention_report": "report", "attention_comparison": "comparison", "attention_sweep": "sweep"}
"""In the history's outputs, and in a result."""


def shared(name: str) -> dict[str, Any]:
    """Kept on the server, so that two copies of the pack fill one store."""
    return vars(PromptServer.instance).setdefault(f"attention_patch_{name}", {})


def add(node_id: str, **facts: Any) -> None:
    """To the running prompt's result for this node, which then also depends on the node that is running."""
    prompt_id, running_id = prompt_graph.running_ids()
    if prompt_id is None:
        return
    nodes = shared("results").get(prompt_id, {})
    earlier = nodes.get(node_id, {})
    depends_on = list(dict.fromkeys([*earlier.get("depends_on", [node_id]), running_id]))
    # Replaced and never changed, because the server's thread reads it.
    keep_latest(shared("results"), prompt_id, nodes | {node_id: earlier | facts | {"depends_on": depends_on}})


def add_output(output: dict[str, Any]) -> None:
    """Of the running node. The history has it only once the whole prompt has ended."""
    _, node_id = prompt_graph.running_ids()
    if node_id is not None:
        add(node_id, **_facts_of(output))


def of_prompt(prompt_id: str) -> dict[str, Any]:
    state, outputs = _state_and_outputs(prompt_id)
    # A node whose result was cached has not run, but has an output.
    cached = {node_id: _facts_of(output) for node_id, output in outputs.items()}
    nodes = {node_id: facts | {"depends_on": [node_id]} for node_id, facts in cached.items() if facts}
    return {"state": state, "nodes": nodes | shared("results").get(prompt_id, {})}


def _facts_of(output: dict[str, Any]) -> dict[str, Any]:
    facts = {name: output[key][-1] for key, name in OUTPUT_KEYS.items() if output.get(key)}
    if "comparison" in facts:
        facts["chart"] = output["images"][-1]
    return facts


def _state_and_outputs(prompt_id: str) -> tuple[str, dict[str, Any]]:
    queue = PromptServer.instance.prompt_queue
    # In the order in which a prompt passes through them, so that one which moves on meanwhile is not missed.
    running, waiting = queue.get_current_queue_volatile()
    for state, items in (("waiting", waiting), ("running", running)):
        if any(item[1] == prompt_id for item in items):
            return state, {}
    entry = queue.get_history(prompt_id).get(prompt_id)
    if entry is None:
        return "unknown", {}
    return "finished" if entry["status"]["completed"] else "failed", entry["outputs"]
