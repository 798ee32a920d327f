"""Turns the weights of an SLA checkpoint into those of a plain Wan, and takes its linear branches out.

The errors here leave out the file's name, which the loader adds.
"""

from __future__ import annotations

import json
import re
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from .linear_branches import HEAD_DIM, LinearBranches, Training

INT8_BLOCK, PATCH = 128, (1, 2, 2)
QUANTISATION = "_quantization_metadata"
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


def needs_converting(stored: dict[str, Tensor]) -> bool:
    """Otherwise the weights go to ComfyUI untouched."""
    is_wan = any(key.endswith("head.modulation") for key in stored)
    flattened = any(key.endswith("patch_embedding.weight") and x.ndim == 2 for key, x in stored.items())
    return any(map(ANY_BRANCH.search, stored)) or (is_wan and flattened)


def convert(
    stored: dict[str, Tensor], metadata: dict[str, str], file_name: str, dtype: torch.dtype | None
) -> tuple[dict[str, Tensor], dict[str, str], LinearBranches | None]:
    """Empties `stored` as it goes, to save memory. `dtype` is what int8 weights become."""
    prefix = _prefix(stored)
    weights = {key.removeprefix(prefix): stored.pop(key) for key in list(stored) if key.startswith(prefix)}
    # The metadata names its layers with the prefix or without.
    quantisation = json.loads(metadata.get(QUANTISATION, "{}"))
    formats = {name.removeprefix(prefix): layer for name, layer in quantisation.get("layers", {}).items()}
    branches = _take_branches(weights, formats, file_name, prefix, Training.read(metadata))
    for key in [key for key in weights if key.endswith(".int8_weight")]:
        _widen_int8(weights, key.removesuffix("int8_weight"), prefix, dtype)
    weights = {_wan_name(key): x for key, x in weights.items()}
    if (embedding := weights.get("patch_embedding.weight")) is not None and embedding.ndim == 2:
        if embedding.shape[1] % 4:
            raise ValueError(f"{prefix}patch_embedding.weight has shape {tuple(embedding.shape)}, not Wan's")
        weights["patch_embedding.weight"] = embedding.unflatten(1, (-1, *PATCH))
    if quantisation:
        layers = {_wan_name(f"{name}.").removesuffix("."): layer for name, layer in formats.items()}
        metadata = metadata | {QUANTISATION: json.dumps(quantisation | {"layers": layers})}
    return weights, metadata, branches


def _prefix(stored: dict[str, Tensor]) -> str:
    """A training checkpoint may hold several networks. The one that trained is under `net.`."""
    prefixes = {match[1] for key in stored if (match := re.match(r"((?:\w+\.)*?)blocks\.\d+\.", key))}
    return "net." if "net." in prefixes else min(sorted(prefixes), key=len, default="")


def _wan_name(key: str) -> str:
    for pattern, name in WAN_NAMES:
        key = re.sub(pattern, name, key)
    return key


def _take_branches(
    weights: dict[str, Tensor], formats: dict[str, Any], file_name: str, prefix: str, training: Training
) -> LinearBranches | None:
    """Takes them out of `formats` too."""
    paths = set()
    for key in filter(ANY_BRANCH.search, weights):
        if not (match := BRANCH.fullmatch(key)):
            raise ValueError(f"{prefix}{key} is not in a Wan block's self-attention, so it cannot be used")
        paths.add(match[2])
    if not paths:
        return None
    if len(paths) > 1:
        raise ValueError(f"proj_l is stored under more than one name: {', '.join(sorted(paths))}")
    path = paths.pop()
    blocks = 1 + max(int(match[1]) for key in weights if (match := re.match(r"blocks\.(\d+)\.", key)))

    def take(key: str, *shape: int) -> Tensor:
        x = _take(weights, key, shape, prefix)
        if not x.is_floating_point() or not x.float().isfinite().all():
            raise ValueError(f"{prefix}{key} must hold finite floating-point numbers")
        return x.float()

    matrices, biases = [], []
    for layer in (f"blocks.{block}.{path}" for block in range(blocks)):
        _dequantise(weights, layer, formats.pop(layer, None))
        matrices.append(take(f"{layer}.weight", HEAD_DIM, HEAD_DIM))
        biases.append(take(f"{layer}.bias", HEAD_DIM))
    return LinearBranches(file_name, torch.stack(matrices), torch.stack(biases), training)


def _dequantise(weights: dict[str, Tensor], layer: str, layer_format: dict[str, Any] | None) -> None:
    """A tool that quantises every linear layer takes proj_l too. `layer_format` is from the file's metadata."""
    key = f"{layer}.weight"
    if key not in weights:
        return
    names = [name for name in weights if name.startswith(f"{layer}.") and name != f"{layer}.bias"]
    stored = {name.removeprefix(f"{layer}."): weights.pop(name) for name in names}
    if layer_format:
        stored["comfy_quant"] = torch.tensor(list(json.dumps(layer_format).encode()), dtype=torch.uint8)
    if "comfy_quant" in stored and "weight_scale" not in stored:
        raise ValueError(f"{key}_scale is missing")
    if "comfy_quant" in stored and hasattr(comfy.ops, "mixed_precision_ops"):
        # ComfyUI's own layer knows all of ComfyUI's formats.
        linear = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).Linear(HEAD_DIM, HEAD_DIM, bias=False)
        linear.load_state_dict(stored, strict=False)
        weights[key] = linear.weight.dequantize()
    else:
        scale = stored.get("scale_weight", stored.get("weight_scale"))
        weights[key] = stored["weight"] if scale is None else stored["weight"].float() * scale.float()


def _take(weights: dict[str, Tensor], key: str, shape: tuple[int, ...], prefix: str) -> Tensor:
    if key not in weights:
        raise ValueError(f"{prefix}{key} is missing")
    if weights[key].shape != shape:
        raise ValueError(f"{prefix}{key} has shape {tuple(weights[key].shape)}, but must be {shape}")
    return weights.pop(key)


def _widen_int8(weights: dict[str, Tensor], layer: str, prefix: str, dtype: torch.dtype | None) -> None:
    matrix = weights.pop(f"{layer}int8_weight")
    scales = _take(weights, f"{layer}scale", tuple(-(-size // INT8_BLOCK) for size in matrix.shape), prefix)
    scales = scales.float().repeat_interleave(INT8_BLOCK, 0).repeat_interleave(INT8_BLOCK, 1)
    weights[f"{layer}weight"] = (matrix * scales[: len(matrix), : matrix.shape[1]]).to(dtype or torch.bfloat16)
