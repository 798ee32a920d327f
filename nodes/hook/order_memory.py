"""Sizes a run's token orders before it starts, so that ComfyUI can leave that much room beside the model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...runtime import token_orders
from ...runtime.schedule import Schedule
from ...runtime.token_orders import TokenOrders
from ..models.blocks import head_count, transformer_blocks, uncompiled
from ..models.layouts import Inputs, layout_of

BYTES_PER_TOKEN = 4
Shapes = Sequence[Sequence[int]]


def orders_for(guider: Any, shapes: Shapes, sigmas: Sequence[float], schedule: Schedule) -> TokenOrders:
    """They never take more than this estimate, so one that is too low costs only some sorting."""
    model = uncompiled(guider.model_patcher.get_model_object("diffusion_model"))
    layout = layout_of(Inputs(model, shapes, 0, {}, guider.model_patcher.model.latent_format))
    sparse_steps = [step for sigma in sigmas[:-1] if not (step := schedule.at(sigma, sigmas)).why_dense]
    if not layout or not sparse_steps:
        return TokenOrders()
    passes = _cfg_passes(guider)
    is_short = layout.video <= token_orders.MAX_TOKENS_ACROSS_STEPS or "context_handler" in guider.model_options
    if len(passes) < 2 and not (is_short and any(token_orders.serves_next_step(x, x) for x in sparse_steps)):
        return TokenOrders()
    # Passes of different lengths cannot share an order.
    tokens = sum({_tokens(cond, shapes, layout.video) for conds in passes for cond in conds})
    size = len(transformer_blocks(model)) * shapes[0][0] * head_count(model) * tokens * BYTES_PER_TOKEN
    return TokenOrders(min(size, token_orders.MAX_BYTES), len(passes))


def _cfg_passes(guider: Any) -> list[list[dict[str, Any]]]:
    """The conditionings of each."""
    conds = {name: cond for name, cond in guider.conds.items() if cond}
    is_unguided = math.isclose(getattr(guider, "cfg", 0), 1) and conds.keys() == {"positive", "negative"}
    if is_unguided and not guider.model_options.get("disable_cfg1_optimization"):
        del conds["negative"]
    return list(conds.values())


def _tokens(cond: dict[str, Any], shapes: Shapes, video: int) -> int:
    """About the most that the sequence can hold: the video, references, audio and text."""
    # Concatenated latents add channels, not tokens.
    references = _latent_cells([value for name, value in cond.items() if not name.startswith("concat")])
    audio = sum(2 * max(shape[2:]) for shape in shapes[1:])
    text = cond["cross_attn"].shape[-2] if isinstance(cond.get("cross_attn"), Tensor) else 0
    return video + references * video // math.prod(shapes[0][2:]) + audio + text


def _latent_cells(value: Any) -> int:
    if isinstance(value, Tensor):
        return math.prod(value.shape[2:]) if value.ndim >= 4 else 0
    if isinstance(value, dict):
        return _latent_cells(list(value.values()))
    return sum(map(_latent_cells, value)) if isinstance(value, list | tuple) else 0
