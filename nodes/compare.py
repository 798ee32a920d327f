"""The Attention Compare node."""

from __future__ import annotations

from typing import Any

import comfy.samplers
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy_api.latest import io, ui

import nodes as comfy_nodes

from ..runtime.report.summary import HIGH_ERROR, LOW_ERROR
from . import search
from .comparison.chart import chart
from .comparison.profiler import Profiler
from .comparison.results import comparison, table
from .hook import wrappers
from .models import linear_branches
from .reporting import results, status


class AttentionPatchCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        same = "As in your sampler."
        sampler = comfy.samplers.KSampler
        # Workflows store widgets by position: new inputs go last.
        inputs = [
            io.Model.Input("model", tooltip="Your model, with its LoRAs. An Attention Patch on it is left out."),
            io.Int.Input("seed", default=0, min=0, max=2**64 - 1, control_after_generate=True, tooltip=same),
            io.Int.Input("steps", default=20, min=1, max=10000, tooltip="Three are measured, so a few will do."),
            io.Float.Input("cfg", default=8.0, min=0.0, max=100.0, step=0.1, round=0.01, tooltip=same),
            io.Combo.Input("sampler_name", options=sampler.SAMPLERS, tooltip=same),
            io.Combo.Input("scheduler", options=sampler.SCHEDULERS, tooltip=same),
            io.Conditioning.Input("positive", tooltip="Your prompt."),
            io.Conditioning.Input("negative", tooltip="Your negative prompt."),
            io.Latent.Input("latent_image", tooltip="At your real size and length, on which the answer depends."),
            io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01, tooltip=same),
            io.Float.Input(
                "max_error",
                default=LOW_ERROR,
                min=0.001,
                max=1.0,
                step=0.001,
                optional=True,
                tooltip="The fastest setting whose measured error is within this is recommended. Up to"
                f" {LOW_ERROR} is low. Up to {HIGH_ERROR} is usual for sla, and needs a look at the video.",
            ),
        ]
        return io.Schema(
            node_id="AttentionPatchCompare",
            display_name="Attention Compare",
            category="model/patch",
            description="A quick estimate: samples once, and measures every mode's time and error on its attention.",
            inputs=inputs,
            outputs=[
                io.Image.Output(display_name="chart", tooltip="Speed against error."),
                io.String.Output(display_name="table", tooltip="Each setting's time, error and kernel."),
                io.String.Output(display_name="recommendation", tooltip="What to set on the Attention Patch, and why."),
                io.Latent.Output(display_name="samples", tooltip="The video, sampled with exact attention."),
            ],
            is_output_node=True,
            **search.aliases("attention benchmark", "fastest attention", "recommend"),
        )

    @classmethod
    def execute(cls, model: Any, latent_image: Any, max_error: float = LOW_ERROR, **sampler: Any) -> io.NodeOutput:
        model, is_trained = model.clone(), linear_branches.ATTACHMENT in model.attachments
        profiler = Profiler(model, is_trained, wrappers.hook_of(model), throw_exception_if_processing_interrupted)
        wrappers.detach(model)
        wrappers.attach(model, profiler)
        (samples,) = comfy_nodes.common_ksampler(model, latent=latent_image, **sampler)
        status.publish_warnings(None, profiler.run.warnings)
        if not profiler.places:
            raise ValueError(
                "Attention Compare found no self-attention to measure: no step ran, the model does not use ComfyUI's"
                " attention hook, or another node keeps the calls for itself."
            )
        card = status.card()
        facts = comparison(profiler.measurements, max_error, is_trained, profiler.workload())
        facts |= {"card": {"name": card.name, "family": card.family}, "steps_and_blocks": sorted(profiler.places)}
        image, rows, advice = chart(facts, card.name), table(facts), facts["recommended"]["text"]
        shown = ui.PreviewImage(image, cls=cls).as_dict() | {"text": [advice, rows], "attention_comparison": [facts]}
        results.add_output(shown)
        return io.NodeOutput(image, rows, advice, samples, ui=shown)
