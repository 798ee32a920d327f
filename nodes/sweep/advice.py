"""What a sweep's rows come to: the recommendation, and the table that users may share."""

from __future__ import annotations

from typing import Any

from ...kernels.cards import ARITHMETIC
from ...runtime.report.summary import SAME_SPEED, is_simulated

Row = dict[str, Any]

GOOD = {"psnr": 35.0, "audio_snr": 20.0}
CHANCE = 2.0
"""In dB. Two ways of rounding can lie this far apart by chance alone."""


def recommend(rows: list[Row]) -> dict[str, Any]:
    reference, *candidates = (row for row in rows if not row["error"])
    rounding = next(filter(_only_rounds, sorted(candidates, key=lambda row: row["settings"].get("mode") != "auto")), {})
    floors = {key: good for key, good in GOOD.items() if any(row[key] is not None for row in candidates)}
    lowered = {key: rounding[key] - CHANCE for key, good in floors.items() if rounding and rounding[key] < good}
    floors |= lowered
    allowed = [row for row in candidates if all(row[key] >= floor for key, floor in floors.items())]
    best = min(allowed, key=lambda row: row["seconds"], default=reference)
    bar = " and ".join(f"{floor:.1f} dB{'' if key == 'psnr' else ' in the sound'}" for key, floor in floors.items())

    if not candidates:
        text = "No candidate has a result, so there is nothing to apply."
    elif not allowed:
        hint = "" if rounding else " Add the line mode=auto, to see how far mere rounding moves this video."
        text = f"No candidate reaches {bar}.{hint}"
    elif any(map(is_simulated, best["kernels"])):
        text = f"{best['label']} is the fastest at {bar}, but the kernels were simulated, so no time here is a card's."
    elif best["speed_up"] * SAME_SPEED < 1:
        best, text = reference, f"Every candidate that reaches {bar} is slower than {reference['label']}."
    elif best["speed_up"] < SAME_SPEED:
        text = f"No candidate that reaches {bar} saves any time to speak of. The fastest is {best['label']}."
    else:
        saved = reference["seconds"] - best["seconds"]
        text = (
            f"{best['label']} saves {saved:.1f} s of {reference['seconds']:.1f}, and samples {best['speed_up']:.1f}"
            f" times as fast. It is the fastest at {bar}: watch it, and apply it."
        )
    if lowered:
        reached = " and ".join(f"{rounding[key]:.1f} dB" for key in lowered)
        text += f" Mere rounding, in {rounding['label']}, reaches only {reached} here, so the bar goes by that."
    return {"row": rows.index(best), "settings": best["settings"], "floors": floors, "text": text}


def _only_rounds(row: Row) -> bool:
    return row["settings"].get("mode") in ("auto", *ARITHMETIC) and not row["forecast_steps"]


def table(facts: dict[str, Any]) -> str:
    """It leaves out warnings and errors' messages, which may name a file."""
    lines = [facts["card"]["name"], ", ".join(f"{name} {version}" for name, version in facts["versions"].items())]
    lines += [f"{x['family']}, latent {' x '.join(map(str, x['latent']))}, {x['steps']} steps" for x in facts["stages"]]
    lines += ["{frames} frames of {width} x {height}".format(**facts["video"]), ""]
    columns = {"seconds": "seconds", "speed_up": "speed-up", "psnr": "PSNR", "worst_psnr": "worst frame"}
    columns |= {"audio_snr": "sound"} if facts["video"]["has_sound"] else {}
    cells = [["settings", *columns.values(), "ran as"]]
    for row in facts["rows"]:
        figures = ("" if row[key] is None else f"{row[key]:.2f}" for key in columns)
        cells.append([row["label"], *figures, f"failed: {row['error']['kind']}" if row["error"] else row["ran"]])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *middle, last in cells:
        lines.append("  ".join([first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last]).rstrip())
    return "\n".join([*lines, "", facts["recommended"]["text"]])
