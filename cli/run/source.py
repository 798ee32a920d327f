"""Finds the workflow in what the user has: JSON in either form, a request around it, or one of ComfyUI's outputs."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from .embedded import is_media, read_tags
from .limits import MAX_BYTES, Budget
from .workflow import RunError, Workflow

STANDARD_INPUT = Path("-")
WRAPPERS = ("prompt", "workflow", "workflow_json", "workflow_api", "output", "input", "payload", "body", "comment")
"""The keys under which a workflow may lie, most trusted first. VideoHelperSuite puts both forms into `comment`."""
QUEUE_OPTIONS = ("extra_data", "partial_execution_targets", "front", "number")
"""Of a POST /prompt. Its `client_id` and `prompt_id` belong to the run that it once started."""


@dataclass
class Source:
    prompt: Workflow | None = None
    """In API form. Where both forms are there, this is the one that ran."""
    saved: dict[str, Any] | None = None
    """As the UI saves it."""
    options: dict[str, Any] = field(default_factory=dict)
    attachments: dict[str, bytes] = field(default_factory=dict)
    """The files that came inside a request, by the names that its workflow uses."""


def read(path: Path) -> Source:
    name = "standard input" if path == STANDARD_INPUT else str(path)
    budget = Budget(f"as a workflow, {name}")
    try:
        with _open(path) as file:
            tags = read_tags(file, name)
            stored = _parse(file.read(MAX_BYTES + 1), name, budget) if tags is None else tags
    except OSError as error:
        raise RunError(f"{name} cannot be read: {error.strerror}") from None
    source, problems = _unwrap(stored, name, budget)
    # Past a limit, the half that was read must not run in the place of the whole.
    budget.spend(nodes=len(source.prompt or ()))
    if source.prompt or source.saved:
        return source
    if problems:
        raise problems[0]
    if tags is not None:
        raise RunError(
            f"{name} holds no workflow or prompt. ComfyUI did not save it, ran with --disable-metadata,"
            " or an editor or a website has removed them"
        )
    if isinstance(stored, dict) and stored and not stored.keys() & WRAPPERS:
        raise RunError(f"{name} is not a workflow in API form: {next(iter(stored))!r} has no class_type")
    raise RunError(f"{name} is not a workflow: it must be a JSON object of nodes, or a request that holds one")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    """A clip's tags may come last, so one from a pipe goes to the disk first."""
    with contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
        if path != STANDARD_INPUT and file.seekable():
            yield file
        elif len(start := file.read(MAX_BYTES + 1)) <= MAX_BYTES or not is_media(start):
            yield io.BytesIO(start)
        else:
            with tempfile.TemporaryFile() as copy:
                copy.write(start)
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                yield copy


def _parse(content: bytes | str, name: str, budget: Budget) -> Any:
    try:
        return budget.parse(content)
    except UnicodeDecodeError:
        raise RunError(f"{name} is no image, clip or text that can be read. If it is JSON, save it as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at line {error.lineno}, column {error.colno}" if content.strip() else "it is empty"
        raise RunError(f"{name} is not valid JSON: {cause}") from None
    except ValueError:
        raise RunError(f"{name} holds a number with too many digits") from None


def _unwrap(stored: Any, name: str, budget: Budget) -> tuple[Source, list[RunError]]:
    """The first workflow of each form, and the problems on the way, which matter only if there is none."""
    source, problems, pending = Source(), [], [stored]
    while pending:
        match value := pending.pop():
            # Replicate takes the workflow as a string, and VideoHelperSuite encodes the prompt twice.
            case str() if value.lstrip().startswith(("{", '"')):
                try:
                    pending.append(_parse(value, f"the workflow inside {name}", budget))
                except RunError as error:
                    problems.append(error)
            case {"nodes": list()}:
                source.saved = source.saved or value
            case dict() if any(isinstance(node, dict) and "class_type" in node for node in value.values()):
                source.prompt = source.prompt or _checked(value, name)
            case dict():
                _read_options(value, source, name)
                _read_attachments(value, source, name)
                pending += [value[key] for key in reversed(WRAPPERS) if key in value]
    return source, problems


def _checked(prompt: dict[str, Any], name: str) -> Workflow:
    for node_id, node in prompt.items():
        if not (isinstance(node, dict) and isinstance(node.get("class_type"), str)):
            raise RunError(f"{name} is not a workflow in API form: {node_id!r} has no class_type")
        if not isinstance(node.setdefault("inputs", {}), dict):
            raise RunError(f"{name}: the inputs of node {node_id} must be a JSON object")
        if not isinstance(node.get("_meta", {}), dict):
            del node["_meta"]
        # The earlier run's cache key, often NaN. With it, the server would not notice that a file has changed.
        node.pop("is_changed", None)
    return prompt


def _read_options(request: dict[str, Any], source: Source, name: str) -> None:
    source.options |= {key: request[key] for key in QUEUE_OPTIONS if request.get(key) is not None}
    if not isinstance(extra_data := source.options.get("extra_data", {}), dict):
        raise RunError(f"{name}: extra_data must be a JSON object")
    match extra_data.get("extra_pnginfo"):
        case {"workflow": {"nodes": list()} as saved}:
            source.saved = source.saved or saved
        case pnginfo if not isinstance(pnginfo, dict | None):
            raise RunError(f"{name}: extra_pnginfo must be a JSON object")
    # RunPod's name for the key that ComfyUI's API nodes need.
    if api_key := request.get("comfy_org_api_key"):
        source.options.setdefault("extra_data", {})["api_key_comfy_org"] = api_key


def _read_attachments(request: dict[str, Any], source: Source, name: str) -> None:
    images = request.get("images")
    for entry in images if isinstance(images, list) else ():
        match entry:
            case {"name": str(filename), "image": str(encoded)} if filename:
                source.attachments[filename] = _decode(encoded, f"{name}: the image {filename}")
            case _:
                raise RunError(f"{name}: each of the request's images needs a name, and an image in base64")


def _decode(encoded: str, what: str) -> bytes:
    """Bare, or as a data URL, and perhaps broken into lines."""
    try:
        return base64.b64decode("".join(encoded.rpartition(",")[2].split()), validate=True)
    except ValueError:
        raise RunError(f"{what} is not valid base64. Addresses are not fetched") from None
