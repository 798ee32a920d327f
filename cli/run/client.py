"""Queues a prompt on a ComfyUI server, follows it, cancels it, and fetches its files."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .connection import Connection, NotSent, Refused, Unavailable
from .workflow import RunError, Workflow

DEFAULT_SERVER = "http://127.0.0.1:8188"
DESKTOP_SERVER = "http://127.0.0.1:8000"
"""Where older versions of ComfyUI Desktop listen."""
OUTAGE_SECONDS = 30.0
"""How long the server may be out of reach during a run."""
CANCEL_SECONDS = 3.0
"""For each answer. Whoever cancels wants the command to end."""
STOP_SECONDS = 2.0
"""How long a cancelled prompt is watched."""
VALIDATION_SECONDS = 2.0
"""Between a prompt's arrival and its place in the queue."""


class TimedOut(RunError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"timed out: the workflow did not end within {seconds:g} seconds")


class Client(Connection):
    def __init__(self, server: str, headers: Iterable[str] = ()) -> None:
        super().__init__(server, headers)
        self._id = uuid.uuid4().hex

    @classmethod
    def find(cls, server: str, headers: Sequence[str]) -> Client:
        """An address that the user gave is never replaced, even if it equals the default."""
        for candidate in (DEFAULT_SERVER, DESKTOP_SERVER) if server is DEFAULT_SERVER else ():
            # Without the headers, because any program may have port 8000.
            probe = cls(candidate)
            try:
                with probe.silence_limit(CANCEL_SECONDS):
                    probe._queued("queue_running")
                return cls(candidate, headers)
            except RunError as error:
                if not isinstance(error, NotSent):
                    break
        return cls(server, headers)

    def queue(self, workflow: Workflow, options: Mapping[str, Any] | None = None, prompt_id: str | None = None) -> str:
        """`options` are further keys of the request's body. Returns the id that the server gave the prompt."""
        prompt_id = prompt_id or str(uuid.uuid4())
        body = {**(options or {}), "prompt": workflow, "client_id": self._id, "prompt_id": prompt_id}
        try:
            answer = self.ask("/prompt", body)
        except NotSent:
            raise
        except Unavailable as error:
            # Only the answer may have been lost, and a second request would then run the workflow twice.
            if self._has_arrived(prompt_id):
                return prompt_id
            raise RunError(f"{error}. The workflow was not seen in the queue, and was not sent again") from None
        if not isinstance(answer, dict) or not answer.keys() & {"prompt_id", "error", "node_errors"}:
            raise RunError(f"{self.url}/prompt neither took nor rejected the workflow. Is that a ComfyUI?")
        if "prompt_id" in answer and not answer.get("node_errors"):
            return str(answer["prompt_id"])
        # ComfyUI would go on with the outputs that are valid, and skip the others.
        if "prompt_id" in answer:
            self.cancel(answer["prompt_id"])
        raise RunError("ComfyUI rejected the workflow:\n  " + "\n  ".join(_causes(answer)))

    def cancel(self, prompt_id: str) -> None:
        """With any prompt that it has queued in turn, or queues while it is being stopped."""

        def attempt() -> list[str]:
            self.fetch("/queue", {"delete": [prompt_id, *self._own("queue_pending", but=prompt_id)]})
            # Older servers interrupt whatever is running, which may be someone else's.
            for running, client_id in self._queued("queue_running").items():
                if running == prompt_id or client_id == self._id:
                    self.fetch("/interrupt", {"prompt_id": running})
            return self._own("queue_running", "queue_pending")

        deadline = time.monotonic() + STOP_SECONDS
        with self.silence_limit(CANCEL_SECONDS):
            while (left := self.retry(attempt, CANCEL_SECONDS)) and time.monotonic() < deadline:
                time.sleep(STOP_SECONDS / 20)
        if set(left) - {prompt_id}:
            raise RunError("it queues itself again, and has not stopped yet")

    def follow(self, prompt_id: str, patience_seconds: float) -> dict[str, dict[str, Any]]:
        """The history of a prompt and of those that it queues in turn, as a meta batch does, up to a failure."""
        since = time.monotonic()
        entries: dict[str, dict[str, Any]] = {}
        following: str | None = prompt_id
        while following:
            entries[following] = self.wait(following, patience_seconds, since)
            if failure_of(entries[following]):
                break
            following = next((later for later in self._own_after(following) if later not in entries), None)
            if following and time.monotonic() >= since + patience_seconds:
                raise TimedOut(patience_seconds)
        return entries

    def wait(self, prompt_id: str, patience_seconds: float = math.inf, since: float | None = None) -> dict[str, Any]:
        """The prompt's entry in the history."""
        started = time.monotonic()
        deadline = (since or started) + patience_seconds

        def look() -> tuple[bool, dict[str, Any] | None]:
            with self.silence_limit(max(deadline - time.monotonic(), 1)):
                return self._find(prompt_id)

        while True:
            try:
                is_queued, entry = self.retry(look, OUTAGE_SECONDS, deadline)
            except Unavailable as error:
                if time.monotonic() >= deadline:
                    break
                raise RunError(f"lost the server during the run, which may still go on there: {error}") from None
            if entry:
                return entry
            if not is_queued:
                raise RunError("the workflow left the server's queue: it was cancelled there, or the server restarted")
            if time.monotonic() >= deadline:
                break
            # A short run is noticed soon, and a long one is seldom disturbed.
            time.sleep(min(0.25, 0.03 + (time.monotonic() - started) / 20))
        raise TimedOut(patience_seconds)

    def listen(self, on_event: Callable[[str, dict[str, Any]], None]) -> bool:
        """Follows progress in the background. That takes aiohttp, which ComfyUI brings; a run works without it."""
        try:
            import aiohttp
        except ImportError:
            return False
        connected = threading.Event()

        async def refuse_redirect(*_: object) -> None:
            # aiohttp would take the user's headers along to another host.
            raise aiohttp.ClientError

        async def follow() -> None:
            trace = aiohttp.TraceConfig()
            trace.on_request_redirect.append(refuse_redirect)
            with contextlib.suppress(aiohttp.ClientError, OSError, asyncio.TimeoutError):
                async with (
                    aiohttp.ClientSession(headers=self._address.headers, trace_configs=[trace]) as session,
                    session.ws_connect(self._address.of(f"/ws?clientId={self._id}")) as socket,
                ):
                    connected.set()
                    async for message in socket:
                        if message.type == aiohttp.WSMsgType.TEXT:
                            on_event(*map(message.json().get, ("type", "data")))
            connected.set()

        threading.Thread(target=asyncio.run, args=[follow()], daemon=True).start()
        connected.wait(3)
        return True

    def _queued(self, *parts: str) -> dict[str, str | None]:
        """By each prompt's id, that of its client."""
        queue = self.ask("/queue")
        try:
            return {item[1]: _client_of(item) for part in parts for item in queue[part]}
        except (LookupError, TypeError):
            raise Unavailable(f"{self.url}/queue did not answer with a queue. Is that a ComfyUI?") from None

    def _own(self, *parts: str, but: str = "") -> list[str]:
        return [key for key, client_id in self._queued(*parts).items() if client_id == self._id and key != but]

    def _own_after(self, prompt_id: str) -> list[str]:
        """This client's prompts that have ended since that one did, and then those that are still queued."""
        queued = self.retry(lambda: self._own("queue_running", "queue_pending", but=prompt_id), OUTAGE_SECONDS)
        # Each entry holds a whole workflow, so no more are fetched than it takes to get back to that prompt.
        recent: dict[str, Any] = {}
        count = 0
        # A proxy may pass on only the history of a single prompt.
        with contextlib.suppress(Refused):
            while prompt_id not in recent and len(recent) == count:
                count = 4 * count + 1
                recent = self.get(f"/history?max_items={count}", OUTAGE_SECONDS)
        later = itertools.dropwhile(lambda key: key != prompt_id, recent)
        return [key for key in later if _client_of(recent[key].get("prompt")) == self._id] + queued

    def _find(self, prompt_id: str) -> tuple[bool, dict[str, Any] | None]:
        """Whether the prompt is queued, and its entry in the history. In this order, its end cannot slip between."""
        is_queued = prompt_id in self._queued("queue_running", "queue_pending")
        return is_queued, self.ask(f"/history/{prompt_id}").get(prompt_id)

    def _has_arrived(self, prompt_id: str) -> bool:
        with contextlib.suppress(RunError):
            for pause in (0, VALIDATION_SECONDS):
                time.sleep(pause)
                if any(self.retry(lambda: self._find(prompt_id))):
                    return True
        return False


def _client_of(queued: object) -> str | None:
    match queued:
        case [_, _, _, {"client_id": str(client_id)}, *_]:
            return client_id
    return None


def _causes(rejection: dict[str, Any]) -> list[str]:
    of_nodes = [
        f"node {node_id} ({node.get('class_type')}): {error['message']}: {error.get('details')}"
        for node_id, node in (rejection.get("node_errors") or {}).items()
        for error in node["errors"]
    ]
    general = rejection.get("error")
    if isinstance(general, dict):
        general = f"{general.get('message')} {general.get('details') or ''}"
    return of_nodes or [str(general).strip()]


def failure_of(entry: dict[str, Any]) -> str | None:
    """`entry` is a prompt's, in the history."""
    status = entry.get("status") or {}
    for event, details in status.get("messages", ()):
        if event == "execution_error":
            return f"node {details['node_id']} ({details['node_type']}) failed: {details['exception_message'].strip()}"
        if event == "execution_interrupted":
            return f"the run was interrupted on the server, at node {details['node_id']}"
    if status.get("status_str") == "error":
        return "the run failed on the server, which gave no cause: see its log"
    return None
