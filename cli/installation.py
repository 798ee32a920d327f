"""For `doctor`: which ComfyUI there is, whether it has the nodes, and whose `sageattention` will be imported."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from ..runtime.report.command_line import command_line
from ..standin.finder import SWITCH, is_switched_off, real_location
from .install import PACK, find_custom_nodes, startup_file

REAL, OURS = "sageattention", "attention_patch"


def describe(given: Path | None) -> dict[str, Any]:
    custom_nodes = _search(given)
    copies = _copies(custom_nodes) if custom_nodes else []
    comfyui = {
        "folder": custom_nodes and str(custom_nodes.parent),
        "version": custom_nodes and _version(custom_nodes.parent),
        "nodes_installed": bool(copies),
        "nodes": [str(copy) for copy in copies],
    }
    real = real_location("sageattention")

    def provider(has_stand_in: bool) -> str | None:
        if real:
            return REAL
        return OURS if has_stand_in and not is_switched_off() else None

    in_python = startup_file().is_file()
    in_comfyui = in_python or any((copy / "prestartup_script.py").is_file() for copy in copies)
    sageattention = {
        "in_python": provider(in_python),
        "in_comfyui": custom_nodes and provider(in_comfyui),
        "real_location": real,
        "switched_off": is_switched_off(),
    }
    return {"comfyui": comfyui, "sageattention": sageattention}


def as_lines(facts: dict[str, Any]) -> list[str]:
    comfyui, sage = facts["comfyui"], facts["sageattention"]

    def whose(provider: str | None, remedy: str) -> str:
        if provider == REAL:
            return f"the real one, at {sage['real_location']}"
        if provider == OURS:
            return "Attention Patch's stand-in"
        return f"none, because {SWITCH} is off" if sage["switched_off"] else f"none; {remedy} adds the stand-in"

    adds_it = command_line("install", "--as-sageattention")
    in_python = f"sageattention in this Python: {whose(sage['in_python'], adds_it)}"
    if not comfyui["folder"]:
        return ["ComfyUI: not found; run this from its folder, or give --comfyui COMFYUI_DIR", in_python]
    command = command_line("install", comfyui["folder"])
    nodes = " and ".join(comfyui["nodes"])
    return [
        f"ComfyUI: {comfyui['folder']} (version {comfyui['version'] or 'unknown'})",
        f"Nodes: installed in {nodes}" if nodes else f"Nodes: not installed; {command} adds them",
        f"sageattention in ComfyUI, if it runs on this Python: {whose(sage['in_comfyui'], command)}",
        in_python,
    ]


def _search(given: Path | None) -> Path | None:
    """Its custom_nodes folder. A folder that the user named must be right."""
    if named := given or os.environ.get("COMFYUI_DIR"):
        try:
            return find_custom_nodes(Path(named).expanduser().resolve())
        except FileNotFoundError as error:
            raise ValueError(str(error)) from None
    # ComfyUI's Python usually lies inside its folder, or beside it.
    for folder in (Path.cwd(), *Path.cwd().parents, PACK.parent, Path(sys.prefix).parent, Path.home()):
        with contextlib.suppress(OSError):
            return find_custom_nodes(folder)
    return None


def _copies(custom_nodes: Path) -> list[Path]:
    """A clone may have any name."""
    folders = {file.parent.parent for file in custom_nodes.glob("*/kernels/sageattention.py")}
    return sorted(folder for folder in folders if (folder / "nodes").is_dir() and folder.suffix != ".disabled")


def _version(comfyui: Path) -> str | None:
    file = comfyui / "comfyui_version.py"
    match = re.search(r'__version__ = "(.+)"', file.read_text("utf-8")) if file.is_file() else None
    return match[1] if match else None
