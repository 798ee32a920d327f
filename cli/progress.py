"""A progress bar and notes on standard error, which leaves standard output to the results."""

from __future__ import annotations

import re
import sys

WIDTH = 30


def printable(text: str) -> str:
    """A stranger's titles and a server's messages must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text.replace("\r\n", "\n"))


def show_progress(label: str, done: float, total: float) -> None:
    bar = f"{printable(label)} [{'#' * int(done * WIDTH // total):{WIDTH}}] {done}/{total}"
    print(bar, end="\r" if sys.stderr.isatty() and done < total else "\n", file=sys.stderr, flush=True)


def note(message: str) -> None:
    # An unfinished bar may stand on the terminal's line.
    start = "\r" + " " * 79 + "\r" if sys.stderr.isatty() else ""
    print(f"{start}attention-patch: {printable(message)}", file=sys.stderr, flush=True)
