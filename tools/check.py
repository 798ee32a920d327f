"""The test command: sets up, then runs ruff, mypy and pytest. Other arguments go to pytest."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from . import environment
from .checkout import ROOT, WORK

MAX_WORKERS = 12
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
"""For the browser tests. Without one of these, they use Playwright's own."""
TOOLS = ("ruff==0.17.8", "mypy==2.5.0", "pytest>=8", "pytest-xdist", "setuptools>=70.1", "playwright>=1.49")


def check_types() -> int:
    """mypy needs the package's folder to be a valid module name, which the checkout's may not be."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cli", "kernels", "nodes"):
            shutil.copytree(ROOT / name, Path(folder, "attention_patch", name))
        shutil.copy(ROOT / "__init__.py", Path(folder, "attention_patch"))
        for name in ("tools", "benchmarks"):
            shutil.copytree(ROOT / name, Path(folder, name))
        options = ("--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(WORK / "mypy"))
        return environment.run("-m", "mypy", *options, "attention_patch", "tools", "benchmarks", cwd=Path(folder))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m tools.check", description=__doc__)
    parser.add_argument("--comfyui", metavar="COMFYUI_DIR", help="test against this ComfyUI, not the pinned one")
    arguments, for_pytest = parser.parse_known_args()
    environment.set_up(arguments.comfyui, TOOLS, front_end=True)
    if not any(map(shutil.which, BROWSERS)):
        environment.run("-m", "playwright", "install", "chromium")
    # The tests' own threads would only get in each other's way.
    workers, os.environ["OMP_NUM_THREADS"] = min(os.cpu_count() or 1, MAX_WORKERS), "1"
    failures = [
        environment.run("-m", "ruff", "check", "."),
        environment.run("-m", "ruff", "format", "--check", "."),
        check_types(),
        environment.run("-m", "pytest", "-q", "--numprocesses", str(workers), "--dist", "loadgroup", *for_pytest),
    ]
    return int(any(failures))


if __name__ == "__main__":
    sys.exit(main())
