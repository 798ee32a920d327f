"""What the runs gave, as text and as JSON."""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass, field
from typing import Any

from .connection import Connection
from .workflow import RunError

FORMAT_VERSION = 1


@dataclass
class Result:
    """Of one run. It is filled as the run goes, so that a failure keeps what came before it."""

    prompt_id: str
    seeds: dict[str, int]
    """Those that `--count` chose, by NODE.INPUT."""
    files: list[str] = field(default_factory=list)
    reports: dict[str, Any] = field(default_factory=dict)
    comparisons: dict[str, Any] = field(default_factory=dict)
    sweeps: dict[str, Any] = field(default_factory=dict)

    def read_reports(self, outputs: dict[str, Any], connection: Connection) -> None:
        def shown(name: str) -> dict[str, Any]:
            return {node_id: output[name][0] for node_id, output in outputs.items() if name in output}

        self.reports = shown("attention_report") or self._from_status_route(connection)
        self.sweeps = shown("attention_sweep")
        for node_id, facts in shown("attention_comparison").items():
            self.comparisons[node_id] = facts | {"table": outputs[node_id]["text"][1]}

    def _from_status_route(self, connection: Connection) -> dict[str, Any]:
        # A server without the pack has no such route, and the outputs are safe by now.
        with contextlib.suppress(RunError):
            latest = connection.get("/attention_patch/status").get("reports", {})
            return {key: found["report"] for key, found in latest.items() if found["prompt_id"] == self.prompt_id}
        return {}

    def report_lines(self) -> list[str]:
        lines = []
        for node_id, report in self.reports.items():
            if report.get("summary"):
                lines.append(report["summary"])
            warnings = [report["not_finite"]["advice"]] if report["not_finite"] else []
            lines.append(f"Node {node_id}, on {report['card']['name']}:")
            lines += [f"  {line}" for line in report["lines"]]
            lines += [f"  Warning: {warning}" for warning in warnings + report["warnings"]]
        for comparison in self.comparisons.values():
            lines += [comparison["table"], comparison["recommended"]["text"]]
        for sweep in self.sweeps.values():
            for row in sweep["rows"]:
                problems = [row["error"]["message"]] if row["error"] else row["warnings"]
                lines += [f"{row['label']}: {problem}" for problem in problems]
            lines.append(sweep["table"] or "The sweep did not finish.")
        return lines or ["No Attention Patch ran: there is none, or ComfyUI had the samples in its cache."]


def as_json(results: list[Result], uploads: dict[str, str], error: str | None) -> dict[str, Any]:
    facts: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if error:
        facts["error"] = error
    if runs := [asdict(result) for result in results]:
        facts |= {key: runs[-1][key] for key in ("prompt_id", "reports", "comparisons", "sweeps")}
        facts |= {"files": [file for result in results for file in result.files], "uploads": uploads, "runs": runs}
    return facts
