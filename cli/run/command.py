"""`attention-patch run`: posts a workflow to ComfyUI, saves its outputs and prints what attention ran."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from pathlib import Path, PureWindowsPath
from typing import Any

from ..progress import show_progress
from . import workflow as workflows
from .client import Client, raise_if_failed
from .workflow import RunError, Workflow

FORMAT_VERSION = 1


def run(arguments: argparse.Namespace) -> int:
    try:
        result = _run(arguments)
    except (RunError, OSError) as error:
        print(f"attention-patch: {error}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"format_version": FORMAT_VERSION, "error": str(error)}))
        return 1
    except KeyboardInterrupt:
        print("\nattention-patch: interrupted", file=sys.stderr)
        return 130
    print(json.dumps(result, indent=2) if arguments.json else _text(result))
    return 0


def _run(arguments: argparse.Namespace) -> dict[str, Any]:
    workflow, client = workflows.read(arguments.workflow), Client(arguments.server)
    for name in ("mode", "sparsity"):
        if getattr(arguments, name) is not None:
            workflows.set_on_patches(workflow, name, getattr(arguments, name))
    for assignment in arguments.set:
        workflows.assign(workflow, assignment, client.inputs_of)
    patches = {key: node for key, node in workflow.items() if node["class_type"] == workflows.PATCH}
    if arguments.sparsity is not None and all(node["inputs"].get("mode") != "sla" for node in patches.values()):
        print("attention-patch: --sparsity only applies in mode sla", file=sys.stderr)
    # Before the run, which may take long.
    arguments.output.mkdir(parents=True, exist_ok=True)

    if not client.listen(lambda event, data: _show_progress(workflow, event, data)):
        print("attention-patch: the progress bar needs aiohttp", file=sys.stderr)
    prompt_id = client.queue(workflow)
    try:
        entry = client.wait(prompt_id)
    except KeyboardInterrupt:
        client.cancel(prompt_id)
        raise
    outputs = entry.get("outputs", {})
    files = [str(path) for output in outputs.values() for path in _save(client, output, arguments.output)]
    raise_if_failed(entry)

    def shown(name: str) -> dict[str, Any]:
        return {node_id: output[name][0] for node_id, output in outputs.items() if name in output}

    reports = shown("attention_report")
    if patches and not reports:
        latest = client.ask("/attention_patch/status").get("reports", {})
        reports = {key: found["report"] for key, found in latest.items() if found["prompt_id"] == prompt_id}
    comparisons = {
        key: facts | {"table": outputs[key]["text"][1]} for key, facts in shown("attention_comparison").items()
    }
    return {
        "format_version": FORMAT_VERSION,
        "prompt_id": prompt_id,
        "files": files,
        "reports": reports,
        "comparisons": comparisons,
    }


def _show_progress(workflow: Workflow, event: str, data: dict[str, Any]) -> None:
    if event == "progress" and data.get("max"):
        node = workflow.get(str(data.get("node")), {})
        show_progress(node.get("class_type", "node"), data["value"], data["max"])


def _save(client: Client, output: dict[str, Any], folder: Path) -> list[Path]:
    """Never over an earlier file, and never outside the folder, whatever the server calls it."""
    saved = []
    for file in (item for items in output.values() if isinstance(items, list) for item in items):
        if isinstance(file, dict) and "filename" in file and file.get("type") != "input":
            name = PureWindowsPath(PureWindowsPath(file["filename"]).name or "output")
            paths = (folder / f"{name.stem}{f'-{n}' if n else ''}{name.suffix}" for n in itertools.count())
            saved.append(next(path for path in paths if not path.exists()))
            client.download(file, saved[-1])
    return saved


def _text(result: dict[str, Any]) -> str:
    lines = [f"Saved {file}" for file in result["files"]]
    for node_id, report in result["reports"].items():
        warnings = [report["not_finite"]["advice"]] if report["not_finite"] else []
        lines += [f"Node {node_id}, on {report['card']['name']}:", *(f"  {line}" for line in report["lines"])]
        lines += [f"  Warning: {warning}" for warning in warnings + report["warnings"]]
    for comparison in result["comparisons"].values():
        lines += [comparison["table"], comparison["recommended"]["text"]]
    if not result["reports"] and not result["comparisons"]:
        lines.append("No Attention Patch ran: there is none, or ComfyUI had the samples in its cache.")
    return "\n".join(lines)
