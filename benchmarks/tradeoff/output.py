"""The results as one table, and as a chart, which needs matplotlib. Both need only the JSON."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

SPEED_TICKS = (0.1, 0.2, 0.5, 1, 2, 3, 5, 7, 10, 15, 20)
ERROR_TICKS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
MARKERS = "osD^vP"
LABEL_GAP = 0.12
"""The least distance between labelled points, as a share of their speed or their quality."""


class Measure(NamedTuple):
    title: str
    unit: str
    rows: dict[str, dict[str, Any]]
    is_error: bool = True


def table(results: dict[str, Any]) -> str:
    columns = [("x cuDNN", _speeds(results), ".2f")]
    for name, recording in results["errors"].items():
        columns.append((name, _values(recording["rows"], "mean"), ".4f"))
        columns.append(("worst head", _values(recording["rows"], "worst"), ".4f"))
    if results["psnr"]:
        columns.append(("PSNR", _values(results["psnr"]["rows"], "mean"), ".1f"))
    width = max(len(title) for title, _, _ in columns) + 3
    lines = [f"{'':34}" + "".join(title.rjust(width) for title, _, _ in columns)]
    for curve in results["curves"].values():
        for name in curve:
            cells = (format(values[name], form) if name in values else "-" for _, values, form in columns)
            lines.append(f"{name:34}" + "".join(cell.rjust(width) for cell in cells))
    return "\n".join(lines)


def can_chart(results: dict[str, Any]) -> bool:
    return bool(_speeds(results) and _measures(results))


def chart(results: dict[str, Any], path: Path) -> None:
    """A panel for each measure of quality, against the same speeds."""
    from matplotlib.figure import Figure

    speeds = _speeds(results)
    measures = _measures(results)
    figure = Figure((max(8, 4.4 * len(measures)), 4.6), dpi=100, layout="constrained")
    handles = {}
    for panel, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
        means = _values(measure.rows, "mean")
        for index, (label, curve) in enumerate(results["curves"].items()):
            names = sorted(means.keys() & speeds.keys() & set(curve), key=speeds.__getitem__)
            if names:
                points = {name.removeprefix(label).strip(): (speeds[name], means[name]) for name in names}
                handles[label] = _draw_curve(panel, points, index)
        panel.set(title=measure.title, ylabel=measure.unit, xlabel="speed of the whole call, times cuDNN's")
        panel.set(xscale="log", yscale="log" if measure.is_error else "linear")
        panel.margins(0.12, 0.08)
        _set_ticks(panel.xaxis, SPEED_TICKS, panel.get_xlim())
        if measure.is_error:
            _set_ticks(panel.yaxis, ERROR_TICKS, panel.get_ylim())
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    case = results["speed"]["case"]
    shape = tuple(case[key] for key in ("batch", "heads", "queries", "head_dim"))
    figure.suptitle(f"{results['speed']['card']}, timed at {shape}. Our points are labelled with their sparsity.")
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def _set_ticks(axis: Any, ticks: tuple[float, ...], limits: tuple[float, float]) -> None:
    shown = [tick for tick in ticks if limits[0] <= tick <= limits[1]]
    axis.set_ticks(shown, [f"{tick:g}" for tick in shown])


def _draw_curve(panel: Any, points: dict[str, tuple[float, float]], index: int) -> Any:
    colour = f"C{index}"
    marker = MARKERS[index % len(MARKERS)]
    (line,) = panel.plot(*zip(*points.values(), strict=True), marker=marker, markersize=4, color=colour)
    labelled: tuple[float, float] | None = None
    for setting, point in points.items():
        # The labels of close points would cover each other.
        if labelled is None or max(abs(a / b - 1) for a, b in zip(point, labelled, strict=True)) > LABEL_GAP:
            panel.annotate(setting, point, (6, 0), textcoords="offset points", fontsize=8, color=colour, va="center")
            labelled = point
    return line


def _measures(results: dict[str, Any]) -> list[Measure]:
    found = [Measure(name, "relative error, mean over heads", x["rows"]) for name, x in results["errors"].items()]
    if results["psnr"]:
        found.append(Measure("small Wan", "PSNR against dense, dB", results["psnr"]["rows"], is_error=False))
    return found


def _speeds(results: dict[str, Any]) -> dict[str, float]:
    rows = results["speed"]["rows"] if results["speed"] else []
    return _values({row["name"]: row for row in rows}, "speed_up")


def _values(rows: dict[str, dict[str, Any]], key: str) -> dict[str, float]:
    return {name: row[key] for name, row in rows.items() if row.get(key) is not None}
