"""Turns the weights of an SLA checkpoint into those of a plain Wan, and takes its linear branches out."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from .linear_branches import LinearBranches

HEAD_DIM, INT8_BLOCK, PATCH = 128, 128, (1, 2, 2)
ANY_BRANCH = re.compile(r"(^|\.)proj_l\.(weight|bias)$")
BRANCH = re.compile(r"blocks\.(\d+)\.((?:self_attn|attn1)\.(?:\w+\.)*proj_l)\.(weight|bias)")
WAN_NAMES = (
    # Diffusers', then FastVideo's where they differ.
    (r"^(blocks\.\d+)\.(?:attn1\.)?to_([qkv])\.", r"\1.self_attn.\2."),
    (r"^(blocks\.\d+)\.(?:attn1\.)?to_out\.(?:0\.)?", r"\1.self_attn.o."),
    (r"^(blocks\.\d+)\.(?:attn1\.)?(norm_[qk])\.", r"\1.self_attn.\2."),
    (r"\.attn2\.to_([qkv])\.", r".cross_attn.\1."),
    (r"\.attn2\.to_out\.(?:0\.)?", ".cross_attn.o."),
    (r"\.attn2\.add_([kv])_proj\.", r".cross_attn.\1_img."),
    (r"\.attn2\.norm_added_k\.", ".cross_attn.norm_k_img."),
    (r"\.attn2\.", ".cross_attn."),
    (r"^(blocks\.\d+)\.(?:norm2|self_attn_residual_norm\.norm)\.", r"\1.norm3."),
    (r"\.ffn\.(?:net\.0\.proj|fc_in)\.", ".ffn.0."),
    (r"\.ffn\.(?:net\.2|fc_out)\.", ".ffn.2."),
    (r"\.scale_shift_table$", ".modulation"),
    (r"^scale_shift_table$", "head.modulation"),
    (r"^proj_out\.", "head.head."),
    (r"^patch_embedding\.proj\.", "patch_embedding."),
    (r"^condition_embedder\.(text|time)_embedder\.(?:linear_1|(?:mlp\.)?fc_in)\.", r"\1_embedding.0."),
    (r"^condition_embedder\.(text|time)_embedder\.(?:linear_2|(?:mlp\.)?fc_out)\.", r"\1_embedding.2."),
    (r"^condition_embedder\.(?:time_proj|time_modulation\.linear)\.", "time_projection.1."),
    (r"^condition_embedder\.image_embedder\.norm1\.", "img_emb.proj.0."),
    (r"^condition_embedder\.image_embedder\.ff\.(?:net\.0\.proj|fc_in)\.", "img_emb.proj.1."),
    (r"^condition_embedder\.image_embedder\.ff\.(?:net\.2|fc_out)\.", "img_emb.proj.3."),
    (r"^condition_embedder\.image_embedder\.norm2\.", "img_emb.proj.4."),
    (r"^condition_embedder\.image_embedder\.pos_embed$", "img_emb.emb_pos"),
)


def needs_converting(stored: dict[str, Any]) -> bool:
    """Otherwise the weights go to ComfyUI untouched."""
    is_wan = any(key.endswith("head.modulation") for key in stored)
    flattened = any(key.endswith("patch_embedding.weight") and x.ndim == 2 for key, x in stored.items())
    return any(map(ANY_BRANCH.search, stored)) or (is_wan and flattened)


def convert(
    stored: dict[str, Any], file_name: str, dtype: torch.dtype | None
) -> tuple[dict[str, Tensor], LinearBranches | None]:
    """Empties `stored` as it goes, to save memory. `dtype` is what int8 weights become."""
    prefix = _prefix(stored)
    keys = [key for key, x in stored.items() if key.startswith(prefix) and isinstance(x, Tensor)]
    weights = {key.removeprefix(prefix): stored.pop(key) for key in keys}
    trained = _take_branches(weights, file_name, prefix)
    for key in [key for key in weights if key.endswith(".int8_weight")]:
        _dequantise(weights, key.removesuffix("int8_weight"), file_name, prefix, dtype)
    weights = {_wan_name(key): x for key, x in weights.items()}
    if (embedding := weights.get("patch_embedding.weight")) is not None and embedding.ndim == 2:
        if embedding.shape[1] % 4:
            raise ValueError(
                f"{file_name}: {prefix}patch_embedding.weight has shape {tuple(embedding.shape)}, not Wan's"
            )
        weights["patch_embedding.weight"] = embedding.unflatten(1, (-1, *PATCH))
    return weights, trained


def _prefix(stored: dict[str, Any]) -> str:
    """A training checkpoint may hold several networks. The one that trained is under `net.`."""
    prefixes = {match[1] for key in stored if (match := re.match(r"((?:\w+\.)*?)blocks\.\d+\.", key))}
    return "net." if "net." in prefixes else min(sorted(prefixes), key=len, default="")


def _wan_name(key: str) -> str:
    for pattern, name in WAN_NAMES:
        key = re.sub(pattern, name, key)
    return key


def _take_branches(weights: dict[str, Tensor], file_name: str, prefix: str) -> LinearBranches | None:
    paths = set()
    for key in filter(ANY_BRANCH.search, weights):
        if not (match := BRANCH.fullmatch(key)):
            raise ValueError(f"{file_name}: {prefix}{key} is not in a Wan block's self-attention, so it cannot be used")
        paths.add(match[2])
    if not paths:
        return None
    if len(paths) > 1:
        raise ValueError(f"{file_name}: proj_l is stored under more than one name: {', '.join(sorted(paths))}")
    path, blocks = (
        paths.pop(),
        1 + max(int(match[1]) for key in weights if (match := re.match(r"blocks\.(\d+)\.", key))),
    )

    def take(key: str, *shape: int) -> Tensor:
        x = _take(weights, key, shape, file_name, prefix)
        if not x.is_floating_point() or not x.float().isfinite().all():
            raise ValueError(f"{file_name}: {prefix}{key} must hold finite floating-point numbers")
        # Scaled fp8 conversions leave this beside each matrix.
        names = (key.replace(".weight", name) for name in (".scale_weight", ".weight_scale"))
        return x.float() * next((weights.pop(name).float() for name in names if name in weights), 1)

    matrices = [take(f"blocks.{block}.{path}.weight", HEAD_DIM, HEAD_DIM) for block in range(blocks)]
    biases = [take(f"blocks.{block}.{path}.bias", HEAD_DIM) for block in range(blocks)]
    return LinearBranches(file_name, torch.stack(matrices), torch.stack(biases))


def _take(weights: dict[str, Tensor], key: str, shape: tuple[int, ...], file_name: str, prefix: str) -> Tensor:
    if key not in weights:
        raise ValueError(f"{file_name}: {prefix}{key} is missing")
    if weights[key].shape != shape:
        raise ValueError(f"{file_name}: {prefix}{key} has shape {tuple(weights[key].shape)}, but must be {shape}")
    return weights.pop(key)


def _dequantise(weights: dict[str, Tensor], layer: str, file_name: str, prefix: str, dtype: torch.dtype | None) -> None:
    matrix = weights.pop(f"{layer}int8_weight")
    scales = _take(weights, f"{layer}scale", tuple(-(-size // INT8_BLOCK) for size in matrix.shape), file_name, prefix)
    scales = scales.float().repeat_interleave(INT8_BLOCK, 0).repeat_interleave(INT8_BLOCK, 1)
    weights[f"{layer}weight"] = (matrix * scales[: len(matrix), : matrix.shape[1]]).to(dtype or torch.bfloat16)
