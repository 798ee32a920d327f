"""Updates a copy of the pack. Whatever the user changed or put in the way there is moved to a backup."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path

from .whole_files import write_whole

MANIFEST = ".tracking"
"""ComfyUI-Manager's list of a pack's files. By it and pyproject.toml, the Manager knows a copy and can update it."""
EARLIER_MANIFEST = "installed-files.txt"
HASHES = "installed-hashes.json"
"""A copy may lack this file. Without a file's hash, any difference may be the user's."""
BACKUPS = "backups"


class InstalledCopy:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.backed_up: list[str] = []
        """The names of what was moved to `backup_folder`."""

    @property
    def can_be_updated(self) -> bool:
        names = set(os.listdir(self._folder)) if self._folder.exists() else set()
        return not names or (".git" not in names and bool(names & {MANIFEST, EARLIER_MANIFEST}))

    def update(self, files: Mapping[str, bytes]) -> None:
        """`files` are by their names in the copy. It removes only files that an earlier update put there."""
        manifest = self._folder / MANIFEST
        with contextlib.suppress(FileNotFoundError):
            (self._folder / EARLIER_MANIFEST).replace(manifest)
        earlier = set(manifest.read_text("utf-8").splitlines()) if manifest.is_file() else set()
        hashes = self._read_hashes()
        self._folder.mkdir(parents=True, exist_ok=True)
        # Written first as well, so that an interrupted install can be run again.
        self._write_manifest(earlier | files.keys())
        for name in sorted(earlier - files.keys()):
            path = self._folder / name
            if self._is_own_folder(Path(name).parent) and not path.is_dir():
                self._clear(name, hashes.get(name))
        for name, content in sorted(files.items()):
            self._make_folders(name)
            path = self._folder / name
            if not (path.is_file() and path.read_bytes() == content):
                self._clear(name, hashes.get(name))
                write_whole(path, content)
        new_hashes = {name: _hash(content) for name, content in sorted(files.items())}
        write_whole(self._folder / HASHES, json.dumps(new_hashes, indent=0).encode())
        self._write_manifest(set(files))

    def _read_hashes(self) -> dict[str, str]:
        try:
            return dict(json.loads((self._folder / HASHES).read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            return {}

    def _write_manifest(self, names: set[str]) -> None:
        write_whole(self._folder / MANIFEST, "".join(f"{name}\n" for name in sorted(names)).encode())

    def _is_own_folder(self, name: Path) -> bool:
        """Whether it is a folder of the copy, and not reached by way of .. or a link."""
        root = self._folder.resolve()
        path = root / name
        return path.is_relative_to(root) and path.is_dir() and path.resolve() == path

    def _make_folders(self, name: str) -> None:
        for parent in reversed(Path(name).parents[:-1]):
            path = self._folder / parent
            if os.path.lexists(path) and not self._is_own_folder(parent):
                self._back_up(parent.as_posix())
            path.mkdir(exist_ok=True)

    def _clear(self, name: str, installed_hash: str | None) -> None:
        """Only a file that is still as it was installed is deleted."""
        path = self._folder / name
        if path.is_file() and not path.is_symlink() and _hash(path.read_bytes()) == installed_hash:
            path.unlink()
        elif os.path.lexists(path):
            self._back_up(name)

    def _back_up(self, name: str) -> None:
        path = self._folder / name
        backup = self.backup_folder / name
        backup.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() and not path.readlink().is_absolute():
            # From another folder, a relative link would point elsewhere.
            backup.symlink_to(os.path.realpath(path), path.is_dir())
            path.unlink()
        else:
            path.rename(backup)
        self.backed_up.append(name)

    @functools.cached_property
    def backup_folder(self) -> Path:
        """A new one for each update. ComfyUI loads nothing from there."""
        folders = (self._folder / BACKUPS / str(number) for number in itertools.count(1))
        return next(folder for folder in folders if not os.path.lexists(folder))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
