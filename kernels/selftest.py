"""Checks each kernel against plain torch the first time that it is used on a card.

Most cards have never run these kernels before a user's does, and a wrong one would give a plausible video.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .backends import BACKENDS
from .backends.base import Executable, Output, Plan
from .backends.eager import chunked, topk
from .call.blocks import TILE, BlockLayout
from .call.linear_branch import LinearBranch
from .call.operands import has_query_mask
from .call.spec import CallSpec, Inputs, Sequences
from .call.tokens import ceil_div
from .call.validate import Options, validate
from .cards import PV
from .errors import KernelError

MAX_ERROR = 0.07
"""Twice what the least exact kernel gives here."""
MAX_TRAINING_ERROR = 0.05
MAX_ROW_ERROR = 0.25
"""Three times what the least exact kernel gives. The whole would hardly show a lost row."""
MAX_GAIN_ERROR = 0.025
"""Four times what the least exact kernel gives. Most rounding averages out of the gain."""
QUERIES, KEYS = 333, 750
REGROUPED_TOKENS = 18 * TILE
"""Enough for the kernels that split long runs, which every real video uses."""
SUMMARISED_TOKENS = 48 * TILE
"""Enough for some nodes to keep their coarse summaries."""
MAX_MEASURED_RATIO = 1.5


@dataclass(frozen=True)
class Features:
    """What a call asks of its programs at run time. Each is a branch of its own, so each is tested."""

    skipped: str | None = None
    """Set for a sparse call."""
    block_size: tuple[int, int] = (TILE, TILE)
    regroup: bool = False
    one_order: bool = False
    bounded: bool = False
    feature_map: str | None = None
    causal: bool = False
    mask: bool = False
    query_mask: bool = False
    block_mask: bool = False
    sequences: bool = False

    @classmethod
    def of(cls, spec: CallSpec, layout: BlockLayout) -> Features:
        return cls(
            skipped=spec.skipped if layout.is_sparse else None,
            block_size=(layout.route_queries, layout.tile_keys),
            regroup=layout.regroups,
            one_order=layout.shares_order,
            bounded=layout.units is not None and spec.max_error is not None,
            feature_map=spec.feature_map,
            causal=spec.causal,
            mask=spec.mask is not None,
            query_mask=has_query_mask(spec),
            block_mask=spec.block_mask is not None,
            sequences=spec.sequences is not None,
        )


passed: defaultdict[tuple[torch.device, Features], set[Hashable]] = defaultdict(set)
"""The programs that have been tested."""


def check_once(spec: CallSpec, plan: Plan, executable: Executable) -> bool:
    """Raises KernelError if the kernel is wrong. Returns False if the test must wait for a later call."""
    features = Features.of(spec, plan.layout)
    if executable.programs <= passed[spec.device, features]:
        return True
    # Reading the result would break a graph's capture.
    if spec.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    head_dim = spec.padded_head_dim if plan.pv else spec.q.shape[3]
    case = SelfTestCase(spec.device, plan.backend, plan.pv, spec.unquantised or spec.q.dtype, head_dim, features)
    case.error()
    passed[spec.device, features] |= case.executable.programs
    return True


class SelfTestCase:
    """A small call with these features, and the executable that serves it."""

    def __init__(
        self, device: torch.device, backend: str, pv: PV | None, dtype: torch.dtype, head_dim: int, features: Features
    ) -> None:
        # The caller may be in inference mode, whose tensors could not have gradients.
        with torch.inference_mode(False):
            self.spec, self.inputs = _example(device, dtype, head_dim, features)
            layout = BlockLayout.requested(self.spec, BACKENDS[backend].limits.gathers_units)
            if layout.units:
                _add_loud_tokens(self.inputs)
        self.plan = Plan(self.spec.mode, backend, pv, layout=layout)
        self.executable = BACKENDS[backend].build(self.spec, self.plan)

    def run(self, inputs: Inputs) -> Output:
        return self.executable.prepare(inputs).attend()

    @functools.cached_property
    def exact(self) -> Tensor:
        """In fp32, or its rounding would count as error that the kernel failed to measure."""
        out = chunked.attend(self.spec, self.inputs._replace(q=self.inputs.q.float())).out
        return out + self.inputs.linear.attend(*self.inputs[:3]) if self.inputs.linear else out

    def error(self) -> float:
        """Raises KernelError if the kernel is wrong."""
        if self.plan.pv is None:
            return self._training_error()
        output = self.run(self.inputs)
        error = _judge(_deviations(output.out, self.exact), MAX_ERROR, "it failed its self-test")
        if output.heads is not None:
            true = float(torch.stack(list(map(_relative_error, output.out[0], self.exact[0]))).mean())
            measured = float(output.heads[..., 0].mean())
            if not true / MAX_MEASURED_RATIO <= measured <= true * MAX_MEASURED_RATIO:
                raise KernelError(f"it failed its self-test, measuring an error of {true:.3f} as {measured:.3f}")
        return error

    def _training_error(self) -> float:
        """The largest, over every gradient and the output. Without gradients, that has kernels of its own."""
        inputs = self.inputs
        assert inputs.linear
        with torch.no_grad():
            inferred = self.run(inputs).out
        # The caller's modes and checkpoint hooks must not reach the test.
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with torch.inference_mode(False), torch.enable_grad(), unhooked:
            gradient = inputs.q.roll(1, 2)
            leaves = [x.requires_grad_() for x in (*inputs[:3], inputs.linear.weight, inputs.linear.bias)]
            outputs = self.run(inputs).out, topk.attend_trained(self.spec, self.plan.layout, inputs).out
            got, exact = ((out.detach(), *torch.autograd.grad(out, leaves, gradient)) for out in outputs)
            deviations = torch.stack([*map(_deviations, got, exact), _deviations(inferred, exact[0])])
            return _judge(deviations.amax(0), MAX_TRAINING_ERROR, "they failed their self-test")


def _relative_error(out: Tensor, exact: Tensor) -> Tensor:
    return (out.float() - exact.float()).norm() / exact.float().norm()


def _deviations(out: Tensor, exact: Tensor) -> Tensor:
    """The error of the whole, that of the worst row, and how far the gain is from 1."""
    exact = exact.float()
    difference, sizes = out.float() - exact, exact.norm(dim=-1)
    # A row may be zero, or small only because its terms cancel.
    rows = difference.norm(dim=-1) / sizes.maximum(sizes.mean() / 2)
    gain = (difference * exact).sum() / exact.square().sum()
    return torch.stack([_relative_error(out, exact), rows.max(), gain.abs()])


def _judge(deviations: Tensor, max_error: float, failure: str) -> float:
    error, row, gain = deviations.tolist()
    if not (error <= max_error and row <= MAX_ROW_ERROR and gain <= MAX_GAIN_ERROR):
        found = f"{error:.3f} against exact attention ({row:.3f} in the worst row, {gain:.3f} in the gain)"
        raise KernelError(f"{failure}, with an error of {found}")
    return error


def _example(device: torch.device, dtype: torch.dtype, head_dim: int, features: Features) -> tuple[CallSpec, Inputs]:
    # Its own generator, so that the caller's seeds give the same video with and without the test.
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    summarised = features.regroup and features.skipped == "summarize"
    example = _summarisable if summarised else _regroupable if features.regroup else _routable
    q, k, v = (x.to(device, dtype) for x in example(normal, head_dim, features))
    blocks = map(ceil_div, (QUERIES, KEYS), features.block_size)
    mask = (normal(1, 1, 1, k.shape[2]) > (-1.5 if summarised else 0)).to(device) if features.mask else None
    if summarised and mask is not None:
        # Few are hidden, so that coarse summaries are still needed. Their values make up for that.
        v = v.where(mask.mT, 8)
    if features.query_mask:
        mask = _query_mask(normal).to(device, dtype)
    block_mask = (normal(1, 2, *blocks) > -0.5).to(device) if features.block_mask else None
    options = Options(
        mode="sla" if features.skipped else "auto",
        causal=features.causal,
        sparsity=0.9 if summarised else 0.5 if features.regroup else 0.6,
        # No head can meet this, so each ends on the dense kernel.
        max_error=1e-6 if features.bounded else None,
        skipped=features.skipped or "drop",
        regroup=features.regroup,
        feature_map=features.feature_map,
        block_size=features.block_size,
    )
    spec, inputs = validate(q, k, v, options, mask, block_mask)
    if features.feature_map:
        # As large as the sparse branch, so that neither hides the other.
        weight, bias = normal(head_dim, head_dim) / 4, normal(head_dim) / 20
        inputs = inputs._replace(linear=LinearBranch(weight.to(device), bias.to(device), features.feature_map))
    if features.sequences:
        bounds = (0, 100, QUERIES), (0, 300, KEYS)
        query_starts, key_starts = (torch.tensor(x, dtype=torch.int32, device=device) for x in bounds)
        spec = replace(spec, sequences=Sequences(2, bounds))
        inputs = inputs._replace(cu_seqlens=(query_starts, key_starts))
    return spec, inputs


def _add_loud_tokens(inputs: Inputs) -> None:
    """Only kernels that gather units look for them. The second head gets two, so that a mask seldom hides both."""
    k, v = inputs.k[0, 1], inputs.v[0, 1]
    k[:2] = 5 * k.index_select(0, k.float().norm(dim=1).argmax())
    v[:2] = 24
    # The third gets so many that it is crowded, and its output keeps about its size.
    inputs.v[0, 2] /= 32
    inputs.v[0, 2, ::64] *= 2048


def _query_mask(normal: Callable[..., Tensor]) -> Tensor:
    """With tiles of each kind: hidden, visible and mixed."""
    mask = normal(QUERIES, KEYS).clamp(max=0)
    mask[mask < -1] = -torch.inf
    mask[:TILE, : 2 * TILE] = -torch.inf
    mask[TILE:, TILE : 3 * TILE] = 0
    return mask


def _routable(normal: Callable[..., Tensor], head_dim: int, features: Features) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (normal(1, 2, tokens, head_dim) for tokens in (QUERIES, KEYS, KEYS))
    if features.skipped:
        # Each query block attends almost only to its own two key tiles, so the right route is close to exact.
        for block in range(3):
            q[:, :, block * TILE : (block + 1) * TILE, block] += 8
            k[:, :, 2 * block * TILE : 2 * (block + 1) * TILE, block] += 1.25 * head_dim**0.5
    return q, k, v


def _regroupable(normal: Callable[..., Tensor], head_dim: int, features: Features) -> tuple[Tensor, Tensor, Tensor]:
    """Two kinds of token, mixed. Each query attends almost only to the keys of its own kind, which are half of all."""
    queries = REGROUPED_TOKENS if features.one_order else 2 * TILE
    q, k, v = (normal(1, 2, tokens, head_dim) for tokens in (queries, REGROUPED_TOKENS, REGROUPED_TOKENS))
    kinds = torch.arange(REGROUPED_TOKENS, device="cpu") % 2 * 2 - 1
    q[..., 0] = 16 * kinds[:queries]
    k[..., 0] = 0.5 * head_dim**0.5 * kinds
    return q, k, v


def _summarisable(normal: Callable[..., Tensor], head_dim: int, features: Features) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens on a line, shuffled. Once they are sorted their summaries are close to exact, and attention is so wide
    that each kind of summary carries much of it."""
    queries = SUMMARISED_TOKENS if features.one_order else 2 * TILE
    places = normal(1, 3, SUMMARISED_TOKENS, 1).erf()
    direction = normal(head_dim) / head_dim**0.25
    q = places[:, :, :queries] * direction
    k = places * direction + normal(1, 3, SUMMARISED_TOKENS, head_dim) / 50
    v = (3 * places + 2 * normal(head_dim)).sin() + normal(1, 3, SUMMARISED_TOKENS, head_dim) / 4
    return q, k, v
