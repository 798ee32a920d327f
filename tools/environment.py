"""Sets up the virtual environment that the two commands run in. Standard library only."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import site
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

from .checkout import ROOT, WORK
from .comfyui.pinned import FOLDER_VARIABLE, PINNED_FOLDER, find_comfyui

VENV = WORK / "venv"
PYTHON = str(VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python"))
PINNED_TORCH, PINNED_TORCHVISION, LAST_TORCHAUDIO = "2.14.1", "0.29.1", "2.11.0"
PIP_WITH_GROUPS = "pip>=25.1"
NOT_NEEDED = re.compile(r"torch(vision|audio)?\b|comfyui[-_]|spandrel|kornia|pyopengl|comfy[-_]angle", re.IGNORECASE)
"""Of ComfyUI's requirements: torch is handled apart, and sampling needs neither the front end nor these extras."""


def set_up(comfyui_folder: str | None, front_end: bool = False) -> None:
    """Afterwards, `run` has ComfyUI's requirements, and finds that ComfyUI."""
    _create()
    comfyui = find_comfyui(comfyui_folder, PYTHON)
    os.environ[FOLDER_VARIABLE] = str(comfyui)
    lines = (line.split("#")[0].strip() for line in (comfyui / "requirements.txt").read_text("utf-8").splitlines())
    wanted = [line for line in lines if line and (not NOT_NEEDED.match(line) or (front_end and "frontend" in line))]

    # Naming the version of the user's own torch keeps pip from fetching another.
    torch = _installed("torch")
    vision = "torchvision" if torch else f"torchvision=={PINNED_TORCHVISION}"
    if _install([f"torch=={torch or PINNED_TORCH}", vision, *wanted], "--no-compile"):
        # pip would compile on one core, and leave ComfyUI out.
        run("-m", "compileall", "-qq", "-j0", str(VENV), str(PINNED_FOLDER))
    if not _installed("torchaudio"):
        matching = min((torch or PINNED_TORCH).split("+")[0], LAST_TORCHAUDIO, key=_release)
        _install([f"torchaudio=={matching}"], "--no-deps")


def install_group(name: str) -> None:
    """A dependency group of pyproject.toml."""
    _install([PIP_WITH_GROUPS])
    _pip_install("--group", name)


def run(*arguments: str) -> int:
    return subprocess.run([PYTHON, *arguments], cwd=ROOT, check=False).returncode


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _create() -> None:
    made_by, identity = VENV / "made-by.txt", f"{sys.prefix}\n{sys.version}\n{_installed('torch')}\n"
    if Path(sys.prefix) == VENV or (made_by.is_file() and made_by.read_text("utf-8") == identity):
        return
    print(f"Creating {VENV}.", flush=True)
    borrows = _installed("torch") is not None
    venv.create(VENV, clear=True, symlinks=os.name != "nt", with_pip=not (borrows and importlib.util.find_spec("pip")))
    if borrows:
        # The user's torch is several gigabytes and right for their card: read it from where it is.
        own_packages = next(VENV.glob("[Ll]ib/**/site-packages"))
        folders = [*site.getsitepackages(), site.getusersitepackages()]
        (own_packages / "borrowed.pth").write_text("".join(f"import site; site.addsitedir({f!r})\n" for f in folders))
    made_by.write_text(identity, "utf-8")


def _install(requirements: Sequence[str], *flags: str) -> bool:
    """Whether there was anything to do."""
    record = VENV / "installed.txt"
    done = set(record.read_text("utf-8").splitlines()) if record.is_file() else set()
    if done.issuperset(requirements):
        return False
    print("Installing what is missing. If that includes torch, it takes minutes.", flush=True)
    _pip_install(*flags, *requirements)
    record.write_text("\n".join(sorted(done.union(requirements))), "utf-8")
    return True


def _pip_install(*arguments: str) -> None:
    if run("-m", "pip", "install", "--quiet", *arguments):
        raise SystemExit("pip could not install the requirements; its message is above.")
