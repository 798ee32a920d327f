"""HTTP to a ComfyUI, with errors that say whether another try may help."""

from __future__ import annotations

import contextlib
import http.client
import io
import json
import math
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from .address import Address
from .workflow import RunError

T = TypeVar("T")

TIMEOUT_SECONDS = 120
"""A server that is loading a model can be slow to answer."""
RETRY_SECONDS = 5.0
FIRST_PAUSE_SECONDS = 0.25
TEMPORARY_STATUSES = {408, 429, 500, 502, 503, 504, *range(520, 531)}
"""Those from 520 on are Cloudflare's, which stands before many rented servers."""


class Unavailable(RunError):
    """The answer did not come, or not whole. The server may have acted on the request all the same."""


class NotSent(Unavailable):
    """The request did not reach the server."""


class Refused(RunError):
    """Another try would get the same answer."""

    def __init__(self, url: str, status: int, reason: str) -> None:
        login = "Check the login: --server http://USER:PASSWORD@HOST, or --header NAME:VALUE"
        super().__init__(f"{url} answered {status} {reason}. {login if status in (401, 403) else 'Is that a ComfyUI?'}")
        self.status = status
        self.reason = reason


class Form(NamedTuple):
    pieces: Iterable[bytes]
    size: int
    content_type: str


class Connection:
    def __init__(self, server: str, headers: Iterable[str] = ()) -> None:
        self._address = address = Address(server, headers)
        self.url = address.url
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if address.is_local else None), address
        )
        self._has_answered = False
        self._failing_since = math.inf
        self._timeout_seconds: float = TIMEOUT_SECONDS

    @contextlib.contextmanager
    def silence_limit(self, seconds: float) -> Iterator[None]:
        """Within the block, a request fails once the server has been silent for this long."""
        before = self._timeout_seconds
        self._timeout_seconds = min(before, seconds)
        try:
            yield
        finally:
            self._timeout_seconds = before

    def stream(self, path: str, body: object = None) -> Iterator[bytes]:
        """What `fetch` gives, in pieces."""
        with self._open(path, body) as response:
            try:
                while piece := response.read(1 << 20):
                    yield piece
            except (OSError, http.client.HTTPException) as error:
                raise Unavailable(f"the answer from {self.url} broke off: {error}") from None
            # http.client raises for a cut between chunks, but not for one before Content-Length is reached.
            if response.length:
                raise Unavailable(f"the answer from {self.url} broke off {response.length} bytes before its end")

    def fetch(self, path: str, body: object = None) -> bytes:
        """Posts `body`, if there is one: a Form as it is, and anything else as JSON."""
        return b"".join(self.stream(path, body))

    def ask(self, path: str, body: object = None) -> Any:
        try:
            return json.loads(self.fetch(path, body) or "{}")
        except (ValueError, RecursionError):
            raise Unavailable(
                f"{self.url}{path} did not answer with JSON. Is that a ComfyUI, or a login page?"
            ) from None

    def get(self, path: str, seconds: float | None = None) -> Any:
        """As `ask`, with `retry`."""
        return self.retry(lambda: self.ask(path), seconds)

    def retry(self, attempt: Callable[[], T], seconds: float | None = None, deadline: float = math.inf) -> T:
        """Repeats `attempt`, which must be safe to repeat, until the server has failed for `seconds` on end.

        After a call that gave up, its time counts too, so that a dead server is not waited for again for each file.
        """
        patience = RETRY_SECONDS if seconds is None else seconds
        pause = FIRST_PAUSE_SECONDS
        failing_since = self._failing_since
        self._failing_since = math.inf
        while True:
            try:
                return attempt()
            except Unavailable as error:
                now = time.monotonic()
                failing_since = min(failing_since, now)
                remaining = min(deadline, failing_since + patience) - now
                # A server that has never answered is more likely off than busy.
                is_off = isinstance(error, NotSent) and not self._has_answered
                if is_off or remaining <= 0:
                    self._failing_since = failing_since
                    raise
                time.sleep(min(pause, remaining))
                pause *= 2

    def _open(self, path: str, body: object) -> Any:
        try:
            response = self._opener.open(_request(self._address.of(path), body), timeout=self._timeout_seconds)
        except urllib.error.HTTPError as error:
            self._has_answered = True
            # A rejected prompt is explained in the body.
            if (path, error.code) == ("/prompt", 400):
                return error
            error.close()
            # The reason that came with it may quote an address, token and all.
            reason = http.client.responses.get(error.code, "")
            if error.code in TEMPORARY_STATUSES:
                raise Unavailable(f"{self.url}{path} answered {error.code} {reason}") from None
            raise Refused(self.url + path, error.code, reason) from None
        except (urllib.error.URLError, http.client.InvalidURL) as error:
            cause = getattr(error, "reason", error)
            advice = "" if self._has_answered else ". Start it, or give --server"
            raise NotSent(f"cannot reach ComfyUI at {self.url}: {cause}{advice}") from None
        except (OSError, http.client.HTTPException) as error:
            raise Unavailable(f"ComfyUI at {self.url} did not answer: {error}") from None
        self._has_answered = True
        return response


def _request(url: str, body: object) -> urllib.request.Request:
    if body is None:
        return urllib.request.Request(url)
    if not isinstance(body, Form):
        data = json.dumps(body).encode()
        # From a file object the body goes in blocks, so the timeout does not limit a slow upload as a whole.
        body = Form(io.BytesIO(data), len(data), "application/json")
    return urllib.request.Request(
        url, body.pieces, {"Content-Type": body.content_type, "Content-Length": str(body.size)}
    )
