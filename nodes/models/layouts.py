"""Finds a model's layout by the name of its class. A new model is a new row of LAYOUTS."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from . import image_layouts, video_layouts
from .inferred_layout import inferred_layout, shows_pictures
from .sequence import Inputs, Layout

__all__ = ["LAYOUTS", "Inputs", "Layout", "layout_from_grid", "layout_of"]

WAN_TEXT_TOKENS = 512

LAYOUTS: dict[str, Callable[[Inputs], Layout]] = {
    **dict.fromkeys(("WanModel", "SCAILWanModel", "SCAIL2WanModel"), video_layouts.wan_with_references),
    **dict.fromkeys(("WanModel_S2V", "HumoWanModel"), video_layouts.wan_with_references_last),
    **dict.fromkeys(("VaceWanModel", "CameraWanModel", "AnimateWanModel", "WanDancerModel"), video_layouts.wan),
    "CausalWanModel": video_layouts.causal_wan,
    "WanAnimate2Model": video_layouts.wan_animate_2,
    "HunyuanVideo": video_layouts.hunyuan,
    "MiniMaxH3Model": video_layouts.h3,
    "CogVideoXTransformer3DModel": video_layouts.cogvideox,
    "AsymmDiTJoint": video_layouts.mochi,
    **dict.fromkeys(("LTXVModel", "LTXAVModel"), video_layouts.ltx),
    "Kandinsky5": video_layouts.kandinsky,
    **dict.fromkeys(("GeneralDIT", "MiniTrainDIT", "Anima"), video_layouts.cosmos),
    **dict.fromkeys(("Flux", "Chroma", "ChromaRadiance", "QwenImageTransformer2DModel"), image_layouts.flux),
    "Flux3": image_layouts.flux_3,
    "QwenImage21Transformer2DModel": image_layouts.qwen_image_21,
    "NextDiT": image_layouts.lumina,
    "SingleStreamDiT": image_layouts.krea_2,
}


def layout_of(inputs: Inputs) -> Layout | None:
    """Subclasses add tokens in ways of their own, so they fall under the general rule."""
    name, *bases = (kind.__name__ for kind in type(inputs.model).__mro__)
    is_visual = shows_pictures(inputs.latent_format) or not LAYOUTS.keys().isdisjoint(bases)
    find = LAYOUTS.get(name, inferred_layout if is_visual else None)
    try:
        return find(inputs) if find else None
    except (AttributeError, IndexError, KeyError, TypeError):
        # Another release of ComfyUI may describe the model otherwise. The patch then stays dense, and says so.
        return None


def layout_from_grid(options: dict[str, Any]) -> Layout | None:
    """For a Wan that is called outside ComfyUI's own sampling."""
    if "grid_sizes" not in options:
        return None
    return Layout(math.prod(options["grid_sizes"]), other_lengths=frozenset([WAN_TEXT_TOKENS]))
