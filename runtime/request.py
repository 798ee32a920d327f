"""Turns a host's attention call, the settings and the call's place in the model into one call of the library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from ..kernels import dispatch
from ..kernels.call.linear_branch import LinearBranch
from ..kernels.call.tokens import Ranges
from ..kernels.call.validate import Options, PlainOptions, validate, validate_trained
from ..kernels.cards import card_of
from ..kernels.dispatch import Kernel, PreparedCall, Result
from ..kernels.planner.machine import forced_backend
from ..kernels.planner.plan import Refusal
from .settings import Settings

FULL_PRECISION = "the model asked for full precision"
NO_NVIDIA_CARD = "without an NVIDIA card, exact attention is left to the host"
QUERY_MASK = "a call whose mask differs between queries is never sparse"
MAX_SPARSE_HEAD_DIM = 128
WIDE_HEADS = f"heads of more than {MAX_SPARSE_HEAD_DIM} channels are never sparse"
BLOCK_SIZE = Options().block_size

Outcome = Result | PreparedCall | Refusal


class Call:
    """An attention call as its host made it. Each host has a subclass."""

    q: Tensor
    k: Tensor
    v: Tensor
    """(batch, heads, tokens, head_dim)."""
    mask: Tensor | None = None
    scale: float | None = None
    causal = False
    wants_exact = False
    frees_keys = False
    """Whether `release` frees K and V, so that the output can take their place."""
    refusal: Refusal | None = None
    """Of a call that the host already knows no kernel takes."""
    own_memory: Callable[[], AbstractContextManager[None]] | None = None
    """Surrounds what outlives the call, where the host plans each block's memory. Nothing older may be freed in it."""
    fallback: str
    """The report's name for what `fall_back` runs."""

    def fall_back(self) -> Tensor:
        """Computes a call that the library declined."""
        raise NotImplementedError

    def unpatched(self) -> Tensor:
        """Computes it as if there were no patch, for its time."""
        return self.fall_back()

    def lasting(self) -> AbstractContextManager[None]:
        return self.own_memory() if self.own_memory else nullcontext()

    def release(self) -> None:
        """Once the library no longer needs the tensors."""

    def as_result(self, out: Tensor) -> Tensor:
        """The library's output, in the form that the host returns."""
        return out


class Request:
    """Serves a pass's calls of one kind. It holds none of their tensors, so that those can be freed while one runs."""

    def __init__(self, options: Options, why: str | None, branch: LinearBranch | None, call: Call) -> None:
        """`why` says why the call is not the one that the settings name."""
        self.options, self.why, self._branch = options, why, branch
        self._card = card_of(call.q.device)
        self._must_build = call.own_memory is not None
        self.kind = hash((call.q.device, call.q.shape, call.k.shape, call.mask is None, why))
        """For the report, which takes such calls to last equally long."""
        # Without an NVIDIA card, the host knows which of torch's kernels are sound, and how to do without them.
        self._leaves_exact_to_host = self._card.sm is None and not (branch or options.strict or forced_backend())

    def submit(
        self, call: Call, order: Tensor | None = None, share: float | None = None, head_shares: Tensor | None = None
    ) -> Outcome:
        """With `frees_keys`, it stops at a prepared call."""
        q, k, v, options = call.q, call.k, call.v, self.options
        if self._branch:
            spec, inputs = validate_trained(q, k, v, self._branch, options, call.mask)
        elif self._leaves_exact_to_host and not self._card.architecture.kernels:
            return Refusal(self._card.why_no_kernels)
        else:
            try:
                spec, inputs = validate(q, k, v, options, call.mask, None, order, share, head_shares)
            except (TypeError, ValueError) as error:
                # The host takes more than the library does, such as a broadcast batch.
                if options.strict:
                    raise
                return Refusal(str(error))
        if self._must_build:
            self._must_build = False
            # Timing a kernel and testing it leave torch's workspaces behind.
            with call.lasting():
                dispatch.build(spec, inputs)
        if self._leaves_exact_to_host:
            kernel = dispatch.resolve(spec)
            if isinstance(kernel, Kernel) and kernel.plan.pv is None:
                return Refusal(kernel.plan.reason or NO_NVIDIA_CARD)
        return dispatch.prepare(spec, inputs) if options.frees_keys else dispatch.attempt(spec, inputs)


def request_for(
    call: Call,
    settings: Settings,
    why: str | None,
    sparsity: float,
    keep: Ranges,
    branch: LinearBranch | None,
    block_size: Sequence[int] = BLOCK_SIZE,
) -> Request:
    """`why` says that the call must skip nothing."""
    mode = settings.mode
    _, _, queries, head_dim = call.q.shape
    if mode == "sla" and not (why or branch):
        why = _why_no_sparse_kernel(head_dim, call.mask)
    unquantised = None
    if call.wants_exact and mode != "dense":
        why = FULL_PRECISION
        if branch:
            unquantised = call.q.dtype
        else:
            mode = "dense"
    is_sparse = mode == "sla" and (branch is not None or not why)
    options = PlainOptions(
        mode,
        scale=call.scale,
        causal=call.causal,
        sparsity=sparsity if is_sparse else 0.0,
        skipped="summarize" if settings.skipped == "auto" else settings.skipped,
        regroup=settings.regroup,
        strict=settings.strict,
        block_size=block_size,
        keep=keep,
        max_error=settings.max_error if is_sparse else None,
        unquantised=unquantised,
        # A large call then packs all its heads at once. That does not pay where the kernels need copies of the inputs.
        frees_keys=call.frees_keys and call.q.element_size() == 2 and head_dim % 8 == 0,
        keeps_queries=queries == call.k.shape[2],
    )
    return Request(options, why, branch, call)


def _why_no_sparse_kernel(head_dim: int, mask: Tensor | None) -> str | None:
    """Such a call runs in 8 bits with nothing skipped, as cross-attention does, and `strict` accepts that."""
    if mask is not None and mask.ndim > 1 and mask.shape[-2] > 1 and mask.stride(-2):
        return QUERY_MASK
    return WIDE_HEADS if head_dim > MAX_SPARSE_HEAD_DIM else None
