"""The line that starts the command on this install, where there may be no pip and no `attention-patch`."""

from __future__ import annotations

import re
import shlex
import sys
from pathlib import Path

PACK = Path(__file__).resolve().parents[2]


def command_line(*words: str) -> str:
    # Windows portable starts with -s, or the packages of another Python would come first.
    flags = ["-s"] if sys.flags.no_user_site else []
    return " ".join(map(_quoted, [sys.executable, *flags, str(PACK), *words]))


def _quoted(word: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w:\\.-]+", word) else f'"{word}"'
