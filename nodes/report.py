"""The Attention Report node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..runtime.report.run_report import all_warnings, report
from ..runtime.run import SamplingRun
from . import search
from .hook import wrappers
from .reporting import prompt_graph, results, status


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
        if override := model.attachments.get(wrappers.KEY):
            runs = _upstream_runs(override.runs)
            warnings = [] if runs else ["Never called: no sampler has used this model."]
            facts = report(status.card(), override.settings, runs, *warnings)
        else:
            facts = report(status.card(), None, [], "This model has no Attention Patch, or it is bypassed.")
        text = "\n".join([*all_warnings(facts), *facts["lines"]])
        shown = {"text": [text], "attention_report": [facts]}
        results.add_output(shown)
        return io.NodeOutput(samples, ui=shown)


def _upstream_runs(runs: dict[str | None, SamplingRun]) -> list[SamplingRun]:
    """One patch may feed several samplers. A cached result may have come from a node with another id."""
    before = prompt_graph.upstream()
    return [run for node, run in runs.items() if node in before] or [*runs.values()][-1:]
