"""Saves a prompt's outputs. A file gets its name only when it is whole, and never the name of another file."""

from __future__ import annotations

import itertools
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..whole_files import check_writable, partial_file
from .connection import Connection, Refused
from .workflow import RunError

MAX_NAME_BYTES = 255
MAX_SUFFIX = 16
NOT_ON_WINDOWS = re.compile(r'["*:<>?|]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))', re.IGNORECASE)


def check_folder(folder: Path) -> None:
    """Before the run, which may take long."""
    try:
        check_writable(folder)
    except OSError as error:
        raise RunError(f"--output {folder} cannot be used as a folder: {error.strerror}") from None


def output_files(outputs: Iterable[dict[str, Any]]) -> Iterable[dict[str, Any]]:
    """Each file that the nodes show in the history, once. A loader shows its input there, which is no result."""
    lists = (items for output in outputs for items in output.values() if isinstance(items, list))
    files = {}
    for file in itertools.chain.from_iterable(lists):
        if isinstance(file, dict) and isinstance(file.get("filename"), str) and file.get("type") != "input":
            files[str(file.get("type")), str(file.get("subfolder")), file["filename"]] = file
    return files.values()


def save(connection: Connection, file: dict[str, Any], folder: Path) -> Path:
    partial = partial_file(folder)
    failed = f"{file['filename']} was not saved"
    try:
        connection.retry(lambda: _download(connection, file, partial))
        return next(path for path in _names(folder, file["filename"]) if _publish(partial, path))
    except Refused as error:
        cause = "the server no longer has it" if error.status == 404 else f"{error.status} {error.reason}"
        raise RunError(f"{failed}: {cause}") from None
    except (RunError, OSError, UnicodeError) as error:
        raise RunError(f"{failed}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def _download(connection: Connection, file: dict[str, Any], target: Path) -> None:
    query = urllib.parse.urlencode({key: file[key] for key in ("filename", "subfolder", "type") if file.get(key)})
    with target.open("wb") as copy:
        copy.writelines(connection.stream(f"/view?{query}"))
        copy.flush()
        os.fsync(copy.fileno())


def _names(folder: Path, filename: str) -> Iterator[Path]:
    """Never outside the folder and never hidden, whatever the server calls the file."""
    name = re.sub(r"^\.|[\x00-\x1f]", "_", re.split(r"[/\\]", filename)[-1]) or "output"
    # The server's system may allow letters, signs and lengths that this one does not.
    encoding = sys.getfilesystemencoding()
    name = name.encode(encoding, "replace").decode(encoding)
    if os.name == "nt":
        name = NOT_ON_WINDOWS.sub("_", name)
    stem, suffix = os.path.splitext(name)
    for number in itertools.count():
        end = (f"-{number}" if number else "") + suffix[:MAX_SUFFIX]
        room = MAX_NAME_BYTES - len(end.encode(encoding))
        yield folder / (stem.encode(encoding)[:room].decode(encoding, "ignore") + end)


def _publish(partial: Path, path: Path) -> bool:
    """Whether the name was free. Unlike a rename, a link fails if another run has just taken it."""
    try:
        os.link(partial, path)
    except FileExistsError:
        return False
    except OSError:
        # exFAT and many network drives have no hard links.
        if os.path.lexists(path):
            return False
        partial.rename(path)
    return True
