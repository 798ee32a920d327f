"""The Attention Sweep node, and the two that it adds to the prompt while it runs.

Each render ends in a node that measures it and expands into the next, so only one render's frames exist at a time.
"""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io
from comfy_execution.graph_utils import GraphBuilder

from .. import search
from . import candidates
from .copies import CANDIDATE, Link
from .render import Render
from .sweep import Sweep

MEASURE = "AttentionPatchSweepMeasure"
INTERNAL: dict[str, Any] = {"category": "_internal", "description": "Part of Attention Sweep.", "is_deprecated": True}
"""Every front end keeps a deprecated node out of its search."""


class AttentionPatchSweep(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        # The node gets the links, and nothing is rendered for its sake but its own copies.
        as_link: dict[str, Any] = {"lazy": True, "extra_dict": {"rawLink": True}}
        inputs = [
            io.Image.Input("images", tooltip="The decoded frames, at the end of your workflow.", **as_link),
            io.Audio.Input("audio", optional=True, tooltip="The decoded sound, if the model makes any.", **as_link),
            io.String.Input(
                "settings",
                default="",
                multiline=True,
                optional=True,
                placeholder=f"Empty for the node's own choice, or a candidate a line: {candidates.EXAMPLE}",
                tooltip=f"Up to {candidates.MOST_TYPED} candidates, one a line, such as {candidates.EXAMPLE}. An input"
                f" that a line leaves out stays as the patch has it. Empty, the node chooses up to"
                f" {candidates.MOST_CHOSEN}.",
            ),
        ]
        return io.Schema(
            node_id="AttentionPatchSweep",
            display_name="Attention Sweep",
            category="model/patch",
            description="Renders your own workflow without the patch and with several settings, and shows how fast"
            " each is and what it does to the video.",
            inputs=inputs,
            outputs=[io.Image.Output(display_name="side_by_side", tooltip="No patch, beside the recommended setting.")],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            is_output_node=True,
            enable_expand=True,
            **search.aliases("best settings", "quality", "psnr", "side by side"),
        )

    @classmethod
    def execute(cls, images: Link, audio: Link | None = None, settings: str = "") -> io.NodeOutput:
        queued = cls.hidden.dynprompt
        prompt = {node_id: queued.get_node(node_id) for node_id in sorted(queued.all_node_ids())}
        sweep = Sweep(cls.hidden.unique_id, prompt, {"images": images} | ({"audio": audio} if audio else {}), settings)
        return _next_render(sweep, ui={"attention_sweep": [sweep.facts]})


class SweepModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        # ComfyUI's cache cannot compare a `Render`, so no copy is ever answered from an earlier prompt.
        inputs = [io.Model.Input("model"), io.Custom("ATTENTION_SWEEP").Input("render")]
        return io.Schema(CANDIDATE, inputs=inputs, outputs=[io.Model.Output()], **INTERNAL)

    @classmethod
    def execute(cls, model: Any, render: Render) -> io.NodeOutput:
        return io.NodeOutput(render.model_for(model))


class SweepMeasure(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Custom("ATTENTION_SWEEP").Input("sweep"), io.Image.Input("images")]
        options = {"is_input_list": True, "enable_expand": True, **INTERNAL}
        return io.Schema(MEASURE, inputs=inputs, outputs=[io.Image.Output()], **options)

    @classmethod
    def execute(cls, sweep: list[Sweep], images: list[Any], audio: Any = (None,), **on_the_way: Any) -> io.NodeOutput:
        has_more = sweep[0].record(images, audio[0])
        # These are the lists in which ComfyUI's cache would hold every render's frames until the next prompt.
        for frames in (images, *on_the_way.values()):
            frames.clear()
        return _next_render(sweep[0]) if has_more else io.NodeOutput(sweep[0].finish())


def _next_render(sweep: Sweep, ui: dict[str, Any] | None = None) -> io.NodeOutput:
    graph = GraphBuilder()
    measure = graph.node(MEASURE, "measure", sweep=sweep, **sweep.copies.add_to(graph, sweep.render))
    return io.NodeOutput(measure.out(0), expand=graph.finalize(), ui=ui)
