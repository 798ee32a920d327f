"""The kernels that are timed. No peer is a dependency: each takes part only where it can be imported."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ...kernels import attention, attention_varlen
from ...kernels.backends.eager import flash3
from ...kernels.call.validate import Options
from ...kernels.cards import card_of
from ...standin.finder import is_stand_in
from .cases import Case

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes and gives (batch, heads, tokens, head_dim) views."""
MODES: dict[str, dict[str, Any]] = {
    "auto": {"mode": "auto"},
    **{mode: {"mode": mode, "strict": True} for mode in ("dense", "sage2", "sage2++", "int8")},
    "sla-plain": {"mode": "sla", "strict": True, "skipped": "drop", "regroup": False},
    "sla-summarize": {"mode": "sla", "strict": True, "skipped": "summarize", "regroup": False},
    "sla": {"mode": "sla", "strict": True, "skipped": "summarize", "regroup": True},
}


@dataclass(frozen=True)
class Contender:
    name: str
    attend: Attend
    kind: str
    """`torch`, `ours`, `peer` or `sparse peer`."""
    sparse: Options | None = None
    """Those of our sparse call."""


def contenders(case: Case, device: torch.device, modes: list[str], sparsity: float, peers: bool) -> list[Contender]:
    starts = torch.tensor([0, *itertools.accumulate(case.lengths)], dtype=torch.int32, device=device)
    found = list(_torch(case, device, starts))
    can_skip = not (case.causal or case.lengths) and case.queries == case.keys
    found += [peer for peer in _peers(case, sparsity, starts) if can_skip or peer.kind == "peer"] if peers else []
    for name in modes:
        options: dict[str, Any] = MODES[name] | {"causal": case.causal}
        if case.lengths and options["mode"] != "sla":
            found.append(Contender(name, _packed(attention_varlen, starts, starts, **options), "ours"))
        elif options["mode"] != "sla":
            found.append(ours(name, **options))
        elif can_skip:
            found.append(ours(name, sparsity=sparsity, **options))
    return found


def ours(name: str, **options: Any) -> Contender:
    """`options` are those of `attention()`."""
    sparse = Options(**options) if options["mode"] == "sla" else None
    return Contender(name, functools.partial(attention, **options), "ours", sparse)


def kitchen_sparse(name: str, **options: float) -> Iterator[Contender]:
    """comfy-kitchen's `sol_attn` with these options, or nothing where it cannot be imported."""
    if sol := _find("comfy_kitchen", "sol_attn"):

        def attend(*qkv: Tensor) -> Tensor:
            return sol(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)

        yield Contender(name, attend, "sparse peer")


def first_line(error: Exception) -> str:
    """Why a contender refused a call."""
    return (str(error).strip().splitlines() or [repr(error)])[0]


def _packed(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Attend:
    """For a function of (total tokens, heads, head_dim)."""
    return lambda *qkv: function(*(x[0].transpose(0, 1) for x in qkv), *arguments, **options).transpose(0, 1)[None]


def _torch(case: Case, device: torch.device, starts: Tensor) -> Iterator[Contender]:
    is_default: dict[SDPBackend, bool] = {}

    def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Naming the kernel takes the host longer than a small call takes the card, so it is named only if need be.
        if backend not in is_default:
            is_default[backend] = (
                not case.lengths and torch._fused_sdp_choice(q, k, v, is_causal=case.causal) == backend.value
            )
        with contextlib.nullcontext() if is_default[backend] else sdpa_kernel(backend):
            if not case.lengths:
                return scaled_dot_product_attention(q, k, v, is_causal=case.causal)
            sequences = zip(*(x.split(list(case.lengths), 2) for x in (q, k, v)), strict=True)
            return torch.cat([scaled_dot_product_attention(q, k, v, is_causal=case.causal) for q, k, v in sequences], 2)

    if device.type != "cuda":
        yield Contender("torch", functools.partial(sdpa, SDPBackend.FLASH_ATTENTION), "torch")
        return
    yield Contender("cuDNN", functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION), "torch")
    yield Contender("FlashAttention-2", functools.partial(sdpa, SDPBackend.FLASH_ATTENTION), "torch")
    if case.lengths:
        sizes = (starts, starts, max(case.lengths), max(case.lengths))

        def flash(*qkv: Tensor) -> Tensor:
            return torch.ops.aten._flash_attention_forward(*qkv, *sizes, 0.0, case.causal, False)[0]

        def cudnn(*qkv: Tensor) -> Tensor:
            return torch.ops.aten._cudnn_attention_forward(*qkv, None, *sizes, False, 0.0, case.causal, False)[0]

        yield Contender("cuDNN, packed", _packed(cudnn), "torch")
        yield Contender("FlashAttention-2, packed", _packed(flash), "torch")


def _find(module: str, name: str) -> Any:
    try:
        found = importlib.import_module(module)
        return None if is_stand_in(found) else getattr(found, name)
    except Exception:  # A peer built for another torch fails in many ways.
        return None


def _cast_to_fp8(attend: Attend, *qkv: Tensor) -> Tensor:
    """A plain cast, which is timed with the call, as our own quantisation is."""
    return attend(*(x.to(torch.float8_e4m3fn) for x in qkv))


def _peers(case: Case, sparsity: float, starts: Tensor) -> Iterator[Contender]:
    if case.lengths:
        if sage := _find("sageattention", "sageattn_varlen"):
            longest = max(case.lengths)
            yield Contender(
                "SageAttention", _packed(sage, starts, starts, longest, longest, is_causal=case.causal), "peer"
            )
        return
    if sage := _find("sageattention", "sageattn"):
        yield Contender("SageAttention", functools.partial(sage, is_causal=case.causal), "peer")
    # With fewer queries than keys, its causal mask is another one.
    if flash3.interface_for(card_of(starts.device)) and (not case.causal or case.queries == case.keys):
        exact = functools.partial(flash3.attend, scale=None, causal=case.causal)
        yield Contender("FlashAttention-3", exact, "peer")
        yield Contender("FlashAttention-3 FP8", functools.partial(_cast_to_fp8, exact), "peer")
    if not case.causal and (int8 := _find("comfy_kitchen", "int8_attention")):
        yield Contender("comfy-kitchen INT8", int8, "peer")
    yield from kitchen_sparse("comfy-kitchen sparse", topk_ratio=1 - sparsity)
    yield from kitchen_sparse("comfy-kitchen grouped", topk_ratio=1 - sparsity, key_order_from=0)
    modules = {
        "SLA": ("sparse_linear_attention", "SparseLinearAttention"),
        "SageSLA": ("SageSLA", "SageSparseLinearAttention"),
    }
    for name, place in modules.items():
        if kind := _find(*place):
            module = kind(case.head_dim, 1 - sparsity + 1e-6, use_bf16=case.dtype == "bf16")
            yield Contender(name, module.requires_grad_(False).to(starts.device), "sparse peer")
