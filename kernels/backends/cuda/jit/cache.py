"""Keeps compiled kernels on disk. Whatever goes wrong here costs only a compilation."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

FOLDER_VARIABLE = "ATTENTION_PATCH_CACHE"
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    root = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get(FOLDER_VARIABLE, "").strip() or os.path.join(root, "attention_patch")
    # No shell expands a value that comes from a Dockerfile, a service or a launcher.
    return Path(os.path.expanduser(os.path.expandvars(chosen)))


def read_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """Each file starts with its own digest, because the driver can crash on a damaged cubin."""
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content
    content = build()
    _write(path, hashlib.sha256(content).digest() + content)
    return content


def _write(path: Path, stored: bytes) -> None:
    # Renamed into place, so that another process never reads half a file.
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(stored)
        partial.replace(path)
    except OSError as error:
        logging.getLogger("attention_patch").warning("Kernels will be compiled at every start: %s", error)
        with contextlib.suppress(OSError):
            partial.unlink()
