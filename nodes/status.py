"""Tells the user which card was found and what ran: on the node, in the log and over HTTP."""

from __future__ import annotations

import logging
from typing import Any

from aiohttp import web
from comfy.model_management import get_torch_device
from server import PromptServer

from ..kernels.cards import card_of
from .override import Override

ROUTE = "/attention_patch/status"
EVENT = "attention_patch.ran"
WARNINGS_EVENT = "attention_patch.warnings"
NEVER_CALLED = "Never called: a later node replaced this patch, or the model does not use ComfyUI's attention hook."


def add_route() -> None:
    server = PromptServer.instance
    # Kept on the server, so that two copies of the pack share one route instead of colliding.
    if not hasattr(server, "attention_patch_runs"):
        server.attention_patch_runs = {}
        server.routes.get(ROUTE)(_answer)


def publish_warnings(node_id: str | None, warnings: list[str]) -> None:
    for warning in warnings:
        logging.getLogger("attention_patch").warning("Attention Patch: %s", warning)
    if node_id is not None:
        server = PromptServer.instance
        vars(server).setdefault("attention_patch_warnings", {})[node_id] = warnings
        server.send_sync(WARNINGS_EVENT, {"node": node_id, "warnings": warnings}, server.client_id)


def publish(node_id: str | None, override: Override) -> None:
    ran, lines = [], []
    for (kernel, reason), calls in override.tally.items():
        row = {"kernel": kernel, "calls": calls, "reason": reason}
        if work := override.exact_work.get((kernel, reason)):
            row["exact_share"] = round(work / calls, 4)
        ran.append(row)
        lines.append(
            f"{kernel} x {calls}" + (f", {work / calls:.1%} exact" if work else "") + (f" ({reason})" if reason else "")
        )
    lines = lines or [NEVER_CALLED]
    logging.getLogger("attention_patch").info("Attention Patch on %s", "\n  ".join([_card()["label"], *lines]))
    if node_id is not None:
        server = PromptServer.instance
        server.attention_patch_runs[node_id] = ran
        server.send_sync(EVENT, {"node": node_id, "lines": lines}, server.client_id)


def _card() -> dict[str, Any]:
    card = card_of(get_torch_device())
    return {"name": card.name, "family": card.family, "label": f"{card.name} (family: {card.family})"}


async def _answer(_request: web.Request) -> web.Response:
    server = PromptServer.instance
    warnings = getattr(server, "attention_patch_warnings", {})
    return web.json_response({"card": _card(), "nodes": server.attention_patch_runs, "warnings": warnings})
