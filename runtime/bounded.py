"""Keeps what is remembered by node, by prompt or by shape from growing for as long as a process runs."""

from __future__ import annotations

from typing import TypeVar

LIMIT = 64
Key = TypeVar("Key")
Value = TypeVar("Value")


def keep_latest(items: dict[Key, Value], key: Key, value: Value) -> None:
    """`items` stay in order, oldest first."""
    items.pop(key, None)
    items[key] = value
    while len(items) > LIMIT:
        del items[next(iter(items))]
