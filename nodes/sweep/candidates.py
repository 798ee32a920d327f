"""The settings to try: those that the user typed, or those that suit the run."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import asdict
from typing import Any

from ...kernels.call.spec import MODES
from ...runtime.settings import Settings

Inputs = dict[str, Any]
"""Some of an Attention Patch's. The others stay as each patch has them."""

MOST_TYPED, MOST_CHOSEN, LONGEST_TEXT = 12, 6, 10_000
FORECASTS_ALONE, FORECASTS_BESIDE_SLA = (0.35, 0.5, 0.65, 0.8), (0.35, 0.5, 0.8)
SPARSITIES_ALONE, SPARSITIES_BESIDE_FORECAST = (0.5, 0.7, 0.8, 0.9), (0.6, 0.8)
DEFAULTS = asdict(Settings()) | {"dense_blocks": ""}
BOOLEANS = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}
EXAMPLE = "mode=sla sparsity=0.6 forecast=0.5"
PADDING = " \t,;{}\"'\u201c\u201d\u2018\u2019"


def choose(can_skip: bool, can_forecast: bool, is_trained: bool) -> list[Inputs]:
    """From the gentlest on. The first shows how far mere rounding moves the video."""
    if is_trained:
        return [{"forecast": forecast} for forecast in FORECASTS_ALONE if can_forecast]
    forecasts = FORECASTS_BESIDE_SLA if can_skip else FORECASTS_ALONE
    sparsities = SPARSITIES_BESIDE_FORECAST if can_forecast else SPARSITIES_ALONE
    return [
        {"mode": "auto", "forecast": 0.0},
        *({"mode": "auto", "forecast": forecast} for forecast in forecasts if can_forecast),
        *({"mode": "sla", "sparsity": x, "forecast": 0.5 if can_forecast else 0.0} for x in sparsities if can_skip),
    ]


def parse(text: str) -> list[Inputs]:
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"settings has {len(text):,} characters, and may have at most {LONGEST_TEXT:,}.")
    candidates = []
    for number, line in enumerate(unicodedata.normalize("NFKC", text.lstrip("\ufeff")).splitlines(), 1):
        try:
            if inputs := _read(line.partition("#")[0].lower()):
                candidates.append(inputs)
        except ValueError as error:
            raise ValueError(f"settings, line {number} ({line.strip()!r}): {error}. Write {EXAMPLE}") from None
    if len(candidates) > MOST_TYPED:
        raise ValueError(f"settings has {len(candidates)} candidates, and may have at most {MOST_TYPED}.")
    return candidates


def label(inputs: Inputs | None) -> str:
    """As a line of `settings`."""
    if inputs is None:
        return "no patch"
    return " ".join(f"{name}={x:g}" if isinstance(x, float) else f"{name}={x}".lower() for name, x in inputs.items())


def _read(line: str) -> Inputs:
    start, *pieces = (piece.strip(PADDING) for piece in re.split(r"\b(\w+)[\s\"']*[=:]", line))
    if start and start not in MODES:
        raise ValueError(f"cannot read {start!r}. The modes are {', '.join(MODES)}")
    inputs: Inputs = {"mode": start} if start else {}
    for name, word in zip(pieces[::2], pieces[1::2], strict=True):
        if name not in DEFAULTS:
            raise ValueError(f"there is no input {name!r}. The inputs are {', '.join(DEFAULTS)}")
        if name in inputs:
            raise ValueError(f"{name} is given twice")
        inputs[name] = _value(name, word)
    Settings.read(**inputs)
    return inputs


def _value(name: str, word: str) -> bool | float | str:
    if isinstance(DEFAULTS[name], str):
        return word
    if isinstance(DEFAULTS[name], bool):
        if word not in BOOLEANS:
            raise ValueError(f"{name} must be true or false; got {word!r}")
        return BOOLEANS[word]
    try:
        number = float(word.replace(",", "."))
    except ValueError:
        number = -1.0
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1; got {word!r}")
    return number
