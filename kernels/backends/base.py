"""What a back end is. It builds an `Executable` for a spec, which prepares each call's inputs and then attends."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..call.blocks import MAX_SPARSE_TILES, SPARSE_BLOCK_SIZES, TILE, BlockLayout
from ..call.spec import CallSpec, Inputs
from ..cards import PV, Card


@dataclass(frozen=True)
class Toolchain:
    card: Card
    nvrtc: tuple[int, int] | None = None
    triton: str | None = None
    """Versions, or None where the compiler cannot be loaded."""


@dataclass(frozen=True)
class Limits:
    """The calls that a back end takes. The planner reads these, and words each refusal."""

    dtypes: Container[torch.dtype] = (torch.float16, torch.bfloat16, torch.float32)
    max_head_dim: int | None = 128
    head_dims: tuple[int, ...] | None = None
    """Where it takes only some."""
    other_v_head_dim: bool = False
    query_masks: bool = False
    """Masks that differ between queries."""
    max_block_head_dim: int = 128
    """For calls that skip blocks, by sla or by a block mask."""
    block_mask_multiple: int = TILE // 2
    sparse_block_sizes: tuple[int, ...] = SPARSE_BLOCK_SIZES
    max_sparse_tiles: int = MAX_SPARSE_TILES
    gradients: bool = False
    follows_order: bool = False
    """Whether its kernels regroup as they load rows. Otherwise they run on reordered copies."""
    gathers_units: bool = False
    """Whether `summarize` with `regroup` takes units of 16 keys and measures its error, or takes whole blocks."""


NO_LIMITS = Limits(
    dtypes=(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    max_head_dim=None,
    other_v_head_dim=True,
    query_masks=True,
    block_mask_multiple=1,
    gradients=True,
)


@dataclass(frozen=True)
class Plan:
    mode: str
    """The arithmetic that will run: never `auto`."""
    backend: str
    pv: PV | None = None
    """None where nothing is quantised."""
    reason: str | None = None
    """How and why the plan differs from what was requested."""
    layout: BlockLayout = field(kw_only=True, compare=False)
    exact_order: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    """The exact kernels to try first, where they have been timed."""


class Grouping(NamedTuple):
    """What regrouping found. Each field starts with batch and heads."""

    query_order: Tensor
    key_order: Tensor
    """The token at each position."""
    exact_units: Tensor | None = None
    opened_nodes: Tensor | None = None
    """Where units are gathered, a flag for each routed query block and each unit, or each node."""
    loud_tokens: Tensor | None = None
    """There too, a flag for each key as it was given: those that are attended to in 16 bits, apart from the units."""


class Output(NamedTuple):
    out: Tensor
    """(batch, heads, tokens, head_dim) in q's dtype, with heads and tokens in the same order in memory as q's."""
    lse: Tensor | None
    backend: str
    """As `Run.backend` names it."""
    heads: Tensor | None = None
    """Where units are gathered, (batch, heads, 3): each head's measured error, its share of exact units, and its
    difficulty. That is `error * share**ERROR_EXPONENT`, which changes little with the share, and is 0 if the head is
    crowded."""
    order: Tensor | None = None
    """There too, if queries and keys share an order and no key is masked."""


class Prepared(Protocol):
    """One call, of which only the attention kernel and its output are left."""

    @property
    def grouping(self) -> Grouping | None:
        """For checking a call once it has attended."""

    def attend(self) -> Output: ...


class Executable(Protocol):
    """Serves every call of one spec, in any thread. It holds no tensor: what outlives a call travels in `Inputs`."""

    @property
    def programs(self) -> frozenset[Hashable]:
        """The compiled code that it runs, which the self-test must cover. Plain torch has none."""

    def prepare(self, inputs: Inputs) -> Prepared: ...


class Backend(Protocol):
    name: str
    limits: Limits

    def build(self, spec: CallSpec, plan: Plan) -> Executable: ...

    def unavailable(self, toolchain: Toolchain, pv: PV | None) -> str | None:
        """Why this kernel cannot be used with this card and these compilers."""
        return None

    def speeds(self, card: Card) -> dict[PV, float]:
        """Its quantised kernels on this card, each with its speed as a multiple of exact attention's."""
        return card.architecture.kernels.get(self.name, {})

    def block_m(self, spec: CallSpec, layout: BlockLayout, pv: PV) -> int:
        """The queries of one thread block, for the planner's estimate of time."""
        return layout.route_queries


class OneStep(NamedTuple):
    """An executable with nothing to prepare."""

    function: Callable[[Inputs], Output]
    programs: frozenset[Hashable] = frozenset()

    def prepare(self, inputs: Inputs) -> Pending:
        return Pending(self.function, inputs)


class Pending(NamedTuple):
    """A call whose work is all left to `attend`, so it holds its inputs until then."""

    function: Callable[[Inputs], Output]
    inputs: Inputs
    grouping: Grouping | None = None

    def attend(self) -> Output:
        return self.function(self.inputs)
