"""Makes a model's linear branches follow it through ComfyUI's LoRA, merge and save nodes.

Those nodes see only the layers of ComfyUI's own model, which has no proj_l. Adding such layers would not do: a plain
model may gain a branch from a LoRA or a merge, and its layers are shared with clones that must stay plain. So the
branches are an attachment, and the few functions that those nodes call are wrapped. Where no model or LoRA has a
branch, each returns what it would have returned.
"""

from __future__ import annotations

import logging
from typing import Any

from . import branch_guard, host_patches
from .host_patches import Function
from .models import branch_patches
from .models.branch_patches import CARRIER, Carried, LoraPart
from .models.linear_branches import ATTACHMENT, KINDS, LOST, PUBLISHED, TRAINING, LinearBranches, wan_blocks
from .reporting import model_files, prompt_graph

SAVED_PREFIX = "model.diffusion_model."
_log = logging.getLogger("attention_patch")


def install() -> None:
    host_patches.watch_loras(_load_lora)


def _follow_branches() -> None:
    """Not before some file has had one."""
    host_patches.follow_branches(
        _add_patches, _get_key_patches, _state_dict_for_saving, _save_checkpoint, _extract_lora
    )


def attach(model: Any, branches: LinearBranches | None) -> None:
    _follow_branches()
    if branches:
        model.set_attachments(ATTACHMENT, branches)
    else:
        model.remove_attachments(ATTACHMENT)
    branch_guard.add_to(model)


# The wrappers keep ComfyUI's names for the arguments, because a caller may pass them as keywords.


def _load_lora(original: Function, lora: Any, to_load: Any, *args: Any, **kwargs: Any) -> Any:
    rest, patches = branch_patches.split_lora(lora, to_load, original)
    if patches:
        _follow_branches()
    return original(rest, to_load, *args, **kwargs) | patches


def _get_key_patches(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    patches = original(model, *args, **kwargs)
    if branches := model.attachments.get(ATTACHMENT):
        for key in filter(CARRIER.fullmatch, patches):
            patches[key] = Carried(patches[key])
            patches[key].branches = branches
    return patches


def _add_patches(
    original: Function,
    model: Any,
    patches: Any,
    strength_patch: float = 1.0,
    strength_model: float = 1.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    taken = original(model, patches, strength_patch, strength_model, *args, **kwargs)
    # A LoRA's patches are offered to the text encoder too.
    if not hasattr(model.model, "diffusion_model"):
        return taken
    for key in taken:
        # A list is another model's weight. A LoRA's patch is not.
        if isinstance(key, str) and isinstance(patches[key], list) and (match := CARRIER.fullmatch(key)):
            _merge(model, getattr(patches[key], "branches", None), int(match[1]), (strength_model, strength_patch))
    parts = {key: part for key, patch in patches.items() if (part := branch_patches.lora_part(patch))}
    if parts and strength_patch != 0:
        _apply_lora(model, list(parts.values()), strength_patch, strength_model)
    return [*taken, *parts]


def _merge(model: Any, other: LinearBranches | None, block: int, shares: tuple[float, float]) -> None:
    own = model.attachments.get(ATTACHMENT)
    if own or other:
        attach(model, branch_patches.merged(own, other, wan_blocks(model), block, shares))


def _apply_lora(model: Any, parts: list[LoraPart], strength: float, strength_model: float) -> None:
    name, blocks = _lora_name(), wan_blocks(model)
    branches, unfit = model.attachments.get(ATTACHMENT), []
    for part in parts:
        before = branches or LinearBranches.zeros(name, blocks, model.attachments.get(TRAINING, PUBLISHED))
        if after := branch_patches.with_lora(before, blocks, part, strength, strength_model):
            branches = after
        else:
            unfit.append(part.layer)
    attach(model, branches)
    if unfit:
        why = f"{unfit[0]} is damaged, or does not fit this model" if blocks else "only Wan models can run one"
        warning = f"{name} has a linear branch that was left out{' in part' * (len(unfit) < len(parts))}: {why}."
        model.set_attachments(LOST, (*model.attachments.get(LOST, ()), warning))
        _log.warning("Attention Patch: %s", warning)


def _lora_name() -> str:
    """ComfyUI passes on only a LoRA's tensors. Of a node with several, we cannot tell which it is applying."""
    node = prompt_graph.upstream().get(prompt_graph.running_ids()[1] or "")
    names = model_files.names_in(node) if node else []
    return names[0] if len(names) == 1 else "A LoRA"


def _saved(model: Any, prefix: str, suffixes: tuple[str, str] = KINDS) -> dict[str, Any]:
    branches = model.attachments.get(ATTACHMENT)
    return branches.state_dict(prefix, suffixes) if branches else {}


def _state_dict_for_saving(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    return original(model, *args, **kwargs) | _saved(model, SAVED_PREFIX)


def _save_checkpoint(original: Function, output_path: str, model: Any, *args: Any, **kwargs: Any) -> Any:
    if branches := model.attachments.get(ATTACHMENT):
        kwargs["extra_keys"] = kwargs.get("extra_keys", {}) | _saved(model, SAVED_PREFIX)
        kwargs["metadata"] = (kwargs.get("metadata") or {}) | branches.training._asdict()
    return original(output_path, model, *args, **kwargs)


def _extract_lora(original: Function, model_diff: Any, *args: Any, **kwargs: Any) -> Any:
    """A branch is small, so its difference is stored whole, whatever the rank."""
    return original(model_diff, *args, **kwargs) | _saved(model_diff, "diffusion_model.", ("diff", "diff_b"))
