"""A real ComfyUI on loopback, with all its files in a folder of its own."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from attention_patch.cli.run.client import Client, failure_of
from attention_patch.cli.run.workflow import RunError, Workflow

from .pinned import find_comfyui

PATIENCE_SECONDS = 600


class ComfyUI(Client):
    """The client of `attention-patch run`, with a server that lives as long as the `with` block."""

    def __init__(
        self,
        base: Path,
        backend: str | None = None,
        flags: Sequence[str] = (),
        front_end: bool | Path = False,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`base` holds custom_nodes, models and output. `backend` forces one of the library's back ends.

        `front_end` is True for the one that ComfyUI pins, or the folder of another.
        """
        self.base, self.log = base, base / "comfyui.log"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        super().__init__(f"127.0.0.1:{port}")
        (no_front_end := base / "front-end").mkdir(exist_ok=True)
        self._command = [
            *(sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"),
            *("--base-directory", str(base), "--database-url", "sqlite:///:memory:"),
            *(() if front_end is True else ("--front-end-root", str(front_end or no_front_end))),
            *flags,
            *(() if torch.cuda.is_available() else ("--cpu",)),
        ]
        # The developer's own default mode would patch the runs that are meant to be plain.
        ours = {"ATTENTION_PATCH_BACKEND": backend or "", "ATTENTION_PATCH_DEFAULT": ""}
        self._environment = {**os.environ, **ours, **(environment or {})}

    def __enter__(self) -> ComfyUI:
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                self._command, cwd=find_comfyui(), env=self._environment, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            self._wait_until_it_answers()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def run(self, workflow: Workflow) -> dict[str, Any]:
        """Posts a workflow in API form, and returns its outputs by node."""
        prompt_id = self.queue(workflow)
        try:
            entry = self.wait(prompt_id, PATIENCE_SECONDS)
        except RunError as error:
            raise self._stopped_or_hung() from error
        if failure := failure_of(entry):
            raise RunError(failure)
        return dict(entry["outputs"])

    def _wait_until_it_answers(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(RunError):
                self.ask("/queue")
                return
            time.sleep(0.2)
        raise self._stopped_or_hung()

    def _stopped_or_hung(self) -> RunError:
        return RunError(f"ComfyUI stopped or hung. Its log ends:\n{self.log.read_text(errors='replace')[-3000:]}")
