"""The hook of an Attention Patch in a workflow, which shows its runs on its node."""

from __future__ import annotations

from typing import Any

from ...runtime.bounded import keep_latest
from ...runtime.run import SamplingRun
from ...runtime.settings import Settings
from ..hook import wrappers
from ..hook.override import Override
from . import prompt_graph, status, training_warnings


class ShownPatch(Override):
    def __init__(self, settings: Settings, model: Any, node_id: str | None) -> None:
        """Outside a queued prompt there is no node to draw on."""
        super().__init__(settings, model.get_model_object("model_sampling"), model.load_device, wrappers.hook_of(model))
        self.node_id = node_id
        self.runs: dict[str | None, SamplingRun] = {}
        """Each sampler node's latest, oldest first."""

    def announce(self, guider: Any, is_latest: bool) -> None:
        keep_latest(self.runs, prompt_graph.running_ids()[1], self.run)
        self.run.measures_speed_up = self.node_id is not None
        if is_latest:
            self.run.warnings += training_warnings.warnings_for(self.settings, guider.model_patcher.attachments)
        status.publish_warnings(self.node_id, self.run.warnings)

    def publish(self) -> None:
        status.publish(self.node_id, self.run)
