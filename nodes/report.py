"""The Attention Report node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..runtime.report.run_report import all_warnings
from . import search
from .hook import wrappers
from .reporting import prompt_graph, results, samplings, status
from .reporting.shown_patch import ShownPatch

NO_PATCH = "This model has no Attention Patch, or it is bypassed."
NOT_USED = "Never called: no sampler that made these samples used this model. Give this node the sampler's own model."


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
            **search.aliases("speed", "error", "what ran"),
        )

    @classmethod
    def execute(cls, model: Any, samples: Any) -> io.NodeOutput:
        patch = model.attachments.get(wrappers.KEY)
        if isinstance(patch, ShownPatch):
            before = prompt_graph.upstream_in(prompt_graph.running_prompt(), prompt_graph.queued_id() or "")
            found = samplings.among(patch.patch_id, before)
            runs = {node_id: sampling.runs for node_id, sampling in found.items()}
            warnings = [] if runs else [NOT_USED]
            facts = samplings.report_on(status.card(), patch.run.settings, patch.source, runs, *warnings)
        else:
            facts = samplings.report_on(status.card(), None, None, {}, NO_PATCH)
        text = "\n".join([*all_warnings(facts), *facts["lines"]])
        shown = {"text": [text], "attention_report": [facts]}
        results.add_output(shown)
        return io.NodeOutput(samples, ui=shown)
