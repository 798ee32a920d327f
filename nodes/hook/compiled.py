"""The hook as one torch operator, so that a compiled model holds it without a graph break.

The graph knows nothing of the settings, the step or the block. The operator reads them when it runs, and then takes the
same way as a call outside a graph, so one graph serves them all and the report counts every call.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from ...kernels.call.spec import needs_gradients
from ...kernels.custom_ops import NAMESPACE
from ...runtime.model_pass import current
from .call import HookCall, Keywords
from .hooked_pass import Block, HookedPass
from .host import MODELS_CHOICE, Attention

Constants = tuple[tuple[str, Any], ...]

PASSED_APART = ("mask", "scale", "skip_reshape", "skip_output_reshape", "transformer_options", MODELS_CHOICE)
CONSTANT_TYPES = (bool, int, float, str, torch.dtype, type(None))
# A CUDA graph would replay the first step's kernels. An older torch has no such tag, and is kept off by the CPU tensor.
_TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}

_call_sites: list[tuple[Attention, Attention | None, Constants]] = []
"""What an operator's arguments cannot hold: the host's function, the model's choice and the other keywords."""
_lock = threading.Lock()


def can_trace(q: Tensor, k: Tensor, v: Tensor, keywords: Keywords) -> bool:
    """Otherwise the graph breaks at the call, which then runs as usual."""
    return (
        isinstance(current.model_pass, HookedPass)
        and q.ndim == (4 if keywords.get("skip_reshape") else 3)
        and not needs_gradients(q, k, v, keywords.get("mask"))
        and all(isinstance(value, CONSTANT_TYPES) for _, value in _other_keywords(keywords))
    )


def trace(func: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int, keywords: Keywords) -> Tensor:
    model_pass = current.model_pass
    assert isinstance(model_pass, HookedPass)
    site = _call_site(func, keywords.get(MODELS_CHOICE), _other_keywords(keywords))
    block = model_pass.block.number_tensor
    out = _attention(q, k, v, keywords.get("mask"), block, heads, keywords.get("scale"), site)
    return out.unflatten(2, (heads, -1)).transpose(1, 2) if keywords.get("skip_output_reshape") else out


def _other_keywords(keywords: Keywords) -> Constants:
    return tuple((name, value) for name, value in keywords.items() if name not in PASSED_APART)


@torch.compiler.assume_constant_result
def _call_site(func: Attention, choice: Attention | None, keywords: Constants) -> int:
    """Runs while the graph is traced."""
    site = func, choice, keywords
    with _lock:
        if site not in _call_sites:
            _call_sites.append(site)
        return _call_sites.index(site)


@torch.library.custom_op(f"{NAMESPACE}::hooked_attention", mutates_args=(), **_TAGS)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, block: Tensor, heads: int, scale: float | None, site: int
) -> Tensor:
    """Returns (batch, tokens, heads x head_dim), contiguous, whichever kernel ran."""
    func, choice, others = _call_sites[site]
    model_pass = current.model_pass
    assert isinstance(model_pass, HookedPass)
    keywords: Keywords = dict(others, mask=mask, skip_reshape=q.ndim == 4, transformer_options=model_pass.options)
    if scale is not None:
        keywords["scale"] = scale
    # The graph writes to the pass only once it has ended.
    outer = model_pass.block, model_pass.catches_calls
    model_pass.block, model_pass.catches_calls = Block(int(block)), False
    try:
        override = model_pass.override
        func = func if override.earlier else choice or func
        out = override.outside_graph(HookCall, func, override.earlier, (q, k, v), heads, keywords)
    finally:
        model_pass.block, model_pass.catches_calls = outer
    return out.to(q.dtype).contiguous()


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, block: Tensor, heads: int, *_: Any) -> Tensor:
    if q.ndim == 4:
        return q.new_empty(q.shape[0], q.shape[2], heads * v.shape[3])
    # With grouped queries, K and V have fewer heads.
    return q.new_empty(q.shape[0], q.shape[1], q.shape[2] * v.flatten(2).shape[2] // k.flatten(2).shape[2])
