"""A call of ComfyUI's attention hook: its arguments, the form of its result, and whoever gets it if it is declined."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ...kernels.planner.plan import Refusal
from ...runtime.request import Call
from . import host, memory_compiler
from .host import Attention

HOST_KERNEL = "ComfyUI's attention"
EARLIER_KERNEL = "the earlier attention node"
SPARSE_LAYER = "the checkpoint sets this layer to comfy-kitchen's sparse kernel, which auto keeps"
POSITIONAL = ("mask", "attn_precision", "skip_reshape", "skip_output_reshape")
Keywords = dict[str, Any]


class Container(Protocol):
    """From ComfyUI 0.33 on, a model may hand over its only reference to a tensor in one of these."""

    def peek(self) -> Tensor: ...
    def take(self) -> Tensor: ...


def take_heads(others: Sequence[Any], keywords: Keywords) -> int:
    """Moves the arguments after q, k and v into `keywords`, but for the count of heads, which it returns."""
    if len(others) > 1:
        keywords.update(zip(POSITIONAL, others[1:], strict=False))
    return others[0] if others else keywords.pop("heads")


class HookCall(Call):
    fallback = HOST_KERNEL

    def __init__(
        self, func: Attention, earlier: Attention | None, given: Sequence[Tensor], heads: int, keywords: Keywords
    ) -> None:
        """`func` is ComfyUI's attention, and `earlier` the hook of another node."""
        self.func, self.earlier, self.given, self.heads, self.keywords = func, earlier, given, heads, keywords
        q, k, v = given
        if not keywords.get("skip_reshape"):
            q, k, v = _split_heads(q, k, v, heads)
        self.q, self.k, self.v = q, k, v
        if (mask := keywords.get("mask")) is not None:
            # A mask of three axes starts with the batch, not the heads.
            self.mask = mask.unsqueeze(1) if mask.ndim == 3 else mask
        self.scale = keywords.get("scale")
        self.options: dict[str, Any] = keywords.get("transformer_options") or {}
        self.wants_fp32 = keywords.get("attn_precision") == torch.float32
        self.wants_exact = self.wants_fp32 or keywords.get("low_precision_attention") is False
        self.own_memory = memory_compiler.pause()
        if earlier:
            self.fallback = EARLIER_KERNEL

    def fall_back(self) -> Tensor:
        if self.earlier:
            return self.earlier(self.func, *self.given, self.heads, **self.keywords)
        return (host.unhooked_attention(self.func) or self.func)(*self.given, self.heads, **self.keywords)

    def leave_to_sparse_layer(self) -> bool:
        """Declines the call if its checkpoint chose a sparse kernel for it, which may beat any dense one."""
        chosen = host.unhooked_attention(self.func) or self.func
        if is_sparse := not self.earlier and host.name_of(chosen) == host.SPARSE_KERNEL:
            self.refusal = Refusal(SPARSE_LAYER)
        return is_sparse

    def unpatched(self) -> Tensor:
        function = host.without_this_pack(host.unhooked_attention(self.func) or self.func)
        return function(*self.given, self.heads, **self.keywords)

    def baseline(self) -> tuple[str, bool]:
        """The name of the function that `unpatched` calls, and whether each layer may choose its own."""
        chosen = host.unhooked_attention(self.func)
        return host.name_of(host.without_this_pack(chosen or self.func)), chosen is not None

    def as_result(self, out: Tensor) -> Tensor:
        if self.keywords.get("skip_output_reshape"):
            return out
        batch, heads, tokens, head_dim = out.shape
        batch_stride, head_stride, token_stride, stride = out.stride()
        if head_stride != head_dim * stride:
            return out.transpose(1, 2).flatten(2)
        return out.as_strided((batch, tokens, heads * head_dim), (batch_stride, token_stride, stride))


class ContainerCall(HookCall):
    """Lets go of K and V once they are quantised."""

    def __init__(
        self, earlier: Attention | None, containers: Sequence[Container], heads: int, keywords: Keywords
    ) -> None:
        self.containers = containers
        _, k, v = given = containers[0].peek(), containers[1].peek(), containers[2].peek()
        super().__init__(host.default_attention, earlier, given, heads, keywords)
        # Views of one fused buffer free nothing while Q lives, and a fallback could no longer have them.
        self.frees_keys = not (k.storage_offset() and v.storage_offset())

    def fall_back(self) -> Tensor:
        if self.earlier:
            takes_containers = getattr(self.earlier, "container_function", None)
        else:
            takes_containers = host.unhooked_attention(host.default_attention)
        if takes_containers:
            del self.given, self.q, self.k, self.v
            return takes_containers(*self.containers, self.heads, **self.keywords)
        self.given = [container.take() for container in self.containers]
        return super().fall_back()

    def release(self) -> None:
        del self.given, self.k, self.v
        for container in self.containers:
            container.take()


def _split_heads(q: Tensor, k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each operator costs the host microseconds, so the usual call takes one for each tensor and not two."""
    if views := _views(heads, q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride()):
        return q.as_strided(*views[0]), k.as_strided(*views[1]), v.as_strided(*views[2])
    # SD3 hands over V with its heads already apart.
    q, k, v = (x.flatten(2).unflatten(-1, (-1, q.shape[-1] // heads)).transpose(1, 2) for x in (q, k, v))
    return q, k, v


@functools.lru_cache(64)
def _views(heads: int, *shapes_and_strides: Sequence[int]) -> list[tuple[Sequence[int], Sequence[int]]] | None:
    """With grouped queries, K and V have fewer heads of the same size."""
    shapes, strides = shapes_and_strides[:3], shapes_and_strides[3:]
    size = shapes[0][-1] // heads
    if not size or any(len(shape) != 3 or shape[2] % size for shape in shapes):
        return None
    return [
        ((batch, channels // size, tokens, size), (batch_stride, size * stride, token_stride, stride))
        for (batch, tokens, channels), (batch_stride, token_stride, stride) in zip(shapes, strides, strict=True)
    ]
