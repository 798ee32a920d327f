"""raylight's workers keep a patch after its node has gone. So once one was queued, prompts take it off first."""

from __future__ import annotations

import contextlib
from typing import Any

from server import PromptServer

import nodes as comfy_nodes

from .reporting import prompt_graph
from .reporting.prompt_graph import Prompt, is_link

NODE, ACTORS = "AttentionPatchRaylight", "RAY_ACTORS"
Use = tuple[str, str, str]
"""A node, its input that takes the workers, and the node that gives them."""


class _Workers:
    were_patched = False
    wiring: object = None
    """Of the latest prompt that had a patch or took one off."""
    changes = 0


def install() -> None:
    PromptServer.instance.add_on_prompt_handler(_on_prompt)


def fingerprint() -> int:
    """The workers hold only the latest patch, so going back to an earlier one must not be answered from cache."""
    prompt = prompt_graph.prompt_to_save()
    signatures = prompt_graph.signatures(prompt)
    patches = {key: signatures.get(key) for key, node in prompt.items() if node["class_type"] == NODE}
    wiring = patches, _uses(prompt)
    _Workers.changes += wiring != _Workers.wiring
    _Workers.wiring = wiring
    return _Workers.changes


def _on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    # A prompt that cannot be read goes on to ComfyUI's own checks.
    with contextlib.suppress(AttributeError, IndexError, KeyError, TypeError):
        prompt = request["prompt"]
        _Workers.were_patched |= any(node["class_type"] == NODE for node in prompt.values())
        if _Workers.were_patched:
            _add_resets(prompt)
    return request


def _add_resets(prompt: Prompt) -> None:
    """Straight after each loader, so that it runs before any patch. A patch needs none before it."""
    uses = _uses(prompt)
    users = {user for user, _, _ in uses}
    loaders = {source for user, _, source in uses if source not in users and prompt[user]["class_type"] != NODE}
    for user, name, source in uses:
        if source in loaders:
            reset, inputs = f"unpatched-{source}".replace(":", "."), prompt[user]["inputs"]
            off = {"ray_actors": inputs[name], "enabled": False, "mode": "auto", "sparsity": 0.0}
            prompt[reset] = {"class_type": NODE, "inputs": off}
            inputs[name] = [reset, 0]


def _uses(prompt: Prompt) -> set[Use]:
    def gives_actors(link: list[Any]) -> bool:
        kind = comfy_nodes.NODE_CLASS_MAPPINGS.get(prompt.get(link[0], {}).get("class_type"))
        return kind is not None and list(kind.RETURN_TYPES)[link[1] : link[1] + 1] == [ACTORS]

    links = ((key, name, x) for key, node in prompt.items() for name, x in node["inputs"].items() if is_link(x))
    return {(key, name, link[0]) for key, name, link in links if gives_actors(link)}
