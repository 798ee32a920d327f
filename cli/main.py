"""Reads the command line and hands over to a subcommand."""

from __future__ import annotations

import argparse
import io
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import __version__
from ..standin.finder import real_location
from .install import install, install_stand_in, remove_stand_in
from .progress import note
from .run.client import DEFAULT_SERVER
from .run.command import run


def _path(text: str) -> Path:
    """No shell expands the ~ in --output=~/videos, and Windows' expand none at all."""
    return Path(os.path.expanduser(text))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return seconds


def _add_install(installer: argparse.ArgumentParser) -> None:
    folder = installer.add_argument(
        "folder", metavar="COMFYUI_DIR", type=_path, help="the folder that holds custom_nodes"
    )

    class NeedsNoFolder(argparse.Action):
        def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *_: Any, **__: Any) -> None:
            setattr(namespace, self.dest, True)
            folder.required = False

    installer.add_argument(
        "--as-sageattention",
        action=NeedsNoFolder,
        nargs=0,
        default=False,
        help="give our kernels to every program of this Python that imports sageattention, while the real one is not"
        " installed; COMFYUI_DIR may then be left out",
    )
    installer.add_argument(
        "--undo", action=NeedsNoFolder, nargs=0, default=False, help="with --as-sageattention: take that back"
    )


def _install(arguments: argparse.Namespace) -> None:
    if arguments.undo:
        removed = remove_stand_in()
        print(f"Removed {removed}." if removed else f"The stand-in was not installed in {sys.executable}.")
        return
    if arguments.folder:
        print(f"Installed the nodes in {install(arguments.folder)}. Restart ComfyUI to load them.")
    if arguments.as_sageattention:
        print(f"Installed the stand-in for sageattention as {install_stand_in()}. Add --undo to remove it.")
        if real := real_location("sageattention"):
            print(f"The real sageattention is at {real}. It stays in use until you uninstall it.")


def _add_run(runner: argparse.ArgumentParser) -> None:
    runner.add_argument(
        "workflow",
        metavar="WORKFLOW",
        type=_path,
        help="JSON as the UI saves or exports it, a request that holds it, an image or clip that ComfyUI saved,"
        " or - for standard input",
    )
    runner.add_argument(
        "--server", default=DEFAULT_SERVER, help="may hold USER:PASSWORD@; default: %(default)s, or else port 8000"
    )
    runner.add_argument(
        "--header", action="append", default=[], metavar="NAME:VALUE", help="sent to the server, and to no other host"
    )
    runner.add_argument("--dry-run", action="store_true", help="print the prompt and the uploads, and send neither")
    runner.add_argument(
        "--mode",
        type=str.lower,
        help="for every Attention Patch, which is added if there is none: auto, dense, sage2, sage2++, int8 or sla",
    )
    runner.add_argument("--sparsity", type=float, help="for every Attention Patch, from 0 to 0.98")
    runner.add_argument("--forecast", type=float, help="for every Attention Patch, from 0, which is off, to 1")
    runner.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NODE.INPUT=VALUE",
        help="NODE is an id, a title or a class; a local image, audio file or clip is uploaded",
    )
    runner.add_argument("--sweep", action="store_true", help="also render with several settings, and print the table")
    runner.add_argument("--count", type=_count, metavar="N", help="run N times, each with fresh seeds")
    runner.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="cancel a run that takes longer, and fail")
    runner.add_argument("--output", type=_path, default=Path("output"), metavar="FOLDER", help="default: %(default)s")
    runner.add_argument("--json", action="store_true", help="print JSON instead of text")


def _add_bench(bench: argparse.ArgumentParser) -> None:
    suites = "headline (the default), models, small, batch, causal, varlen, long, reports, crossover, or one model"
    bench.add_argument("--suite", nargs="+", action="extend", default=[], help=suites)
    bench.add_argument("--shape", action="append", default=[], metavar="B,H,TOKENS,D", help="or B,H,QUERIESxKEYS,D")
    bench.add_argument("--modes", nargs="+", help="of auto, dense, sage2, sage2++, int8, sla-plain, sla-summarize, sla")
    bench.add_argument("--sparsity", type=float, default=0.9, help="default: %(default)s")
    inputs = "normal (the default), uniform, or a safetensors file of q, k and v as (batch, heads, tokens, head_dim)"
    bench.add_argument("--inputs", nargs="+", type=os.path.expanduser, default=["normal"], help=inputs)
    bench.add_argument("--dtype", choices=["bf16", "fp16"], help="default: the case's own")
    bench.add_argument("--layout", choices=["NHD", "HND"], help="default: the case's own")
    bench.add_argument("--causal", action="store_true")
    bench.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    bench.add_argument(
        "--round-ms", type=float, default=100, help="each kernel's time in a round; default: %(default)s"
    )
    bench.add_argument(
        "--no-peers", action="store_true", help="leave out SageAttention, FlashAttention-3, SLA and comfy-kitchen"
    )
    bench.add_argument("--no-kernel-times", action="store_true", help="time whole calls only")
    bench.add_argument(
        "--json", type=_path, nargs="?", const=Path("-"), metavar="FILE", help="write JSON there, or print it"
    )
    bench.add_argument("--chart", type=_path, metavar="FILE.svg", help="draw the speed-ups")


def main(argv: Sequence[str] | None = None) -> int:
    # Redirected on Windows, the output has a code page such as cp1252, which lacks most of the world's letters.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="attention-patch", description="Faster attention for ComfyUI's video models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    installer = commands.add_parser("install", help="copy the nodes into a ComfyUI, or update an earlier copy")
    _add_install(installer)
    doctor = commands.add_parser(
        "doctor", help="show the card, what each mode will run, and the kernels' self-tests and timings"
    )
    doctor.add_argument("--json", action="store_true", help="print JSON instead of text")
    doctor.add_argument("--retime", action="store_true", help="time the kernels again, in place of the stored timings")
    doctor.add_argument(
        "--fill-cache", action="store_true", help="also compile all that a prompt can need on this card"
    )
    doctor.add_argument("--comfyui", metavar="COMFYUI_DIR", type=_path, help="the ComfyUI to look at, if it finds none")
    _add_run(
        commands.add_parser("run", help="run a workflow on a ComfyUI server, save its outputs and print the report")
    )
    _add_bench(commands.add_parser("bench", help="time every mode beside torch's kernels and any installed peers"))
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        # A stray word may be a password, or the rest of a header.
        words = (word.partition("=")[0] if word.startswith("--") else "..." for word in unknown)
        parser.error(f"unrecognized arguments: {' '.join(words)} (a value with spaces needs quotes)")
    if arguments.command == "bench":
        from .bench.command import bench

        return bench(arguments)
    if arguments.command == "run":
        return run(arguments)
    if arguments.command == "doctor":
        # Installing needs no torch, which takes seconds to import.
        from .doctor import print_report

        return print_report(arguments.json, arguments.comfyui, arguments.retime, arguments.fill_cache)
    if arguments.undo and (arguments.folder or not arguments.as_sageattention):
        installer.error("--undo goes with --as-sageattention alone; to remove the nodes, delete their folder")
    try:
        _install(arguments)
    except OSError as error:
        note(str(error))
        return 1
    return 0
