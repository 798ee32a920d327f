"""The calls as torch operators, which torch.compile keeps whole in its graph."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import Tensor

from . import asked, dispatch
from .call.spec import needs_gradients, new_output
from .call.validate import Options, validate, validate_varlen
from .dispatch import Result
from .errors import KernelError

# A clone in custom_nodes and an installed copy may share a process, and an operator's name is global.
NAMESPACE = f"attention_patch_{hashlib.sha256(__name__.encode()).hexdigest()[:8]}"
_SHARED = "str mode, float? scale, bool causal, bool return_lse, bool strict"


def _outputs(result: Result) -> tuple[Tensor, Tensor]:
    return result.out, result.out.new_empty(0, dtype=torch.float32) if result.lse is None else result.lse


def _empty_outputs(q: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor]:
    return new_output(q, v), q.new_empty(q.shape[:3] if return_lse else 0, dtype=torch.float32)


@torch.library.custom_op(
    f"{NAMESPACE}::attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? block_mask, *, str layout, SymInt[] block_size,"
    f" float sparsity, str skipped, bool regroup, SymInt[] keep, float? max_error, {_SHARED}) -> (Tensor, Tensor)",
)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, block_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    options["keep"] = tuple(zip(options["keep"][::2], options["keep"][1::2], strict=True))
    options["block_size"] = tuple(options["block_size"])
    options["mode"] = asked.settled(options["mode"])
    return _outputs(dispatch.run(*validate(q, k, v, Options(**options), mask, block_mask)))


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None, **options: Any) -> tuple[Tensor, Tensor]:
    return _empty_outputs(q.transpose(1, 2) if options["layout"] == "NHD" else q, v, options["return_lse"])


@torch.library.custom_op(
    f"{NAMESPACE}::attention_varlen",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k,"
    f" *, {_SHARED}) -> (Tensor, Tensor)",
)
def _attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    options["mode"] = asked.settled(options["mode"])
    return _outputs(dispatch.run(*validate_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, Options(**options))))


@_attention_varlen.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    return _empty_outputs(q[None].transpose(1, 2), v[None], options["return_lse"])


def attention(q: Tensor, k: Tensor, v: Tensor, options: Options, mask: Tensor | None, block_mask: Tensor | None) -> Any:
    _refuse_gradients(q, k, v, mask)
    return _attention(
        q,
        k,
        v,
        mask,
        block_mask,
        layout=options.layout,
        block_size=options.block_size,
        sparsity=options.sparsity,
        skipped=options.skipped,
        regroup=options.regroup,
        keep=[bound for span in options.keep for bound in span],
        max_error=options.max_error,
        **_shared(options),
    )


def attention_varlen(tensors: tuple[Tensor, ...], options: Options) -> Any:
    _refuse_gradients(*tensors)
    return _attention_varlen(*tensors, **_shared(options))


def _shared(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("mode", "scale", "causal", "return_lse", "strict")}


def _refuse_gradients(*tensors: Tensor | None) -> None:
    # Without fullgraph, torch answers this by running the call eagerly, where gradients are exact.
    if needs_gradients(*tensors):
        raise KernelError("attention has no gradients inside a compiled graph: use torch.no_grad(), or drop fullgraph")
