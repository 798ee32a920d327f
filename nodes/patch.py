"""The Attention Patch node."""

from __future__ import annotations

import functools
from typing import Any

from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io

from ..kernels.call.spec import MODES
from ..runtime.settings import REFERENCES_OPTIONS, SKIPPED_OPTIONS, Settings
from . import default_patches, search
from .hook import wrappers
from .reporting import prompt_graph
from .reporting.shown_patch import ShownPatch

ALIASES = (
    "sage",
    "sage attention",
    "sageattention",
    "sla",
    "sparse",
    "sparse attention",
    "flash attention",
    "faster",
    "forecast",
    "cache",
    "skip steps",
)
SCHEDULE_INPUTS = ("sparse_start", "sparse_end", "dense_blocks")


class AttentionPatch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        model = io.Model.Input("model", tooltip="The model to speed up. Other branches from its loader stay unpatched.")
        forecast = io.Float.Input(
            "forecast",
            default=Settings.forecast,
            min=0.0,
            max=1.0,
            step=0.01,
            display_mode=io.NumberDisplay.slider,
            optional=True,
            tooltip="Forecasts some steps from the others, so that the model runs less often, in any mode. Higher is"
            " faster, and changes the video more. 0 is off. Try 0.5 first.",
        )
        return io.Schema(
            node_id="AttentionPatch",
            # Some front ends rank a name far above an alias.
            display_name="Attention Patch (Sage, sparse)",
            category="model/patch",
            description="Runs the model's attention on faster Sage or sparse (SLA) kernels, and shows what really ran.",
            inputs=[model, *setting_inputs(), forecast],
            outputs=[io.Model.Output(tooltip="The patched model, for the sampler.")],
            hidden=[io.Hidden.unique_id],
            # Or two such nodes with the same inputs would share one result, and one of them would show nothing.
            not_idempotent=True,
            **search.aliases(*ALIASES),
        )

    @classmethod
    def execute(cls, model: Any, **inputs: Any) -> io.NodeOutput:
        # An export of format 1 has the one and lacks the other. It had no bound, and never skipped references.
        if "sparse_start" in inputs and "references" not in inputs:
            inputs = {"max_error": 0.0, "references": "exact"} | inputs
        settings, node_id = read_inputs(inputs), cls.hidden.unique_id if cls.hidden else None
        source = default_patches.source_of(prompt_graph.running_prompt().get(node_id or "", {}))
        if source and not default_patches.applies_to(model):
            return io.NodeOutput(model)
        patched = model.clone()
        if source:
            announce = functools.partial(default_patches.announce, settings.mode, source)
            patched.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, wrappers.KEY, announce)
        wrappers.attach(patched, ShownPatch(settings, patched, node_id, source))
        return io.NodeOutput(patched)


def setting_inputs() -> list[io.Input]:
    share = functools.partial(io.Float.Input, min=0.0, max=1.0, step=0.01, optional=True)
    # Workflows store widgets by position: new inputs go last. Every machine lists every option.
    return [
        io.Combo.Input(
            "mode",
            options=list(MODES),
            default="auto",
            tooltip="auto: the fastest mode that skips nothing. dense: exact. sage2, sage2++, int8: 8-bit"
            " arithmetic. sla: 8-bit and sparse, the fastest and the least exact.",
        ),
        io.Float.Input(
            "sparsity",
            default=Settings.sparsity,
            min=0.0,
            max=0.98,
            step=0.01,
            display_mode=io.NumberDisplay.slider,
            tooltip="sla only: the share of attention that is not computed exactly. Higher is faster. With the"
            " default skipped and regroup it is a mean: early steps skip less, and late ones more.",
        ),
        share(
            "sparse_start",
            default=Settings.sparse_start,
            tooltip="sla only: steps before this share of the schedule skip nothing.",
        ),
        share("sparse_end", default=1.0, tooltip="sla only: steps from this share of the schedule on skip nothing."),
        io.String.Input(
            "dense_blocks",
            default="",
            optional=True,
            tooltip="sla only: transformer blocks that skip nothing, as in 0-2,39. -1 is the last.",
        ),
        io.Combo.Input(
            "skipped",
            options=list(SKIPPED_OPTIONS),
            default="auto",
            optional=True,
            tooltip="sla only. auto: a checkpoint's trained linear branch, and otherwise summarize. summarize:"
            " skipped tokens count through short summaries. drop: they are left out, as LoRAs distilled on top-k"
            " expect.",
        ),
        io.Boolean.Input(
            "regroup",
            default=True,
            optional=True,
            tooltip="sla only: put similar tokens in one block, so that skipping loses less.",
        ),
        io.Boolean.Input(
            "strict",
            default=False,
            optional=True,
            tooltip="Stop with an error when the mode's kernel cannot run, when no call used it, or when another node"
            " keeps self-attention from this patch.",
        ),
        io.Float.Input(
            "max_error",
            default=Settings.max_error,
            min=0.0,
            max=1.0,
            step=0.005,
            round=0.001,
            optional=True,
            tooltip="sla only: an attention head whose measured error would pass this gets more exact work, which"
            " takes longer. It is in the unit that the node shows, and 0 is off. With drop, without regroup, or"
            " off the CUDA kernels, the default is ignored, and any other value stops sla from skipping.",
        ),
        io.Combo.Input(
            "references",
            options=list(REFERENCES_OPTIONS),
            default=Settings.references,
            optional=True,
            tooltip="sla only. sparse: reference images, clips, keyframes and poses are treated like the video."
            " exact: they are never skipped, which is slower. Text and audio are never skipped.",
        ),
    ]


def read_inputs(inputs: dict[str, Any]) -> Settings:
    try:
        return Settings.read(**inputs)
    except ValueError:
        if inputs.get("mode") == "sla":
            raise
        # The other modes have no use for these inputs, and the node hides them.
        return Settings.read(**{name: value for name, value in inputs.items() if name not in SCHEDULE_INPUTS})
