"""Each sampler node's runs on a patch. They go by its signature, as its samples do in ComfyUI's cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...kernels.cards import Card
from ...runtime.bounded import keep_latest
from ...runtime.report.run_report import report
from ...runtime.run import SamplingRun
from ...runtime.settings import Settings
from . import prompt_graph
from .prompt_graph import Prompt


@dataclass
class Sampling:
    """A node may sample several times, as for stages, tiles or a list."""

    prompt_id: str | None
    node_id: str
    runs: list[SamplingRun] = field(default_factory=list)
    made_with: dict[str, Any] = field(default_factory=dict)
    """For the metadata of its outputs, which holds this very object."""


_latest: dict[tuple[str, str | None], Sampling] = {}
"""By patch and signature."""


def add(patch_id: str, run: SamplingRun) -> Sampling:
    """To those of the running node."""
    prompt_id, node_id = prompt_graph.running_ids()[0], prompt_graph.queued_id() or ""
    nodes = prompt_graph.upstream_in(prompt_graph.running_prompt(), node_id)
    key = patch_id, prompt_graph.signatures(nodes).get(node_id)
    sampling = _latest.get(key)
    if not sampling or prompt_id is None or (sampling.prompt_id, sampling.node_id) != (prompt_id, node_id):
        sampling = Sampling(prompt_id, node_id)
    sampling.runs.append(run)
    keep_latest(_latest, key, sampling)
    return sampling


def among(patch_id: str, nodes: Prompt) -> dict[str, Sampling]:
    """By id, those of these nodes that have sampled with this patch, in this prompt or in one that filled the cache."""
    ids = {signature: node_id for node_id, signature in prompt_graph.signatures(nodes).items()}
    found = ((node_id, _latest.get((patch_id, signature))) for signature, node_id in ids.items())
    return {node_id: sampling for node_id, sampling in found if sampling}


def report_on(
    card: Card, settings: Settings | None, source: str | None, runs: Mapping[str, Sequence[SamplingRun]], *warnings: str
) -> dict[str, Any]:
    """`runs` are by node of the running prompt. `source` is where the default mode was set, if the patch is its own."""
    prompt = prompt_graph.running_prompt()
    facts = report(card, settings, [run for some in runs.values() for run in some], *warnings)
    samplers = [{"node": key, "title": _title(prompt.get(key, {})), "runs": len(some)} for key, some in runs.items()]
    if samplers:
        facts["lines"].append(f"This covers {', '.join(map(_name, samplers))}.")
    if settings and source:
        facts["lines"].append(f"It ran in the default mode, {settings.mode}, from {source}.")
    return facts | {"samplers": samplers, "default_mode": source}


def _title(node: dict[str, Any]) -> str:
    meta = node.get("_meta")
    return str((isinstance(meta, dict) and meta.get("title")) or node.get("class_type", "a sampler"))


def _name(sampler: dict[str, Any]) -> str:
    return f"{sampler['title']} #{sampler['node']}" + (f" ({sampler['runs']} runs)" if sampler["runs"] > 1 else "")
