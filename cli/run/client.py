"""Talks to a ComfyUI server."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import math
import shutil
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .workflow import RunError, Workflow

TIMEOUT_SECONDS = 120
"""A server that is loading a model can be slow to answer."""


class Client:
    def __init__(self, address: str) -> None:
        self.url, self._id = (address if "://" in address else f"http://{address}").rstrip("/"), uuid.uuid4().hex
        try:
            parts = urllib.parse.urlsplit(self.url)
            _ = parts.port
        except ValueError as error:
            raise RunError(f"--server {address}: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise RunError(f"--server {address}: write it as http://HOST:PORT")
        is_local = parts.hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))

    @contextlib.contextmanager
    def _open(self, path: str, body: object = None) -> Iterator[Any]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            response = self._opener.open(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            # A rejected prompt is explained in the body.
            if (path, error.code) != ("/prompt", 400):
                raise RunError(f"{self.url}{path} answered {error.code} {error.reason}. Is that a ComfyUI?") from None
            response = error
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise RunError(f"cannot reach ComfyUI at {self.url}: {cause}. Start it, or give --server") from None
        with response:
            yield response

    def fetch(self, path: str, body: object = None) -> bytes:
        """Posts `body` as JSON, if there is one."""
        with self._open(path, body) as response:
            return bytes(response.read())

    def ask(self, path: str, body: object = None) -> Any:
        try:
            return json.loads(self.fetch(path, body) or "{}")
        except (ValueError, OSError, http.client.HTTPException):
            raise RunError(f"{self.url}{path} did not answer with JSON. Is that a ComfyUI?") from None

    def inputs_of(self, class_type: str) -> dict[str, Any]:
        known = self.ask(f"/object_info/{urllib.parse.quote(class_type, safe='')}")
        if class_type not in known:
            raise RunError(f"the server has no node {class_type}")
        return known[class_type]["input"].get("required", {}) | known[class_type]["input"].get("optional", {})

    def queue(self, workflow: Workflow) -> str:
        answer = self.ask("/prompt", {"prompt": workflow, "client_id": self._id})
        if "prompt_id" in answer and not answer.get("node_errors"):
            return str(answer["prompt_id"])
        # ComfyUI would go on with the outputs that are valid, and skip the others.
        if "prompt_id" in answer:
            self.cancel(answer["prompt_id"])
        causes = [
            f"node {node_id} ({node.get('class_type')}): {error['message']}: {error.get('details')}"
            for node_id, node in (answer.get("node_errors") or {}).items()
            for error in node["errors"]
        ]
        general = answer.get("error")
        general = f"{general.get('message')} {general.get('details') or ''}" if isinstance(general, dict) else general
        raise RunError("ComfyUI rejected the workflow:\n  " + "\n  ".join(causes or [str(general).strip()]))

    def cancel(self, prompt_id: str) -> None:
        self.ask("/queue", {"delete": [prompt_id]})
        # Older servers interrupt whatever is running, which may be someone else's.
        if any(item[1] == prompt_id for item in self.ask("/queue")["queue_running"]):
            self.ask("/interrupt", {"prompt_id": prompt_id})

    def wait(self, prompt_id: str, patience_seconds: float = math.inf) -> dict[str, Any]:
        """The prompt's entry in the history."""
        started = time.monotonic()
        while (waited := time.monotonic() - started) < patience_seconds:
            queue = self.ask("/queue")
            if entry := self.ask(f"/history/{prompt_id}").get(prompt_id):
                return dict(entry)
            if all(item[1] != prompt_id for item in queue["queue_running"] + queue["queue_pending"]):
                raise RunError("the workflow left the server's queue without running: it was cancelled there")
            # A short run is noticed soon, and a long one is seldom disturbed.
            time.sleep(min(0.25, 0.03 + waited / 20))
        raise RunError(f"the workflow did not end within {patience_seconds:g} seconds")

    def download(self, file: dict[str, str], target: Path) -> None:
        query = urllib.parse.urlencode({key: file.get(key, "") for key in ("filename", "subfolder", "type")})
        with self._open(f"/view?{query}") as response, target.open("xb") as copy:
            shutil.copyfileobj(response, copy)

    def listen(self, on_event: Callable[[str, dict[str, Any]], None]) -> bool:
        """Follows progress in the background. That takes aiohttp, which ComfyUI brings; a run works without it."""
        try:
            import aiohttp
        except ImportError:
            return False
        connected = threading.Event()

        async def follow() -> None:
            with contextlib.suppress(aiohttp.ClientError, OSError, asyncio.TimeoutError):
                async with (
                    aiohttp.ClientSession() as session,
                    session.ws_connect(f"{self.url}/ws?clientId={self._id}") as socket,
                ):
                    connected.set()
                    async for message in socket:
                        if message.type == aiohttp.WSMsgType.TEXT:
                            on_event(*map(message.json().get, ("type", "data")))
            connected.set()

        threading.Thread(target=asyncio.run, args=[follow()], daemon=True).start()
        return connected.wait(10)


def raise_if_failed(entry: dict[str, Any]) -> None:
    """`entry` is a prompt's, in the history."""
    for event, details in entry["status"]["messages"]:
        if event == "execution_error":
            raise RunError(
                f"node {details['node_id']} ({details['node_type']}) failed: {details['exception_message'].strip()}"
            )
        if event == "execution_interrupted":
            raise RunError(f"the run was interrupted on the server, at node {details['node_id']}")
