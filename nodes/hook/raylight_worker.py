"""The patch in one of raylight's workers, which has ComfyUI's samplers but not its server.

raylight's cards trade tokens for heads before its hook for inner attention, so each has a whole sequence there.
ComfyUI's own hook must stay empty: it would be given one card's share of the tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...kernels.cards import card_of
from ...kernels.planner.plan import Refusal
from ...runtime.model_pass import CROSS_ATTENTION, MAYBE_CROSS_ATTENTION, Place, current
from ...runtime.report import verdict
from ...runtime.report.run_report import report
from ...runtime.settings import Settings
from .. import host_patches
from ..models.blocks import uncompiled
from . import wrappers
from .call import HookCall
from .hooked_pass import NO_BLOCK, HookedPass
from .override import Override

RAYLIGHTS_SLA = "raylight:minimax_h3_sla"
"""The key of the wrapper of raylight's own sparse node, which takes any hook in the slot for its own."""
RING = "with ring_degree above 1 a card has only part of the keys"
REORDERED = "raylight may mix this model's text among its video tokens, so nothing is skipped"
NEVER_CALLED = "Never called: raylight is not splitting the sequence, or a later node replaced this patch."

IN_ORDER = frozenset(
    ("WanModel", "VaceWanModel", "CameraWanModel", "SCAILWanModel", "MiniMaxH3Model", "LTXVModel", "LTXAVModel")
)
"""The models that raylight splits as one sequence. Where it splits text and video apart, their shares interleave."""
HARMLESS_OPTIONS = ("group", "softmax_scale", "deterministic", "attn_type", "attn_processor")
PLAIN_OPTIONS = {"window_size": (-1, -1), "joint_strategy": "none"}
"""Of xFuser's ring attention, with the values that ask for nothing. For the others that is None, 0 or False."""


def patch_model(model: Any, enabled: bool, settings: dict[str, Any]) -> Any:
    """Returns a clone. A worker keeps its model between prompts, so it may hold an earlier patch."""
    if not enabled and wrappers.KEY not in model.attachments:
        return model
    try:
        from raylight.distributed_modules import inner_attention  # type: ignore[import-not-found]
    except ImportError as error:
        raise RuntimeError("This raylight has no hook for other attention kernels. Update raylight.") from error

    model = inner_attention.clear_inner_attention(model, InnerAttention)
    wrappers.detach(model)
    model.remove_attachments(wrappers.KEY)
    if not enabled:
        return model
    hook = InnerAttention(Settings(**settings), model.get_model_object("model_sampling"), model.load_device)
    model = inner_attention.set_inner_attention(model, hook)
    model.remove_wrappers_with_key(WrappersMP.DIFFUSION_MODEL, RAYLIGHTS_SLA)
    wrappers.attach(model, hook)
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, wrappers.KEY, hook.passing_itself)
    return model


class RaylightCall(HookCall):
    fallback = "raylight's attention"

    def __init__(self, dense: Callable[..., Tensor], qkv: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        """The tensors are (batch, tokens, heads, head_dim)."""
        arguments = qkv[0].shape[2], {"skip_reshape": True, "scale": options.get("softmax_scale")}
        super().__init__(functools.partial(dense, *qkv, **options), None, [x.transpose(1, 2) for x in qkv], *arguments)
        if isinstance(model_pass := current.model_pass, HookedPass):
            self.options = model_pass.options
        if why := _why_unserved(options):
            self.refusal = Refusal(why)

    def fall_back(self) -> Tensor:
        return self.func()

    def as_result(self, out: Tensor) -> Tensor:
        return out.transpose(1, 2)


class InnerAttention(Override):
    slot = "raylight_inner_attention"
    supports_ring = True
    """Or raylight would stop the run. Those calls go back to it."""
    repeats_passes = False
    """The other workers would not join in."""
    is_in_order = False

    def __call__(self, func: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Tensor:
        del options["transformer_options"]
        # Newer raylights cut the padding off the keys, and leave it on the queries.
        keys = k.shape[1]
        if self.settings.mode == "sla" and 0 < q.shape[1] - keys < _cards() and not _why_unserved(options):
            out = self.outside_graph(RaylightCall, func, (q[:, :keys], k, v), options)
            return torch.cat([out, func(q[:, keys:], k, v, **options)], dim=1)
        return self.outside_graph(RaylightCall, func, (q, k, v), options)

    def passing_itself(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """raylight looks for its hook in a call's `transformer_options`, which of its models only H3 passes."""
        if self.coverage.hook is not self:
            return executor(*args, **kwargs)
        options = {self.slot: self}
        with host_patches.around_raylights_attention(lambda x: functools.partial(x, transformer_options=options)):
            return executor(*args, **kwargs)

    def locate(self, model_pass: HookedPass, call: HookCall) -> Place:
        tokens, locator = call.k.shape[2], model_pass.locator
        if call.q.shape[2] != tokens:
            return CROSS_ATTENTION
        if not self.is_in_order:
            return REORDERED
        if model_pass.block.number != NO_BLOCK:
            locator.entered = model_pass.block.number
        # The sequence may be padded to a multiple of the cards, and then fits its layout only without that padding.
        reasons = []
        for real in range(tokens, tokens - _cards(), -1):
            place = locator.locate(real, real, call.options, self.settings.references == "sparse")
            if isinstance(place, str):
                reasons.append(place)
            elif place.call:
                # Cross-attention gets a copy of the text from each card, which may add up to the video's length.
                return MAYBE_CROSS_ATTENTION
            else:
                return place._replace(keep=(*place.keep, (real, tokens))) if real < tokens else place
        return reasons[0]

    def why_missed(self) -> str | None:
        return None if self.run.stats.calls else NEVER_CALLED

    def announce(self, guider: Any, is_latest: bool) -> None:
        self.is_in_order = type(uncompiled(guider.model_patcher.model.diffusion_model)).__name__ in IN_ORDER

    def publish(self) -> None:
        run, card = self.run, card_of(self.run.device)
        if run.stats.calls and (reasons := verdict.why_mode_unused(run)):
            run.warnings.append(f"No call ran as {self.settings.mode}: {reasons}.")
        facts = report(card, run.settings, [run])
        lines = [f"Attention Patch in raylight on {card.name}: {facts['summary']}", *facts["warnings"], *facts["lines"]]
        # Ray shows what a worker prints in ComfyUI's console. A worker's logging is not set up.
        print("\n  ".join(dict.fromkeys(lines)), flush=True)


def _cards(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def _why_unserved(options: dict[str, Any]) -> str | None:
    if _cards(options.get("group")) > 1:
        return RING
    for name, value in options.items():
        if name in HARMLESS_OPTIONS:
            continue
        if isinstance(value, Tensor) or (value and value != PLAIN_OPTIONS.get(name)):
            return f"the kernels do not take raylight's {name}"
    return None
