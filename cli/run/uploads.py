"""Sends the images, audio and clips that a workflow loads to the server's input folder."""

from __future__ import annotations

import io
import itertools
import os
import re
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from ..progress import note
from .connection import Connection, Form, Refused, Unavailable
from .node_types import NodeTypes
from .ui_form.declared import Declared
from .workflow import Place, RunError, Workflow, all_inputs, label, upstream

MEDIA_SUFFIXES = {
    *(".apng", ".avif", ".bmp", ".exr", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
    *(".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".wav", ".wma"),
    *(".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm", ".wmv"),
}
ROUTE = "/upload/image"
"""It takes files of every kind."""


class Uploader:
    def __init__(self, connection: Connection | None, types: NodeTypes, folder: Path) -> None:
        """`folder` is the one that the workflow lies in. Without a connection, it only says what it would send."""
        self._connection = connection
        self._types = types
        self._folders = (folder, Path.cwd())
        self.uploaded: dict[str, str] = {}
        """By a file's path here, or its name in the request, its name on the server."""

    def upload(
        self, workflow: Workflow, attachments: Mapping[str, bytes], assigned: Collection[Place], targets: object
    ) -> None:
        """Also puts the server's names into the workflow.

        `assigned` are the inputs that `--set` gave. `targets` lists the outputs to run, if that is not all of them.
        """
        texts = [(node_id, name, value) for node_id, name, value in all_inputs(workflow) if isinstance(value, str)]
        named = [each for each in texts if each[:2] in assigned or _is_media(each[2]) or each[2] in attachments]
        needed = self._needed(workflow, targets) if named else set()
        # An attachment that no node names may be meant for one that loads a whole folder.
        unused = {value for _, _, value in named} - {value for node_id, _, value in named if node_id in needed}
        attached = {
            name: self._send(name, io.BytesIO(data)) for name, data in attachments.items() if name not in unused
        }
        for node_id, name, value in (each for each in named if each[0] in needed):
            is_assigned = (node_id, name) in assigned
            node = workflow[node_id]
            declared = self._types.input(node["class_type"], name)
            path = self._find(value, is_assigned) if _loads_a_file(declared, value) else None
            if path and (is_assigned or value not in attached):
                node["inputs"][name] = self._send_file(path)
            elif value in attached and not declared.options.get("multiline"):
                node["inputs"][name] = attached[value]
            elif _loads_a_file(declared, value):
                # The server may have it. Every system takes slashes.
                node["inputs"][name] = value.replace("\\", "/")
                if not is_assigned and _leaves_its_folder(value):
                    note(
                        f"node {label(workflow, node_id)} names {value}, which is not beside the workflow and is not"
                        f" uploaded. To send a file, give --set {node_id}.{name}=PATH"
                    )

    def _needed(self, workflow: Workflow, targets: object) -> set[str]:
        """The nodes that ComfyUI will run."""
        chosen = set(map(str, targets)) if isinstance(targets, list) else workflow
        outputs = [key for key in chosen if key in workflow and self._types.may_be_output(workflow[key]["class_type"])]
        return set(upstream(workflow, outputs))

    def _find(self, name: str, is_assigned: bool) -> Path | None:
        typed = os.path.expanduser(name)
        if is_assigned and os.path.isfile(typed):
            return Path(typed)
        found = (_file_within(folder, name.replace("\\", "/")) for folder in self._folders)
        return next(filter(None, found), None)

    def _send_file(self, path: Path) -> str:
        if str(path) not in self.uploaded:
            try:
                with path.open("rb") as file:
                    self._send(str(path), file)
            except OSError as error:
                raise RunError(f"{path} cannot be read: {error.strerror}") from None
        return self.uploaded[str(path)]

    def _send(self, origin: str, file: BinaryIO) -> str:
        """Without `overwrite`, ComfyUI reuses an equal file and numbers a different one, so a repeat does no harm."""
        name = re.sub(r'[\x00-\x1f"*:;<>?|]', "_", re.split(r"[/\\]", origin)[-1])
        size = file.seek(0, os.SEEK_END)
        described = f"{origin} ({size / 2**20:.1f} MB)"
        if not (connection := self._connection):
            note(f"would upload {described}")
            return self.uploaded.setdefault(origin, name)
        failed = f"{described} could not be uploaded"
        try:
            answer = connection.retry(lambda: connection.ask(ROUTE, _form(name, file, size)))
        except Refused as error:
            advice = ". Start ComfyUI with a higher --max-upload-size" if error.status == 413 else ""
            raise RunError(f"{failed}: the server answered {error.status} {error.reason}{advice}") from None
        except Unavailable as error:
            raise RunError(f"{failed}: {error}") from None
        if not isinstance(answer, dict) or "name" not in answer:
            raise RunError(f"{failed}: the server did not say where it put the file")
        self.uploaded[origin] = "/".join(filter(None, (answer.get("subfolder"), answer["name"])))
        note(f"uploaded {origin} as {self.uploaded[origin]}")
        return self.uploaded[origin]


def _is_media(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in MEDIA_SUFFIXES


def _leaves_its_folder(name: str) -> bool:
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts or name.startswith("~")


def _loads_a_file(declared: Declared, value: str) -> bool:
    has_upload_button = any(key.endswith("_upload") and is_on for key, is_on in declared.options.items())
    # VideoHelperSuite and others list the input folder too, but add the button in the browser.
    return has_upload_button or (declared.type == "COMBO" and _is_media(value))


def _file_within(folder: Path, name: str) -> Path | None:
    """A workflow may come from a stranger, so it reaches no further than the visible media under `folder`."""
    root = Path(os.path.abspath(folder))
    path = Path(os.path.abspath(root / name))
    # Before the disk is asked: on Windows, a look at //host/share would already log in there.
    if not path.is_relative_to(root) or not os.path.isfile(path):
        return None
    root, real = root.resolve(), path.resolve()
    if not real.is_relative_to(root) or not _is_media(real.name):
        return None
    parts = real.relative_to(root).parts
    # Everything that the user owns lies under the home folder.
    holds_everything = Path(os.path.expanduser("~")).resolve().is_relative_to(root)
    if any(part.startswith(".") for part in parts) or (holds_everything and len(parts) > 1):
        return None
    return path


def _form(name: str, file: BinaryIO, size: int) -> Form:
    """The standard library has no writer for multipart forms."""
    boundary = uuid.uuid4().hex
    head = (
        f"--{boundary}\r\n"
        f'Content-Disposition: form-data; name="image"; filename="{name}"\r\n'
        "Content-Type: application/octet-stream\r\n\r\n"
    ).encode(errors="replace")
    tail = f"\r\n--{boundary}--\r\n".encode()
    file.seek(0)
    pieces = itertools.chain([head], iter(lambda: file.read(1 << 16), b""), [tail])
    return Form(pieces, len(head) + size + len(tail), f"multipart/form-data; boundary={boundary}")
