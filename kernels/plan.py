"""Decides what a call runs on. Pure: it reads shapes, never values, and touches no device."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .call import TILE, Call
from .cards import Card

BACKENDS = ("wgmma", "mma", "triton", "reference")
MAX_SPARSE_KEYS = 49_152 * TILE
"""The router ranks one query block's key tiles in shared memory."""


@dataclass(frozen=True)
class Plan:
    mode: str
    backend: str | None = None
    """None means exact attention on torch's own kernels."""
    reason: str | None = None
    """How and why the plan differs from what was requested."""


@dataclass(frozen=True)
class Refusal:
    """No kernel can serve the call."""

    reason: str


def plan(call: Call, card: Card, forced_backend: str | None = None) -> Plan | Refusal:
    if call.mode == "dense" or call.is_empty:
        return Plan("dense", "reference" if forced_backend == "reference" else None)
    mode = "sage2" if call.mode == "auto" else call.mode
    backend = forced_backend or card.architecture.backend
    if backend is None:
        return Refusal(f"this release has no {call.mode.replace('auto', 'quantised')} kernel for {_named(card)}")
    if reason := _backend_limit(call, card, backend) or _call_limit(call):
        return Refusal(reason)
    insisted = forced_backend or (call.strict and call.mode != "auto")
    if not insisted and not _beats_dense(call):
        return Plan("dense", reason="exact attention is as fast at this size")
    if mode == "sla" and call.regroup and call.kept_tiles < call.key_tiles:
        if call.strict:
            return Refusal("this release cannot regroup tokens; turn regroup off")
        return Plan(mode, backend, "this release cannot regroup tokens, so they kept their order")
    return Plan(mode, backend)


def _named(card: Card) -> str:
    return card.name if card.family == "none" else f"{card.name} ({card.family})"


def _backend_limit(call: Call, card: Card, backend: str) -> str | None:
    if backend == "reference":
        return None
    if backend != "wgmma":
        return f"this release has no {backend} back end"
    if card.architecture.backend != backend:
        return f"the wgmma back end needs a Hopper card, not {_named(card)}"
    if call.mode == "int8":
        return "this release has no int8 kernel"
    if call.q.dtype not in (torch.float16, torch.bfloat16):
        return f"the kernel takes float16 and bfloat16, not dtype {call.q.dtype}"
    if call.q.shape[3] not in (64, 128):
        return f"the kernel takes head_dim 64 and 128, not {call.q.shape[3]}"
    if call.mode == "sla" and call.k.shape[2] > MAX_SPARSE_KEYS:
        return f"the sparse kernel takes at most {MAX_SPARSE_KEYS:,} keys"
    return None


def _call_limit(call: Call) -> str | None:
    sparse = call.mode == "sla"
    features = {
        "causal": call.causal,
        "mask": call.mask is not None,
        "block_mask": call.block_mask is not None,
        "return_lse": call.return_lse,
        "keep": sparse and bool(call.keep),
        f"block_size other than ({TILE}, {TILE})": sparse and call.block_size != (TILE, TILE),
        "v with another head_dim than q": call.v.shape[3] != call.q.shape[3],
        "inputs that need gradients": torch.is_grad_enabled()
        and any(x.requires_grad for x in (call.q, call.k, call.v)),
    }
    unsupported = [name for name, used in features.items() if used]
    return f"the quantised kernels do not take {' or '.join(unsupported)}" if unsupported else None


def _beats_dense(call: Call) -> bool:
    """Compares estimated microseconds on an H100, fitted to `python -m benchmarks.kernels --suite crossover`."""
    batch, heads, queries, head_dim = call.q.shape
    key_heads, keys = call.k.shape[1:3]
    operations = 4 * batch * heads * queries * keys * head_dim
    share = (call.kept_tiles + call.summary_tiles) / call.key_tiles
    dense = operations / 650e6
    ours = 60 + operations * share / 1000e6 + batch * head_dim * (10 * key_heads * keys + 4 * heads * queries) / 2.4e6
    return ours < dense
