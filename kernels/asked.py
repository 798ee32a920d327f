"""Whether SageAttention's functions may quantise. Some programs call them only because the stand-in can be found."""

from __future__ import annotations

from collections.abc import Callable

import torch

IF_ASKED = " if asked"
"""Ends a mode that a compiled graph settles each time it runs, because the answer changes between runs."""


class Asked:
    always = False
    by_host: Callable[[], bool] | None = None
    """Without a host that knows better, whoever calls has asked."""


def if_asked(mode: str) -> str:
    if Asked.always or Asked.by_host is None:
        return mode
    if torch.compiler.is_compiling():
        return mode + IF_ASKED
    return mode if Asked.by_host() else "dense"


def settled(mode: str) -> str:
    return if_asked(mode.removesuffix(IF_ASKED)) if mode.endswith(IF_ASKED) else mode
