"""Linear branches in the form of ComfyUI's weight patches, which is how its LoRA and merge nodes pass weights on."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.lora
from torch import Tensor

from .linear_branches import KINDS, LinearBranches, layer_name

LORA_KEY = re.compile(r"(.*[._]proj_l)\..+")
LORA_BLOCK = re.compile(r"(?<![a-z])(?<!vace_)blocks[._](\d+)[._](?:self_attn|attn1)[._]")
PATCH_TYPE = "attention_patch_linear_branch"
CARRIER = re.compile(r"diffusion_model\.blocks\.(\d+)\.self_attn\.o\.weight")
"""In a merge, a block's branch goes with this weight of its self-attention, and so at the same ratio."""


class Carried(list[Any]):
    """What `get_key_patches` returns for a carrier weight, with the branches of the model that it came from."""

    branches: LinearBranches


class LoraPart(NamedTuple):
    """What a LoRA has for one branch's weight or bias."""

    layer: str
    """As the file names it."""
    block: int | None
    kind: str
    patch: Any
    """One of ComfyUI's patches, the whole tensor, or None where ComfyUI could not read it."""


def split_lora(
    lora: dict[str, Tensor], known_layers: dict[str, Any], load_lora: Callable[..., dict[str, Any]]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The rest of the LoRA, and the patches for its proj_l. A model that has such layers itself keeps them."""
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key in lora:
        if (match := LORA_KEY.fullmatch(str(key))) and match[1] not in known_layers:
            layers[match[1]][key] = lora[key]
    if not layers:
        return lora, {}
    taken = {key for tensors in layers.values() for key in tensors}
    rest, patches = {key: x for key, x in lora.items() if key not in taken}, {}
    for layer, tensors in layers.items():
        block = int(match[1]) if (match := LORA_BLOCK.search(layer)) else None
        # A LoRA for a plain model has nothing to be a difference from, so it may hold the layer whole.
        found: dict[str, Any] = {key: tensors.pop(key) for kind in KINDS if (key := f"{layer}.{kind}") in tensors}
        found |= load_lora(tensors, {layer: f"{layer}.weight"})
        name = layer if block is None else layer_name(block)
        for key, patch in (found or {f"{layer}.weight": None}).items():
            kind = key.rpartition(".")[2]
            patches[f"diffusion_model.{name}.{kind}"] = (PATCH_TYPE, (LoraPart(layer, block, kind, patch),))
    return rest, patches


def lora_part(patch: Any) -> LoraPart | None:
    is_ours = isinstance(patch, tuple) and len(patch) == 2 and isinstance(patch[0], str) and patch[0] == PATCH_TYPE
    return patch[1][0] if is_ours else None


def with_lora(
    branches: LinearBranches, blocks: int, part: LoraPart, strength: float, strength_model: float
) -> LinearBranches | None:
    """None if the part does not fit."""
    layer, block, kind, patch = part
    if block is None or block >= blocks or patch is None:
        return None
    x = branches.tensor(block, kind) * strength_model
    if isinstance(patch, tuple) and patch[0] == "set":
        patch, strength = patch[1][0], 1.0
    if isinstance(patch, Tensor):
        fits = patch.shape == x.shape
        patched = x.lerp(patch.to(x), strength) if fits else x
    else:
        # ComfyUI only logs a patch that does not fit. It passes the change from one that does through this function.
        changes: list[Tensor] = []

        def note(change: Tensor) -> Tensor:
            changes.append(change)
            return change

        patched = comfy.lora.calculate_weight([(strength, patch, 1.0, None, note)], x.clone(), layer)
        fits = bool(changes) and patched.shape == x.shape
    return branches.replacing(block, kind, patched) if fits and patched.isfinite().all() else None


def merged(
    own: LinearBranches | None, other: LinearBranches | None, blocks: int, block: int, shares: tuple[float, float]
) -> LinearBranches | None:
    """Blends one block's. None stands for a plain model, which counts as zeros."""
    own_share, other_share = shares
    if other_share == 0:
        other = None
    source = own or other
    if source is None:
        return None
    branches = own or LinearBranches.zeros(source.file_name, blocks, source.training)
    for kind in KINDS:
        added = other.tensor(block, kind) * other_share if other else 0
        branches = branches.replacing(block, kind, branches.tensor(block, kind) * own_share + added)
    is_plain_again = other is None and own_share == 0 and branches.is_zero()
    return None if is_plain_again else branches
