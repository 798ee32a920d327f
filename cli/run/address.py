"""`--server` and `--header`: where the server is, and the secrets that only it may see. No error here quotes them."""

from __future__ import annotations

import base64
import re
import urllib.parse
import urllib.request
from collections.abc import Iterable

from ... import __version__
from .workflow import RunError

USER_AGENT = f"attention-patch/{__version__}"
"""Some proxies turn urllib's own away."""
HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*:\s*([ -~]+)", re.ASCII)


class Address(urllib.request.BaseHandler):
    """As one of urllib's handlers, it sees each step of a redirect."""

    def __init__(self, server: str, headers: Iterable[str]) -> None:
        parts = _split(server.strip())
        self.is_local = parts.hostname in ("127.0.0.1", "localhost", "::1")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{_quoted(parts.path).rstrip('/')}"
        """Without the login and the query, so it may be printed."""
        self._query = _quoted(parts.query)
        self.headers = {"User-Agent": USER_AGENT}
        if parts.username is not None:
            login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self.headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        for number, header in enumerate(headers, 1):
            if not (match := HEADER.fullmatch(header.strip())):
                raise RunError(f"--header number {number}: write it as NAME:VALUE, on one line and in ASCII")
            self.headers[match[1].title()] = match[2]

    def of(self, path: str) -> str:
        """Rented servers often hand out an address that ends in ?token=..."""
        return self.url + path + (("&" if "?" in path else "?") + self._query if self._query else "")

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        is_own = urllib.parse.urlsplit(request.full_url)[:2] == urllib.parse.urlsplit(self.url)[:2]
        for name, value in (self.headers if is_own else {"User-Agent": USER_AGENT}).items():
            request.add_unredirected_header(name, value)
        return request

    https_request = http_request


def _split(server: str) -> urllib.parse.SplitResult:
    try:
        parts = urllib.parse.urlsplit(server if "://" in server else f"http://{server}")
        # After a bare / in a password, the user's name would be taken for the host.
        is_cut = ":" in parts.netloc and "@" in parts.path + parts.query + parts.fragment
        if (
            parts.scheme in ("http", "https")
            and (parts.hostname or "").encode("idna")
            and parts.port != 0
            and not is_cut
        ):
            return parts
    except ValueError:
        pass
    raise RunError(
        "--server: write it as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT."
        " In a password, write / ? # [ ] as %2F %3F %23 %5B %5D"
    )


def _quoted(text: str) -> str:
    """http.client would quote the whole address in its complaint about a space."""
    return urllib.parse.quote(text, safe="%/=&+@:,;", errors="surrogateescape")
