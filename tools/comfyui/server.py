"""A real ComfyUI on loopback, with all its files in a folder of its own."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .pinned import find_comfyui

PATIENCE_SECONDS = 600


class WorkflowError(RuntimeError):
    """ComfyUI refused a workflow, failed while running it, or stopped."""


class ComfyUI:
    def __init__(
        self, base: Path, backend: str | None = None, flags: Sequence[str] = (), front_end: bool = False
    ) -> None:
        """`base` holds custom_nodes, models and output. `backend` forces one of the library's back ends."""
        self.base, self.log = base, base / "comfyui.log"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        (no_front_end := base / "front-end").mkdir(exist_ok=True)
        self._command = [
            *(sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"),
            *("--base-directory", str(base), "--database-url", "sqlite:///:memory:"),
            *(() if front_end else ("--front-end-root", str(no_front_end))),
            *flags,
            *(() if torch.cuda.is_available() else ("--cpu",)),
        ]
        self._environment = os.environ | {"ATTENTION_PATCH_BACKEND": backend or ""}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __enter__(self) -> ComfyUI:
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                self._command, cwd=find_comfyui(), env=self._environment, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            self._wait_for(self._answers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def get(self, path: str) -> Any:
        return json.loads(self.fetch(path))

    def fetch(self, path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with self._opener.open(request, timeout=PATIENCE_SECONDS) as response:
            return bytes(response.read())

    def run(self, workflow: dict[str, Any]) -> dict[str, Any]:
        """Posts a workflow in API form, and returns its outputs by node."""
        try:
            prompt_id = json.loads(self.fetch("/prompt", {"prompt": workflow}))["prompt_id"]
        except urllib.error.HTTPError as error:
            raise WorkflowError(error.read().decode()) from None
        entry = self._wait_for(lambda: self.get(f"/history/{prompt_id}"))[prompt_id]
        for event, details in entry["status"]["messages"]:
            if event == "execution_error":
                raise WorkflowError(f"{details['node_type']}: {details['exception_message']}")
        return dict(entry["outputs"])

    def _answers(self) -> bool:
        try:
            return bool(self.fetch("/queue"))
        except OSError:
            return False

    def _wait_for(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            if result := condition():
                return result
            time.sleep(0.2)
        raise WorkflowError(f"ComfyUI stopped or hung. Its log ends:\n{self.log.read_text(errors='replace')[-3000:]}")
