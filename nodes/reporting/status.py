"""Tells the user what ran: on the node, in the log and through the routes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from comfy.model_management import get_torch_device
from server import PromptServer

from ...kernels.cards import Card, card_of
from ...runtime.bounded import keep_latest
from ...runtime.report.run_report import all_warnings, report
from ...runtime.run import SamplingRun
from . import prompt_graph, results
from .samplings import Sampling, report_on

EVENT = "attention_patch.ran"
WARNINGS_EVENT = "attention_patch.warnings"
_log = logging.getLogger("attention_patch")
_prompts_runs: dict[tuple[str | None, str | None], dict[str, Sequence[SamplingRun]]] = {}
"""By prompt and patch, and then by sampler."""


def card() -> Card:
    return card_of(get_torch_device())


def label(found: Card) -> str:
    return f"{found.name} (family: {found.family})"


def publish_warnings(node_id: str | None, warnings: list[str], logged: Sequence[str] = ()) -> None:
    for warning in warnings:
        if warning not in logged:
            _log.warning("Attention Patch: %s", warning)
    if node_id is not None:
        keep_latest(results.shared("warnings"), node_id, list(warnings))
        results.add(node_id, warnings=list(warnings))
        send(WARNINGS_EVENT, {"node": node_id, "warnings": list(warnings)})


def announce(node_id: str | None, run: SamplingRun) -> None:
    """As a run starts. What went wrong in this prompt's earlier runs stays on the node."""
    shown = results.shared("results").get(prompt_graph.running_ids()[0] or "", {}).get(node_id, {}).get("warnings", [])
    publish_warnings(node_id, list(dict.fromkeys([*shown, *run.warnings])), logged=shown)


def publish(node_id: str | None, source: str | None, sampling: Sampling) -> None:
    """The log and the route's `nodes` get the run that has just ended. The node shows all of its prompt's."""
    prompt_id, run = sampling.prompt_id, sampling.runs[-1]
    runs = _prompts_runs.get((prompt_id, node_id), {}) | {sampling.node_id: sampling.runs}
    keep_latest(_prompts_runs, (prompt_id, node_id), runs)
    latest, whole = report(card(), run.settings, [run]), report_on(card(), run.settings, source, runs)
    _log.info("Attention Patch on %s", "\n  ".join([label(card()), latest["summary"], *latest["lines"]]))
    publish_warnings(node_id, all_warnings(whole), logged=results.shared("warnings").get(node_id or "", ()))
    if node_id is not None:
        keep_latest(results.shared("runs"), node_id, list(map(_brief, latest["kernels"])))
        keep_latest(results.shared("reports"), node_id, {"prompt_id": prompt_id, "report": whole})
        results.add(node_id, report=whole)
        send(EVENT, {"node": node_id, "lines": whole["lines"]})


def _brief(row: dict[str, Any]) -> dict[str, Any]:
    of_sla = {key: row[key] for key in ("exact_share", "measured_error") if row[key] is not None}
    return {key: row[key] for key in ("kernel", "calls", "reason")} | of_sla


def send(event: str, detail: dict[str, Any]) -> None:
    prompt_id, _ = prompt_graph.running_ids()
    PromptServer.instance.send_sync(event, detail | {"prompt_id": prompt_id}, PromptServer.instance.client_id)
