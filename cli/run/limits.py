"""How large a workflow may be. ComfyUI's templates reach 0.5 MB, 211 nodes, 2 levels of subgraph and 10 of JSON."""

from __future__ import annotations

import json
from typing import Any

from .workflow import RunError

MAX_BYTES = 64 << 20
MAX_VALUES = 1_000_000
MAX_NODES = 10_000
MAX_JSON_DEPTH = 100
MAX_SUBGRAPH_DEPTH = 20
MAX_SUBGRAPH_INPUTS = 1_000


class Budget:
    """Counts what is read or expanded, before the memory and the time are spent."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bytes = self._values = self._nodes = 0

    def spend(self, size: int = 0, values: int = 0, nodes: int = 0) -> None:
        self._bytes += size
        self._values += values
        self._nodes += nodes
        if self._bytes > MAX_BYTES:
            raise self.refusal(f"{MAX_BYTES >> 20} MB")
        if self._values > MAX_VALUES:
            raise self.refusal(f"{MAX_VALUES:,} values")
        if self._nodes > MAX_NODES:
            raise self.refusal(f"{MAX_NODES:,} nodes")

    def parse(self, text: str | bytes) -> Any:
        """As json.loads, which works out UTF-8, UTF-16 and a byte-order mark from bytes by itself."""
        self.spend(len(text), count_values(text))
        too_deep = self.refusal(f"{MAX_JSON_DEPTH} levels of JSON")
        try:
            parsed = json.loads(text)
        except RecursionError:
            raise too_deep from None
        level = [parsed]
        for _ in range(MAX_JSON_DEPTH):
            containers = (part for part in level if isinstance(part, dict | list))
            level = [item for part in containers for item in (part.values() if isinstance(part, dict) else part)]
        if level:
            raise too_deep
        return parsed

    def refusal(self, limit: str) -> RunError:
        return RunError(f"{self._name} is past the limit of {limit}")


def count_values(text: str | bytes) -> int:
    """At most this many, for each value in JSON follows one of these signs."""
    return sum(map(text.count, ",[{")) if isinstance(text, str) else sum(map(text.count, b",[{"))
