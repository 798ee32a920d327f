"""The hook of an Attention Patch in a workflow, which shows its runs on its node."""

from __future__ import annotations

from typing import Any

from ...runtime.settings import Settings
from ..hook import wrappers
from ..hook.override import Override
from . import metadata, samplings, status, training_warnings

DEFAULT_ID = "default"
"""Stands for all of the default mode's patches in the routes."""


class ShownPatch(Override):
    def __init__(self, settings: Settings, model: Any, patch_id: str | None, source: str | None) -> None:
        """Outside a queued prompt it has no id. `source` is where the default mode was set, if that added it."""
        super().__init__(settings, model.get_model_object("model_sampling"), model.load_device, wrappers.hook_of(model))
        self.patch_id, self.source = patch_id or "", source
        self.node_id = DEFAULT_ID if source else patch_id

    def announce(self, guider: Any, is_latest: bool) -> None:
        self.run.measures_speed_up = self.node_id is not None
        if is_latest:
            self.run.warnings += training_warnings.warnings_for(self.settings, guider.model_patcher.attachments)
        status.announce(self.node_id, self.run)

    def publish(self) -> None:
        sampling = samplings.add(self.patch_id, self.run)
        metadata.note(self.patch_id, sampling)
        status.publish(self.node_id, self.source, sampling)
