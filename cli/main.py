"""Reads the command line and hands over to a subcommand."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .install import install
from .run import run


def _add_run(runner: argparse.ArgumentParser) -> None:
    runner.add_argument("workflow", metavar="WORKFLOW.json", type=Path, help="in API form")
    runner.add_argument("--server", default="http://127.0.0.1:8188", help="default: %(default)s")
    runner.add_argument(
        "--mode", type=str.lower, help="for every Attention Patch: auto, dense, sage2, sage2++, int8 or sla"
    )
    runner.add_argument("--sparsity", type=float, help="for every Attention Patch, from 0 to 0.98")
    runner.add_argument(
        "--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help="NODE is an id, a title or a class"
    )
    runner.add_argument("--output", type=Path, default=Path("output"), metavar="FOLDER", help="default: %(default)s")
    runner.add_argument("--json", action="store_true", help="print JSON instead of text")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="attention-patch", description="Faster attention for ComfyUI's video models.")
    commands = parser.add_subparsers(dest="command", required=True)
    installer = commands.add_parser("install", help="copy the nodes into a ComfyUI, or update an earlier copy")
    installer.add_argument("folder", metavar="COMFYUI_DIR", type=Path, help="the folder that holds custom_nodes")
    doctor = commands.add_parser("doctor", help="show the card, what each mode will run, and the kernels' self-tests")
    doctor.add_argument("--json", action="store_true", help="print JSON instead of text")
    _add_run(
        commands.add_parser("run", help="run a workflow on a ComfyUI server, save its outputs and print the report")
    )
    arguments = parser.parse_args(argv)
    if arguments.command == "run":
        return run(arguments)
    if arguments.command == "doctor":
        # Installing needs no torch, which takes seconds to import.
        from .doctor import print_report

        return print_report(as_json=arguments.json)
    try:
        target = install(arguments.folder)
    except OSError as error:
        print(f"attention-patch: {error}", file=sys.stderr)
        return 1
    print(f"Installed the nodes in {target}. Restart ComfyUI to load them.")
    return 0
