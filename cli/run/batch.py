"""Turns the command line into the prompts to post: reads the workflow, changes it and uploads its files."""

from __future__ import annotations

import argparse
import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..progress import note
from . import downloads, patches, seeds, source, sweeps
from .assignments import assign
from .connection import Connection
from .model_names import match_separators
from .node_types import NodeTypes
from .ui_form import convert, stored
from .uploads import Uploader
from .workflow import Place, RunError, Workflow


class Job(NamedTuple):
    prompt: Workflow
    options: dict[str, Any]
    """The other keys of the POST's body."""
    seeds: dict[str, int]
    """By NODE.INPUT."""


class Batch:
    def __init__(self, given: source.Source, arguments: argparse.Namespace, connection: Connection) -> None:
        self._source = given
        self._types = types = NodeTypes(connection)
        self._converted = None if given.prompt else convert(given.saved or {}, types.object_info)
        self.workflow = copy.deepcopy(self._converted.prompt if self._converted else given.prompt or {})
        self._count: int = arguments.count or 1
        self._assigned = assigned = _edit(self.workflow, given.saved or {}, arguments, types)
        if arguments.dry_run:
            # A real run leaves this check to the server.
            types.require_all(self.workflow)
        else:
            downloads.check_folder(arguments.output)
        match_separators(self.workflow, types)
        self._seeds = seeds.plan(self.workflow, types, assigned) if arguments.count else {}
        if self._count > 1 and not (self._seeds or (self._converted and self._converted.choices - assigned)):
            raise RunError("--count needs a seed to change, and this workflow has none: every run would give the same")

        # Last, so that a mistake on the command line leaves nothing on the server.
        uploader = Uploader(None if arguments.dry_run else connection, types, arguments.workflow.parent)
        uploader.upload(self.workflow, given.attachments, assigned, given.options.get("partial_execution_targets"))
        self.uploads = uploader.uploaded

    def __iter__(self) -> Iterator[Job]:
        for _ in range(self._count):
            prompt, chosen = copy.deepcopy(self.workflow), {}
            for (node_id, name), values in self._seeds.items():
                prompt[node_id]["inputs"][name] = chosen[f"{node_id}.{name}"] = next(values)
            if self._converted:
                self._converted.work_out_texts(prompt, self._assigned)
            yield Job(prompt, self._options(prompt), chosen)

    def _options(self, prompt: Workflow) -> dict[str, Any]:
        """The save nodes write `extra_pnginfo` into their files, from which the UI opens the workflow again."""
        options, saved = self._source.options, self._source.saved
        if not saved:
            return options
        extra_data = options.get("extra_data", {})
        pnginfo = dict(extra_data.get("extra_pnginfo") or {})
        pnginfo["workflow"] = saved if prompt == self._source.prompt else self._saved_as(saved, prompt)
        if pnginfo["workflow"] is None:
            del pnginfo["workflow"]
            note("the outputs will hold this workflow in API form only, because its layout cannot show the changes")
        return options | {"extra_data": extra_data | {"extra_pnginfo": pnginfo}}

    def _saved_as(self, saved: dict[str, Any], prompt: Workflow) -> dict[str, Any] | None:
        with contextlib.suppress(RunError):
            return stored.matching(saved, prompt, self._types.object_info, self._source.prompt)
        return None


def _edit(workflow: Workflow, saved: dict[str, Any], arguments: argparse.Namespace, types: NodeTypes) -> set[Place]:
    """Makes the changes that the command line asks for. Returns the inputs that `--set` gave."""
    # Notes and bypassed nodes have ids too.
    saved_ids = [str(node.get("id")) for node in saved.get("nodes", ()) if isinstance(node, dict)]
    if arguments.mode is not None:
        patches.ensure_patched(workflow, types, saved_ids)
        patches.set_on_patches(workflow, "mode", arguments.mode)
    if arguments.sweep:
        sweeps.ensure_swept(workflow, types, saved_ids)
    if arguments.sparsity is not None:
        patches.set_on_patches(workflow, "sparsity", arguments.sparsity)
    if arguments.forecast is not None:
        patches.set_forecast(workflow, arguments.forecast, types)
    assigned = {assign(workflow, assignment, types) for assignment in arguments.set}
    modes = [workflow[node_id]["inputs"].get("mode") for node_id in patches.patch_ids(workflow)]
    if arguments.sparsity is not None and "sla" not in modes:
        note("--sparsity only applies in mode sla")
    return assigned
