"""Files that are written under another name, so that their own never shows half of one."""

from __future__ import annotations

import uuid
from pathlib import Path


def partial_file(folder: Path) -> Path:
    """Hidden, and without the suffix that a program watching the folder waits for."""
    return folder / f".{uuid.uuid4().hex}.part"


def check_writable(folder: Path) -> None:
    """Makes the folder. Raises OSError if no file can be made in it."""
    folder.mkdir(parents=True, exist_ok=True)
    probe = partial_file(folder)
    probe.touch()
    probe.unlink()


def write_whole(path: Path, content: bytes) -> None:
    """The rename also replaces a link, where writing would change the link's target."""
    partial = partial_file(path.parent)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
