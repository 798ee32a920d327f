"""The editor's changes to a text when it is queued: {one|of|these} in prompts, and %patterns% in file names."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

LINE_COMMENT = re.compile(r"//[^\n\r\u2028\u2029]*")
COMMENT = re.compile(rf"/\*.*?(?:\*/|(\Z))|{LINE_COMMENT.pattern}", re.DOTALL)
"""It also takes a comment that is never closed, or each such one would start another search to the end."""
TOKEN = re.compile(r"[^\\{|}]+|\\.|.", re.DOTALL)
DATE_FIELD = re.compile(r"dd?|MM?|hh?|mm?|ss?|yyyy|yyy?")
NOT_IN_FILE_NAMES = re.compile(r'[/?<>\\:*|"\x00-\x1f\x7f]')


def choose_prompt(text: str) -> str:
    """Drops comments, and picks one of the choices in each pair of braces. A backslash keeps {, | or } as it is."""
    plain = COMMENT.sub(lambda comment: "" if comment[1] is None else LINE_COMMENT.sub("", comment[0]), text)
    # Each group is a list of choices, and each choice a list of texts and of inner groups.
    whole: list[Any] = [[]]
    open_groups = [whole]
    for token in TOKEN.findall(plain):
        is_inside = len(open_groups) > 1
        if token == "{":
            open_groups.append([[]])
            open_groups[-2][-1].append(open_groups[-1])
        elif token == "|" and is_inside:
            open_groups[-1].append([])
        elif token == "}" and is_inside:
            open_groups.pop()
        else:
            open_groups[-1][-1].append(token)
    pending: list[Any] = [whole]
    chosen = []
    while pending:
        if isinstance(part := pending.pop(), str):
            chosen.append(part)
        else:
            pending += reversed(random.choice(part))
    return re.sub(r"\\([{|}])", r"\1", "".join(chosen))


def has_choice(text: str) -> bool:
    return "|" in "".join(token for token in TOKEN.findall(text) if token in "{|").partition("{")[2]


def escape_prompt(text: str) -> str:
    """What `choose_prompt` turns into this text. An empty group keeps two signs from starting a comment."""
    return re.sub(r"/(?=[/*])", "/{}", re.sub(r"[{}]", r"\\\g<0>", text))


def fill_patterns(text: str, quote: Callable[[str, str], str | None]) -> str:
    """Fills in %date:yyyy-MM-dd% and %Node.widget%. The server has patterns of its own, such as %width%."""

    def fill(pattern: re.Match[str]) -> str:
        parts = pattern[1].split(".")
        if len(parts) != 2:
            return _date(parts[0].removeprefix("date:")) if parts[0].startswith("date:") else pattern[0]
        value = quote(*parts)
        return pattern[0] if value is None else NOT_IN_FILE_NAMES.sub("_", value)

    return re.sub(r"%([^%]+)%", fill, text)


def _date(layout: str) -> str:
    now = datetime.now()
    numbers = {"d": now.day, "M": now.month, "h": now.hour, "m": now.minute, "s": now.second}
    years = {"yy": f"{now:%y}", "yyy": "yyy", "yyyy": f"{now:%Y}"}
    return DATE_FIELD.sub(lambda field: years.get(field[0]) or f"{numbers[field[0][0]]:0{len(field[0])}}", layout)


def as_in_javascript(value: object) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value).removesuffix(".0")
