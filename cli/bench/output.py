"""The benchmark's results as a table, and as a chart in SVG, which takes no library to draw."""

from __future__ import annotations

from html import escape
from typing import Any

COLOURS = {"torch": "#888888", "peer": "#0072b2", "sparse peer": "#56b4e9", "ours": "#d55e00"}
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 470, 160, 240, 17


def speed_up(result: dict[str, Any], row: dict[str, Any]) -> str:
    if row["speed_up"] is None:
        return "-"
    return "same" if result["baseline"] in row["level_with"] else f"{row['speed_up']:.2f}"


def table(result: dict[str, Any]) -> str:
    def number(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    names = ("ms", "spread", "kernel ms", "speed-up", "TOPS", "memory", "L2", "L1", "cosine", "largest")
    width = max(25, *(len(row["name"]) + 1 for row in result["rows"]))
    lines = [
        f"{result['title']}. Speed-up over {result['baseline']}.",
        f"  {'':{width}}" + "".join(f"{x:>10}" for x in names),
    ]
    for row in result["rows"]:
        if row["status"] != "timed":
            lines.append(f"  {row['name']:{width}}not timed: {row['reason']}")
            continue
        cells = [f"{row['milliseconds']:.3f}", f"{row['spread']:.1%}", number(row["kernel_milliseconds"], ".3f")]
        cells += [speed_up(result, row), f"{row['tops']:.0f}", number(row["memory"], ".2f")]
        cells += [f"{error:.4f}" for error in row["errors"].values()]
        notes = [f"ran as {row['ran_as']}"] if row["name"] == "auto" else []
        notes += [f"level with {', '.join(row['level_with'])}"] if row["level_with"] else []
        lines.append(f"  {row['name']:{width}}{''.join(f'{cell:>10}' for cell in cells)}  {'; '.join(notes)}".rstrip())
    return "\n".join(lines)


def chart(report: dict[str, Any]) -> str:
    """A panel of bars for each case, two abreast."""
    parts, top = [_text(10, 20, f"{report['card']}: speed-up of the whole call over torch", 'font-weight="bold"')], 44
    for first in range(0, len(report["results"]), 2):
        panels = [_panel(result) for result in report["results"][first : first + 2]]
        for column, (panel, _) in enumerate(panels):
            parts.append(f'<g transform="translate({10 + column * PANEL_WIDTH} {top})">{panel}</g>')
        top += max(height for _, height in panels) + 30
    size = f'width="{2 * PANEL_WIDTH + 10}" height="{top}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _panel(result: dict[str, Any]) -> tuple[str, int]:
    rows = [row for row in result["rows"] if row.get("speed_up")]
    longest, parts = (
        max((row["speed_up"] for row in rows), default=1),
        [_text(0, 0, result["title"], 'font-weight="bold"')],
    )
    for line, row in enumerate(rows, 1):
        y, width = line * ROW_HEIGHT + 2, BAR_WIDTH * row["speed_up"] / longest
        parts.append(_text(LABEL_WIDTH - 6, y, row["name"], 'text-anchor="end"'))
        parts.append(
            f'<rect x="{LABEL_WIDTH}" y="{y - 11}" width="{width:.1f}" height="13" fill="{COLOURS[row["kind"]]}"/>'
        )
        parts.append(_text(LABEL_WIDTH + width + 5, y, speed_up(result, row)))
    return "".join(parts), len(rows) * ROW_HEIGHT


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
