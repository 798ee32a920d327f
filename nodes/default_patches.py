"""The default mode: as a prompt is queued, each sampler's model that has no Attention Patch gets a newly added one."""

from __future__ import annotations

import contextlib
import copy
import logging
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from server import PromptServer

import nodes as comfy_nodes

from ..runtime.settings import Settings
from . import default_mode
from .hook import wrappers
from .hook.host import SLOT
from .reporting import metadata
from .reporting.prompt_graph import Prompt, is_link, upstream_in
from .sampler_rule import may_sample, sampled_inputs

PATCH, REPORT, COMPARE = "AttentionPatch", "AttentionPatchReport", "AttentionPatchCompare"
SOURCE = "default_mode"
"""In such a node's `_meta`: where the mode was set. The editor drops it, which leaves an ordinary node."""
_log = logging.getLogger("attention_patch")


def install() -> None:
    PromptServer.instance.add_on_prompt_handler(_on_prompt)
    if (default := _read()).mode:
        _log.info("Attention Patch: the default mode is %s, from %s.", default.mode, default.source)


def source_of(node: dict[str, Any]) -> str | None:
    """None for a node that the user added."""
    meta = node.get("_meta")
    return meta.get(SOURCE) if isinstance(meta, dict) else None


def applies_to(model: Any) -> bool:
    if not isinstance(model, ModelPatcher) or wrappers.KEY in model.attachments:
        return False
    if wrappers.hook_of(model) is not None:
        _decline("another node has chosen this model's attention. Remove that node, or add an Attention Patch after it")
        return False
    return True


def announce(mode: str, source: str, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper of the sampler, just outside the patch's own."""
    # ComfyUI's LoRA trainer is a sampler too. These options are the run's own copy.
    if torch.is_grad_enabled():
        _decline("this model is being trained")
        options = executor.class_obj.model_options["transformer_options"]
        del options[SLOT], options["wrappers"][WrappersMP.APPLY_MODEL][wrappers.KEY]
        return executor.original(*args, **kwargs)
    _log.info("Attention Patch: this model has no patch of its own, and runs in mode %s, from %s.", mode, source)
    return executor(*args, **kwargs)


def _decline(why: str) -> None:
    _log.info("Attention Patch: the default mode is not applied, because %s.", why)


def _read() -> default_mode.DefaultMode:
    default = default_mode.read()
    if default.error:
        _log.error("Attention Patch: %s", default.error)
    return default


def _on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    mode, source, _ = _read()
    if mode:
        try:
            request = request | {"prompt": _with_patches(copy.deepcopy(request["prompt"]), mode, source)}
        except (AttributeError, KeyError, TypeError) as error:
            # It goes on as it came, to ComfyUI's own checks.
            _decline(f"the prompt cannot be read ({error!r})")
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        patches = {key: source_of(node) for key, node in request["prompt"].items() if node["class_type"] == PATCH}
        metadata.prepare(request, patches)
    return request


def _with_patches(prompt: Prompt, mode: str, source: str | None) -> Prompt:
    sampled = [(node["inputs"], name) for node in prompt.values() for name in sampled_models(node)]
    for inputs, name in sampled:
        link = inputs[name]
        if has_patch(prompt, link):
            continue
        # It is part of the node's cache key, so it must not change with the rest of the prompt. A colon means subgraph.
        patch_id = f"default-mode-{link[0]}-{link[1]}".replace(":", ".")
        prompt[patch_id] = {
            "class_type": PATCH,
            "inputs": {"model": link, "mode": mode, "sparsity": Settings.sparsity},
            "_meta": {"title": "Attention Patch", SOURCE: source},
        }
        inputs[name] = [patch_id, 0]
    if not sampled and not any(node["class_type"] == COMPARE for node in prompt.values()):
        _decline("no sampler or guider in this prompt takes a MODEL")
    _rewire_reports(prompt)
    return prompt


def has_patch(prompt: Prompt, model_link: list[Any]) -> bool:
    return any(node["class_type"] == PATCH for node in upstream_in(prompt, model_link[0], "model").values())


def sampled_models(node: dict[str, Any]) -> list[str]:
    """The names of the inputs through which a node takes a model that it samples, or bundles for a sampler."""
    kind = comfy_nodes.NODE_CLASS_MAPPINGS.get(node["class_type"])
    links = [name for name, value in node["inputs"].items() if is_link(value)]
    if kind is None or not links:
        return []
    outputs = list(map(str, kind.RETURN_TYPES))
    if not may_sample(node["class_type"], outputs):
        return []
    types = kind.INPUT_TYPES()
    declared = {**types.get("required", {}), **types.get("optional", {})}
    sampled = sampled_inputs({name: str(spec[0]) for name, spec in declared.items()}, outputs)
    return [name for name in links if name in sampled]


def _rewire_reports(prompt: Prompt) -> None:
    """An Attention Report reads its facts from the patched model that made its samples."""
    for inputs in (node["inputs"] for node in prompt.values() if node["class_type"] == REPORT):
        if is_link(model := inputs.get("model")) and is_link(samples := inputs.get("samples")):
            added = (key for key, node in upstream_in(prompt, samples[0]).items() if source_of(node))
            inputs["model"] = next(([key, 0] for key in added if model[0] in upstream_in(prompt, key, "model")), model)
