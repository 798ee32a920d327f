"""Attention over a sequence that is split between processes, for lengths that no one card holds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from .api import attention
from .call.validate import Options, validate


def attention_sequence_parallel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: distributed.ProcessGroup | None = None,
    mode: str = "auto",
    layout: str = "HND",
    scale: float | None = None,
    causal: bool = False,
    return_lse: bool = False,
    strict: bool = False,
) -> Any:
    """Every rank passes its own run of the tokens, in rank order, and gets the output for its own queries.

    Runs may differ in length, or be empty. K and V go round a ring, so a rank holds two other ranks' at most.
    """
    options: dict[str, Any] = {"mode": mode, "layout": layout, "scale": scale, "strict": strict}
    shapes = _agree_on_shapes(q, k, v, group, causal, options)
    rank, ranks = distributed.get_rank(group), len(shapes)
    out = lse = None
    for hop in range(ranks):
        source = (rank - hop) % ranks
        arriving, transfers = _pass_on((k, v), shapes[source - 1], group) if hop < ranks - 1 else ((k, v), [])
        if not (causal and source > rank):
            part, part_lse = attention(q, k, v, causal=causal and source == rank, return_lse=True, **options)
            part = part.transpose(1, 2) if layout == "NHD" else part
            out, lse = (part.float(), part_lse) if out is None or lse is None else _merge(out, lse, part, part_lse)
        for transfer in transfers:
            transfer.wait()
        k, v = arriving
    assert out is not None
    out = (out.transpose(1, 2) if layout == "NHD" else out).to(q.dtype)
    return (out, lse) if return_lse else out


def _agree_on_shapes(
    q: Tensor, k: Tensor, v: Tensor, group: distributed.ProcessGroup | None, causal: bool, options: dict[str, Any]
) -> list[list[torch.Size]]:
    """Every rank's shapes of K and V. One rank's bad input raises on all of them, or the others would wait for ever."""
    own: Any
    try:
        spec, _ = validate(q, k, v, Options(**options))
        if spec.mode == "sla":
            raise ValueError("mode sla cannot choose its blocks across ranks")
        if spec.needs_gradients:
            raise ValueError("q, k and v must not need gradients, which would not cross between ranks")
        if causal and spec.q.shape[2] != spec.k.shape[2]:
            raise ValueError("causal needs as many queries as keys on every rank")
        own = (
            [k.shape, v.shape],
            (*spec.k.shape[:2], spec.k.shape[3], spec.v.shape[3], k.dtype, v.dtype, options["layout"]),
        )
    except (TypeError, ValueError) as error:
        own = str(error)
    every: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(every, own, group)
    for rank, other in enumerate(every):
        if isinstance(other, str):
            raise ValueError(f"{other} (on rank {rank})")
        if other[1] != every[0][1]:
            raise ValueError(
                f"k and v on rank {rank} differ from rank 0's in more than length: {other[1]}, {every[0][1]}"
            )
    return [shapes for shapes, _ in every]


def _pass_on(
    tensors: tuple[Tensor, Tensor], shapes: list[torch.Size], group: distributed.ProcessGroup | None
) -> tuple[tuple[Tensor, Tensor], list[Any]]:
    """Starts sending `tensors` to the next rank, and receiving tensors of `shapes` from the one before."""
    ring, rank = distributed.get_process_group_ranks(group or distributed.group.WORLD), distributed.get_rank(group)
    arriving = tensors[0].new_empty(shapes[0]), tensors[1].new_empty(shapes[1])
    operations = [
        distributed.P2POp(distributed.isend, x.contiguous(), ring[(rank + 1) % len(ring)], group) for x in tensors
    ]
    operations += [distributed.P2POp(distributed.irecv, x, ring[rank - 1], group) for x in arriving]
    operations = [operation for operation in operations if operation.tensor.numel()]
    return arriving, distributed.batch_isend_irecv(operations) if operations else []


def _merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
    merged = torch.logaddexp(lse, part_lse)
    # A row that has seen no key yet has an lse of -inf, and stays zero.
    share = (part_lse - merged).exp().masked_fill(part_lse == -torch.inf, 0)
    return out.lerp_(part.float(), share[..., None]), merged
