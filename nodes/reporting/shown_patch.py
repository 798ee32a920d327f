"""The hook of an Attention Patch in a workflow, which shows its runs on its node."""

from __future__ import annotations

from typing import Any

from ...runtime.report.run_report import report
from ...runtime.report.summary import NOTABLE_SPARSITY
from ...runtime.settings import Settings
from .. import default_patches
from ..hook import wrappers
from ..hook.override import Override
from . import metadata, prompt_graph, samplings, status, training_warnings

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
        self.run.warnings += self._lone_expert_warnings()
        sampling = samplings.add(self.patch_id, self.run)
        metadata.note(self.patch_id, sampling)
        status.publish(self.node_id, self.source, sampling)

    def _lone_expert_warnings(self) -> list[str]:
        run, slider = self.run, self.settings.sparsity
        if not run.gathers_units or run.schedule.before == run.schedule.after == []:
            return []
        if _patches_every_sampler():
            return []
        planned = report(status.card(), self.settings, [run])["sparsity_planned"]
        if planned is None or abs(planned - slider) < NOTABLE_SPARSITY:
            return []
        return [
            f"This sampler was given a sparsity of {planned:.2f}, because {slider:g} is the mean over all of the steps,"
            " and another sampler has no patch. Give that one a patch too, or set the slider by this figure."
        ]


def _patches_every_sampler() -> bool:
    prompt = {key: node for key, node in prompt_graph.running_prompt().items() if "inputs" in node}
    links = (node["inputs"][name] for node in prompt.values() for name in default_patches.sampled_models(node))
    return all(default_patches.has_patch(prompt, link) for link in links)
