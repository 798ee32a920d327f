"""Tells the user which card was found and what ran: on the node, in the log and over HTTP."""

from __future__ import annotations

import logging
from typing import Any

from aiohttp import web
from comfy.model_management import get_torch_device
from server import PromptServer

from ..kernels.cards import card_of
from .override import Tally

ROUTE = "/attention_patch/status"
EVENT = "attention_patch.ran"
NEVER_CALLED = "Never called: a later node replaced this patch, or the model does not use ComfyUI's attention hook."


def add_route() -> None:
    server = PromptServer.instance
    # Kept on the server, so that two copies of the pack share one route instead of colliding.
    if not hasattr(server, "attention_patch_runs"):
        server.attention_patch_runs = {}
        server.routes.get(ROUTE)(_answer)


def publish(node_id: str | None, tally: Tally) -> None:
    ran = [{"kernel": kernel, "calls": calls, "reason": reason} for (kernel, reason), calls in tally.items()]
    lines = [f"{row['kernel']} x {row['calls']}" + (f" ({row['reason']})" if row["reason"] else "") for row in ran]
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
    return web.json_response({"card": _card(), "nodes": PromptServer.instance.attention_patch_runs})
