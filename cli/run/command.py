"""`attention-patch run`: posts a workflow to ComfyUI, saves its outputs and prints what attention ran."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import signal
import uuid
from collections.abc import Iterator
from typing import Any

from ..progress import note, printable, show_progress
from . import downloads, source
from .batch import Batch, Job
from .client import Client, TimedOut, failure_of
from .results import FORMAT_VERSION, Result, as_json
from .workflow import RunError, Workflow

MIN_SILENCE_SECONDS = 5
"""`--timeout` also bounds the wait for each answer, but not below this."""


def run(arguments: argparse.Namespace) -> int:
    command = _Command(arguments)
    code, error = 0, None
    try:
        with _terminating_as_interrupt():
            command.run()
    except (RunError, OSError) as failure:
        code, error = 1, str(failure)
    except KeyboardInterrupt as interrupt:
        # As a shell reports it.
        code, error = 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT), "interrupted"
    if error:
        note(error)
    if arguments.json and (error or not arguments.dry_run):
        print(json.dumps(as_json(command.results, command.uploads, error), indent=None if error else 2))
    return code


@contextlib.contextmanager
def _terminating_as_interrupt() -> Iterator[None]:
    """So that the command cancels its run and tidies up, as after Ctrl-C."""

    def interrupt(number: int, _frame: object) -> None:
        raise KeyboardInterrupt(number)

    with contextlib.ExitStack() as stack:
        # Only the main thread may set handlers. A signal that is ignored, as under nohup, stays so.
        with contextlib.suppress(ValueError):
            for number in signal.Signals:
                if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK") and signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, interrupt)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


class _Command:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._timeout: float = arguments.timeout or math.inf
        self.results: list[Result] = []
        self.uploads: dict[str, str] = {}

    def run(self) -> None:
        arguments = self._arguments
        given = source.read(arguments.workflow)
        client = Client.find(arguments.server, arguments.header)
        with client.silence_limit(max(self._timeout, MIN_SILENCE_SECONDS)):
            batch = Batch(given, arguments, client)
            self.uploads = batch.uploads
            if arguments.dry_run:
                prompt = next(iter(batch)).prompt
                facts = {"format_version": FORMAT_VERSION, "prompt": prompt, "uploads": self.uploads}
                print(json.dumps(facts if arguments.json else prompt, indent=2))
                return
            if not client.listen(lambda event, data: _show_progress(batch.workflow, event, data)):
                note("the progress bar needs aiohttp")
            # One at a time: the status route keeps only a node's latest report, and nothing stays queued on a failure.
            for job in batch:
                self._collect(client, self._execute(client, job))

    def _execute(self, client: Client, job: Job) -> dict[str, dict[str, Any]]:
        if self._arguments.count:
            chosen = "".join(f", {place}={seed}" for place, seed in job.seeds.items())
            self._print(f"Run {len(self.results) + 1} of {self._arguments.count}{chosen}")
        # Chosen here, so that the prompt can be cancelled even before the server's answer has come.
        prompt_id = str(uuid.uuid4())
        try:
            prompt_id = client.queue(job.prompt, job.options, prompt_id)
            self.results.append(Result(prompt_id, job.seeds))
            return client.follow(prompt_id, self._timeout)
        except (KeyboardInterrupt, TimedOut):
            _cancel(client, prompt_id)
            raise

    def _collect(self, client: Client, entries: dict[str, dict[str, Any]]) -> None:
        """Saves all that can be saved, even of a run that failed."""
        result = self.results[-1]
        result.prompt_id, entry = list(entries.items())[-1]
        shown = [pair for each in entries.values() for pair in (each.get("outputs") or {}).items() if pair[1]]
        problems = []
        for file in downloads.output_files(output for _, output in shown):
            try:
                result.files.append(str(downloads.save(client, file, self._arguments.output)))
            except RunError as error:
                problems.append(str(error))
            else:
                self._print(f"Saved {result.files[-1]}")
        if failure := failure_of(entry):
            raise RunError("\n  ".join([failure, *problems]))
        result.read_reports(dict(shown), client)
        self._print("\n".join(result.report_lines()))
        if problems:
            raise RunError("\n  ".join(problems))
        if not result.files:
            note("nothing was saved: the run ended well, but none of its nodes listed a file")

    def _print(self, text: str) -> None:
        if not self._arguments.json:
            print(printable(text), flush=True)


def _cancel(client: Client, prompt_id: str) -> None:
    try:
        client.cancel(prompt_id)
    except RunError as error:
        note(f"prompt {prompt_id} could not be cancelled, and may still run on the server: {error}")


def _show_progress(workflow: Workflow, event: str, data: dict[str, Any]) -> None:
    if event == "progress" and data.get("max"):
        node = workflow.get(str(data.get("node")), {})
        show_progress(node.get("class_type", "node"), data["value"], data["max"])
    elif event == "attention_patch.sweep" and data["sweep"]["progress"]:
        note(data["sweep"]["progress"])
