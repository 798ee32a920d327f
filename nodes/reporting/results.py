"""What each of the pack's nodes showed in the latest prompts, for a page that was elsewhere when they ran."""

from __future__ import annotations

from typing import Any

from server import PromptServer

from ...kernels.errors import KernelError
from ...runtime.bounded import keep_latest
from ...runtime.report.run_report import UNFINISHED
from . import prompt_graph

OUTPUT_KEYS = {
    "attention_report": "report",
    "attention_comparison": "comparison",
    "attention_sweep": "sweep",
    "attention_loader": "note",
}
"""In the history's outputs, and in a result."""
SHOW_THEIR_ERRORS = tuple(f"AttentionPatch{kind}" for kind in ("", "Loader", "Report", "Compare", "Raylight"))


def shared(name: str) -> dict[str, Any]:
    """Kept on the server, so that two copies of the pack fill one store."""
    return vars(PromptServer.instance).setdefault(f"attention_patch_{name}", {})


def add(node_id: str, **facts: Any) -> None:
    """To the running prompt's result for this node, which then also depends on the node that is running."""
    prompt_id, running_id = prompt_graph.running_ids()[0], prompt_graph.queued_id()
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
    state, entry = _state_and_entry(prompt_id)
    # A node whose result was cached has not run, but has an output.
    cached = {node_id: _facts_of(output) for node_id, output in entry.get("outputs", {}).items()}
    nodes = {node_id: facts | {"depends_on": [node_id]} for node_id, facts in cached.items() if facts}
    nodes |= shared("results").get(prompt_id, {})
    if error := dict(entry.get("status", {}).get("messages", ())).get("execution_error"):
        for node_id in _nodes_to_show(error, nodes):
            nodes[node_id] = nodes.get(node_id, {"depends_on": [node_id]}) | {
                "error": error["exception_message"].strip()
            }
    return {"state": state, "nodes": nodes}


def _nodes_to_show(error: dict[str, Any], nodes: dict[str, Any]) -> list[str]:
    """ComfyUI shows an error's message among much else, and blames the sampler for those of a patch."""
    if error["node_type"] in SHOW_THEIR_ERRORS:
        return [error["node_id"]]
    if not error["exception_type"].endswith(KernelError.__name__):
        return []
    return [node_id for node_id, facts in nodes.items() if facts.get("report", {}).get("summary") == UNFINISHED]


def _facts_of(output: dict[str, Any]) -> dict[str, Any]:
    facts = {name: output[key][-1] for key, name in OUTPUT_KEYS.items() if output.get(key)}
    if "comparison" in facts:
        facts["chart"] = output["images"][-1]
    return facts


def _state_and_entry(prompt_id: str) -> tuple[str, dict[str, Any]]:
    queue = PromptServer.instance.prompt_queue
    # In the order in which a prompt passes through them, so that one which moves on meanwhile is not missed.
    running, waiting = queue.get_current_queue_volatile()
    for state, items in (("waiting", waiting), ("running", running)):
        if any(item[1] == prompt_id for item in items):
            return state, {}
    entry = queue.get_history(prompt_id).get(prompt_id)
    if entry is None:
        return "unknown", {}
    return "finished" if entry["status"]["completed"] else "failed", entry
