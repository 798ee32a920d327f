"""The test command: sets up, then runs the linters and pytest. Other arguments go to pytest."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import environment
from .checkout import ROOT, WORK
from .comfyui import web_packages

MAX_WORKERS = 12
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
"""For the browser tests. Without one of these, they use Playwright's own."""
FAST_TESTS = (
    "tests/compile/test_cuda.py::test_one_variant_of_each_program",
    "tests/library",
    "tests/hook",
    "tests/cli",
    "tests/release",
)
BESIDE_THE_PACKAGE = ("tools", "benchmarks")
"""Every other top-level package is a part of attention_patch."""
TEST_VARIABLES = {
    # The tests' own threads would only get in each other's way.
    "OMP_NUM_THREADS": "1",
    # glibc would map fresh pages for every large tensor, and their faults take as long as the arithmetic.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}
CLANG_FORMAT = "import clang_format; clang_format.clang_format()"
LINT_IMPORTS = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports())"
"""Their scripts lie outside the virtual environment if the packages are borrowed."""


def check_cuda_format() -> int:
    sources = sorted(str(path) for pattern in ("*.cu", "*.cuh") for path in (ROOT / "kernels").rglob(pattern))
    return environment.run("-c", CLANG_FORMAT, "--dry-run", "--Werror", *sources)


def check_source() -> dict[str, subprocess.CompletedProcess[str]]:
    """mypy and import-linter need the package's folder to be a valid module name, which the checkout's may not be."""
    with tempfile.TemporaryDirectory() as folder:
        for name in (path.parent.name for path in ROOT.glob("*/__init__.py")):
            shutil.copytree(ROOT / name, Path(folder, "" if name in BESIDE_THE_PACKAGE else "attention_patch", name))
        for path in ROOT.glob("*.py"):
            shutil.copy(path, Path(folder, "attention_patch"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        commands = {
            "mypy": ("-m", "mypy", "--cache-dir", str(WORK / "mypy"), "attention_patch", *BESIDE_THE_PACKAGE),
            "import-linter": ("-c", LINT_IMPORTS),
        }
        return {
            name: subprocess.run(
                [environment.PYTHON, *command], cwd=folder, capture_output=True, text=True, check=False
            )
            for name, command in commands.items()
        }


def run_tests(*options: str) -> int:
    workers = min(os.cpu_count() or 1, MAX_WORKERS)
    os.environ.update(TEST_VARIABLES)
    return environment.run("-m", "pytest", "-q", "--numprocesses", str(workers), "--dist", "loadgroup", *options)


def main() -> int:
    # With abbreviations, pytest's --co would be taken for --comfyui.
    parser = argparse.ArgumentParser(prog="python3 -m tools.check", description=__doc__, allow_abbrev=False)
    parser.add_argument("--comfyui", metavar="COMFYUI_DIR", help="test against this ComfyUI, not the pinned one")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--fast", action="store_true", help="start no ComfyUI, and compile one variant of each program")
    extent.add_argument("--every-variant", action="store_true", help="also every kernel variant and on_change test")
    arguments, for_pytest = parser.parse_known_args()
    selection = (*FAST_TESTS, "-m", "not slow") if arguments.fast else ()
    # An empty expression replaces the one in pyproject.toml.
    markers = ("-m", "") if arguments.every_variant else ()

    environment.set_up(arguments.comfyui, front_end=not arguments.fast)
    environment.install_group("check")
    if not arguments.fast:
        web_packages.newest_front_end(environment.PYTHON)
        web_packages.official_templates(environment.PYTHON)
        if not any(map(shutil.which, BROWSERS)):
            environment.run("-m", "playwright", "install", "chromium")

    with ThreadPoolExecutor() as background:
        source_checks = background.submit(check_source)
        codes = {
            "ruff": environment.run("-m", "ruff", "check", "."),
            "ruff format": environment.run("-m", "ruff", "format", "--check", "."),
            "clang-format": check_cuda_format(),
            "pytest": run_tests(*selection, *markers, *for_pytest),
        }
    for name, check in source_checks.result().items():
        codes[name] = check.returncode
        if check.returncode:
            print(check.stdout + check.stderr, end="")
    failed = [name for name, code in codes.items() if code]
    print(f"Failed: {', '.join(failed)}." if failed else "Every check passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
