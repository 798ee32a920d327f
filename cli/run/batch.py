"""Turns the command line into the prompts to post: reads the workflow, changes it and uploads its files."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..progress import note
from . import downloads, patches, seeds, source, sweeps
from .assignments import assign
from .connection import Connection
from .model_names import match_separators
from .node_types import NodeTypes
from .saved_copy import with_changes
from .ui_form import to_prompt
from .uploads import Uploader
from .workflow import Place, Workflow


class Job(NamedTuple):
    prompt: Workflow
    options: dict[str, Any]
    """The other keys of the POST's body."""
    seeds: dict[Place, int]


class Batch:
    def __init__(self, given: source.Source, arguments: argparse.Namespace, connection: Connection) -> None:
        self._source = given
        self._types = types = NodeTypes(connection)
        self._original = given.prompt or to_prompt(given.saved or {}, types.object_info)
        self.workflow = copy.deepcopy(self._original)

        # Notes and bypassed nodes have ids too.
        saved_ids = [str(node.get("id")) for node in (given.saved or {}).get("nodes", ()) if isinstance(node, dict)]
        if arguments.mode is not None:
            patches.ensure_patched(self.workflow, types, saved_ids)
            patches.set_on_patches(self.workflow, "mode", arguments.mode)
        if arguments.sweep:
            sweeps.ensure_swept(self.workflow, types, saved_ids)
        if arguments.sparsity is not None:
            patches.set_on_patches(self.workflow, "sparsity", arguments.sparsity)
        if arguments.forecast is not None:
            patches.set_forecast(self.workflow, arguments.forecast, types)
        assigned = {assign(self.workflow, assignment, types) for assignment in arguments.set}
        modes = [self.workflow[node_id]["inputs"].get("mode") for node_id in patches.patch_ids(self.workflow)]
        if arguments.sparsity is not None and "sla" not in modes:
            note("--sparsity only applies in mode sla")
        if arguments.dry_run:
            # A real run leaves this check to the server.
            for node in self.workflow.values():
                types.require(node["class_type"])
        else:
            downloads.check_folder(arguments.output)
        match_separators(self.workflow, types)
        self._seeds = seeds.plan(self.workflow, types, arguments.count, assigned) if arguments.count else [{}]

        # Last, so that a mistake on the command line leaves nothing on the server.
        uploader = Uploader(None if arguments.dry_run else connection, types, arguments.workflow.parent)
        uploader.upload(self.workflow, given.attachments, assigned, given.options.get("partial_execution_targets"))
        self.uploads = uploader.uploaded

    def __iter__(self) -> Iterator[Job]:
        for chosen in self._seeds:
            prompt = copy.deepcopy(self.workflow)
            for (node_id, name), seed in chosen.items():
                prompt[node_id]["inputs"][name] = seed
            yield Job(prompt, self._options(prompt), chosen)

    def _options(self, prompt: Workflow) -> dict[str, Any]:
        """The save nodes write `extra_pnginfo` into their files, from which the UI opens the workflow again."""
        options, saved = self._source.options, self._source.saved
        if not saved:
            return options
        extra_data = options.get("extra_data", {})
        workflow = with_changes(saved, self._original, prompt, self._types)
        pnginfo = (extra_data.get("extra_pnginfo") or {}) | {"workflow": workflow}
        return options | {"extra_data": extra_data | {"extra_pnginfo": pnginfo}}
