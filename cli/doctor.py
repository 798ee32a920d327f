"""`attention-patch doctor`: what this machine has, what each mode will run on it, and whether the kernels are right."""

from __future__ import annotations

import json
import platform
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..kernels.backends import BACKENDS, EXACT
from ..kernels.backends.cuda.jit import cache
from ..kernels.call.spec import MODES
from ..kernels.cards import ARITHMETIC, PV, card_of
from ..kernels.dispatch import disable_kernel
from ..kernels.errors import KernelError
from ..kernels.planner.machine import forced_backend, machine_of, nvrtc_version, triton_version
from ..kernels.planner.plan import TYPICAL_SHAPE, Refusal, plan_typical_call, unavailable_reason
from ..kernels.selftest import Features, SelfTestCase
from ..kernels.tuning.tuner import known_machine
from . import installation, kernel_cache, timings

FORMAT_VERSION = 1
TESTED_FEATURES = (
    Features(),
    Features(query_mask=True),
    Features(skipped="summarize"),
    Features(skipped="summarize", regroup=True, one_order=True),
    Features(skipped="summarize", regroup=True, bounded=True),
)


def print_report(as_json: bool, comfyui: Path | None = None, retime: bool = False, fill_cache: bool = False) -> int:
    """Returns 1 if a kernel failed its self-test, and 2 if the report could not be made."""
    try:
        facts = report(comfyui, retime, fill_cache)
    except (ValueError, KernelError) as error:
        print(json.dumps({"error": str(error)}) if as_json else f"attention-patch: {error}")
        return 2
    print(json.dumps(facts, indent=2) if as_json else _text(facts))
    return int(any(test["result"] == "failed" for card in facts["cards"] for test in card["self_tests"]))


def report(comfyui: Path | None = None, retime: bool = False, fill_cache: bool = False) -> dict[str, Any]:
    cache_problem = kernel_cache.problem()
    if fill_cache and cache_problem:
        raise ValueError(f"--fill-cache cannot write to {cache.folder()}: {cache_problem}")
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    other = torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    nvrtc = nvrtc_version()
    versions = {
        "attention_patch": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "nvrtc": nvrtc and "{}.{}".format(*nvrtc),
        "triton": triton_version(),
    }
    facts: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "system": platform.platform(),
        "versions": versions,
        "cache": str(cache.folder()),
        "cache_problem": cache_problem,
        "forced_backend": forced_backend(),
        **installation.describe(comfyui),
        "cards": [_card(device, retime) for device in devices or [other]],
    }
    if fill_cache:
        # Last, so that it follows the timings and leaves out a kernel that failed.
        facts["cached_programs"] = sum(map(kernel_cache.fill, map(known_machine, devices)))
        if not facts["cached_programs"]:
            raise ValueError("--fill-cache has nothing to compile: it needs an NVIDIA card that runs the CUDA kernels")
    return facts


def _card(device: torch.device, retime: bool) -> dict[str, Any]:
    card = card_of(device)
    # First, so that the modes reflect any kernel that fails.
    self_tests = [
        _self_test(device, backend, pv)
        for backend, kernels in card.architecture.kernels.items()
        for options in ARITHMETIC.values()
        for pv in options
        if pv in kernels
    ]
    timed = timings.describe(device, retime)
    modes = {mode: _mode(device, mode) for mode in MODES}
    facts = {"device": str(device), "name": card.name, "family": card.family, "sm": card.sm, "gfx": card.gfx}
    return facts | {"modes": modes, "self_tests": self_tests, "timings": timed}


def _self_test(device: torch.device, backend: str, pv: PV) -> dict[str, Any]:
    facts = {"backend": backend, "pv": pv.value, "error": None}
    if reason := unavailable_reason(machine_of(device), BACKENDS[backend], pv):
        return facts | {"result": "unavailable", "reason": reason}
    try:
        taken = (x for x in TESTED_FEATURES if BACKENDS[backend].limits.query_masks or not x.query_mask)
        cases = (SelfTestCase(device, backend, pv, torch.bfloat16, 128, features) for features in taken)
        error = max(case.error() for case in cases)
    except KernelError as failure:
        disable_kernel(device, backend, pv, str(failure))
        return facts | {"result": "failed", "reason": str(failure)}
    return facts | {"result": "passed", "error": round(error, 4), "reason": None}


def _mode(device: torch.device, mode: str) -> dict[str, Any]:
    chosen = plan_typical_call(mode, known_machine(device))
    if isinstance(chosen, Refusal):
        return {"runs": "dense", "backend": EXACT.name, "pv": None, "reason": chosen.reason}
    return {
        "runs": chosen.mode,
        "backend": chosen.backend,
        "pv": chosen.pv and chosen.pv.value,
        "reason": chosen.reason,
    }


def _text(facts: dict[str, Any]) -> str:
    of_other_maker = ("cuda", "nvrtc") if facts["versions"]["rocm"] else ("rocm",)
    versions = {name: version for name, version in facts["versions"].items() if name not in of_other_maker}
    lines = [facts["system"], ", ".join(f"{name} {version or 'not found'}" for name, version in versions.items())]
    lines.append(f"Kernel cache: {facts['cache']}")
    if facts["cache_problem"]:
        lines.append(
            f"  It cannot be written ({facts['cache_problem']}), so what it lacks is made again at every start."
        )
        lines.append(f"  Set {cache.FOLDER_VARIABLE} to another folder.")
    if "cached_programs" in facts:
        lines.append(f"  It now holds all {facts['cached_programs']} programs that the modes can need here.")
    lines += installation.as_lines(facts)
    for card in facts["cards"]:
        lines += ["", f"{card['device']}: {card['name']} (family: {card['family']})", f"Modes, at {TYPICAL_SHAPE}:"]
        for mode, row in card["modes"].items():
            pv, reason = f", {row['pv']} PV" if row["pv"] else "", f" ({row['reason']})" if row["reason"] else ""
            lines.append(f"  {mode:9}{row['runs']} on {row['backend']}{pv}{reason}")
        lines.append("Self-tests:" if card["self_tests"] else "Self-tests: none, because no kernel runs here.")
        for test in card["self_tests"]:
            detail = test["reason"] or f"error {test['error']}"
            lines.append(f"  {test['backend']:7}{test['pv']:30}{test['result']}: {detail}")
        lines += timings.as_lines(card["timings"])
    return "\n".join(lines)
