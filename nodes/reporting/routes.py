"""The pack's HTTP routes: the card and what each mode will run on it, and the results of one prompt."""

from __future__ import annotations

import asyncio
from typing import Any

from aiohttp import web
from comfy.model_management import get_torch_device
from server import PromptServer

from ...kernels.call.spec import MODES
from ...kernels.planner.plan import Refusal, plan_typical_call
from ...kernels.tuning.tuner import known_machine
from .. import default_mode
from ..hook.call import HOST_KERNEL
from . import results, status

STATUS = "/attention_patch/status"
RESULTS = "/attention_patch/results/{prompt_id}"


def add() -> None:
    for path, store, answer in ((STATUS, "runs", _answer_status), (RESULTS, "results", _answer_results)):
        # Another copy of the pack has added the route if it has made the store.
        if not hasattr(PromptServer.instance, f"attention_patch_{store}"):
            results.shared(store)
            PromptServer.instance.routes.get(path)(answer)


async def _answer_status(_request: web.Request) -> web.Response:
    # The first answer loads the compilers, which must not hold up the server.
    return web.json_response(await asyncio.to_thread(_status))


async def _answer_results(request: web.Request) -> web.Response:
    return web.json_response(results.of_prompt(request.match_info["prompt_id"]))


def _status() -> dict[str, Any]:
    card = status.card()
    try:
        modes = {mode: _what_runs(mode) for mode in MODES}
    except ValueError as error:
        modes = dict.fromkeys(MODES, str(error))
    return {
        "card": {"name": card.name, "family": card.family, "label": status.label(card)},
        "modes": modes,
        "default": default_mode.read()._asdict(),
        "nodes": results.shared("runs").copy(),
        "warnings": results.shared("warnings").copy(),
        "reports": results.shared("reports").copy(),
    }


def _what_runs(mode: str) -> str:
    # Never `timed_machine`: a sampler may be running.
    machine = known_machine(get_torch_device())
    runs = plan_typical_call(mode, machine)
    if isinstance(runs, Refusal):
        return f"{mode} runs as {HOST_KERNEL}: {runs.reason}"
    if machine.card.sm is None and not runs.pv and not machine.forced_backend:
        return f"{mode} runs as {HOST_KERNEL}: {runs.reason or 'there is no NVIDIA card'}"
    where = f"on {runs.backend}" + (f" ({runs.pv.value})" if runs.pv else "")
    return f"{mode} runs {'' if runs.mode == mode else f'as {runs.mode} '}{where}" + (
        f": {runs.reason}" if runs.reason else ""
    )
