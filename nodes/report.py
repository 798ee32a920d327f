"""The Attention Report node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from .hook import wrappers
from .reporting import prompt_graph, status
from .reporting.run_report import all_warnings, report


class AttentionPatchReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AttentionPatchReport",
            display_name="Attention Report",
            category="model/patch",
            description="Shows which attention kernels made these samples, and puts that in /history as JSON.",
            inputs=[
                io.Model.Input("model", tooltip="The patched model that the sampler used."),
                io.Latent.Input("samples", tooltip="The sampler's result, so that the report is made after it."),
            ],
            outputs=[io.Latent.Output(display_name="samples", tooltip="The same samples, unchanged.")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, samples: Any) -> io.NodeOutput:
        if override := model.attachments.get(wrappers.KEY):
            # One patch may feed several samplers. A cached result may have come from a node with another id.
            before = prompt_graph.upstream()
            runs = [run for node, run in override.runs.items() if node in before] or [*override.runs.values()][-1:]
            warnings = [] if runs else ["Never called: no sampler has used this model."]
            facts = status.report_of(override.settings, override.schedule, runs, *warnings)
        else:
            facts = report(status.card(), None, [], "This model has no Attention Patch, or it is bypassed.")
        text = "\n".join([*all_warnings(facts), *facts["lines"]])
        return io.NodeOutput(samples, ui={"text": [text], "attention_report": [facts]})
