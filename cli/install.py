"""Copies the pack into a ComfyUI, and adds the stand-in for `sageattention` to a Python.

A copy works whichever Python that ComfyUI runs on, and needs no symlinks.
"""

from __future__ import annotations

import site
import sysconfig
from pathlib import Path

from .installed_copy import InstalledCopy
from .progress import note
from .whole_files import write_whole

PACK = Path(__file__).resolve().parent.parent
FOLDERS = ("cli", "kernels", "nodes", "pipelines", "runtime", "standin", "web", "workflows")
TOP_FILES = ("CHANGELOG.md", "README.md", "pyproject.toml", "requirements.txt")
CONTENTS = ("*.py", *TOP_FILES, *(f"{folder}/**/*" for folder in FOLDERS))
"""As in the registry's archive."""
FOLDER_NAME = "comfyui-attention-patch"
STARTUP_FILE = "attention_patch_sageattention.pth"
MAX_LISTED_BACKUPS = 10


def install(comfyui: Path) -> Path:
    """Returns the pack's new folder."""
    target = find_custom_nodes(comfyui.expanduser()) / FOLDER_NAME
    copy = InstalledCopy(target)
    if target.resolve() == PACK or not copy.can_be_updated:
        raise FileExistsError(f"{target} exists and is not a copy that this command can update; move it away first")
    files = {
        path.relative_to(PACK).as_posix(): path.read_bytes()
        for pattern in CONTENTS
        for path in PACK.glob(pattern)
        if path.is_file() and path.suffix != ".pyc"
    }
    try:
        copy.update(files)
    finally:
        if copy.backed_up:
            _note_backup(copy.backed_up, copy.backup_folder)
    return target


def _note_backup(names: list[str], folder: Path) -> None:
    listed = ", ".join(names[:MAX_LISTED_BACKUPS])
    if len(names) > MAX_LISTED_BACKUPS:
        listed += f" and {len(names) - MAX_LISTED_BACKUPS} more"
    note(f"moved what may hold your changes to {folder}: {listed}")


def install_stand_in() -> Path:
    """Python runs a .pth file as it starts. Unlike a package of that name, it is never in the real one's way."""
    finder = str(PACK / "standin" / "finder.py")
    register = f"runpy.run_path({finder!a})['register']('attention_patch', {str(PACK)!a})"
    # pip knows nothing of this file, so it must do no harm once the pack is uninstalled.
    write_whole(startup_file(), f"import os, runpy; os.path.isfile({finder!a}) and {register}\n".encode("ascii"))
    return startup_file()


def remove_stand_in() -> Path | None:
    """Returns the file that it removed, if there was one."""
    file = startup_file()
    if not file.is_file():
        return None
    file.unlink()
    return file


def startup_file() -> Path:
    """Whoever installed the pack with `pip install --user` may be unable to write anywhere else."""
    is_users_own = PACK.parent == Path(site.getusersitepackages()).resolve()
    return Path(PACK.parent if is_users_own else sysconfig.get_path("purelib"), STARTUP_FILE)


def find_custom_nodes(folder: Path) -> Path:
    if folder.resolve().name == "custom_nodes" and folder.is_dir():
        return folder
    # The portable Windows build keeps ComfyUI one folder down.
    for root in (folder, folder / "ComfyUI"):
        if (root / "custom_nodes").is_dir() or (root / "folder_paths.py").is_file():
            return root / "custom_nodes"
    problem = "has no custom_nodes in it" if folder.is_dir() else "is not a folder"
    raise FileNotFoundError(f"{folder} {problem}; give the folder that ComfyUI is installed in")
