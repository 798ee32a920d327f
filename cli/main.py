"""Reads the command line and hands over to a subcommand."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .install import install


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="attention-patch", description="Faster attention for ComfyUI's video models.")
    commands = parser.add_subparsers(dest="command", required=True)
    installer = commands.add_parser("install", help="copy the nodes into a ComfyUI, or update an earlier copy")
    installer.add_argument("folder", metavar="COMFYUI_DIR", type=Path, help="the folder that holds custom_nodes")
    doctor = commands.add_parser("doctor", help="show the card, what each mode will run, and the kernels' self-tests")
    doctor.add_argument("--json", action="store_true", help="print JSON instead of text")
    arguments = parser.parse_args(argv)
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
