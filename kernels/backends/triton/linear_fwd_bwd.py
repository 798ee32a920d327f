"""SLA's linear branch, forward and backward, in two halves.

The keys' half sums features(K)ᵀ V and the features themselves. The queries' half averages each feature's mean of V
by the query's features times those totals. Each program takes one slice of one head's tokens.
"""

# Triton reads annotations at run time, so they must not be postponed.
import triton
import triton.language as tl

from ...call import linear_branch
from .common import load_rows, place, store_rows

BLOCK_M = tl.constexpr(64)
EPSILON = tl.constexpr(linear_branch.EPSILON)
SIZES = ("heads", "tokens", "slices")


@triton.jit
def _features(x: tl.tensor, MAP: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    if MAP == "softmax":
        x = tl.exp(x - tl.max(x, 1)[:, None])
        x *= (1 / tl.sum(x, 1))[:, None]
    elif MAP == "elu":
        x = tl.where(x > 0, x + 1, tl.exp(x))
    else:
        x = tl.where(x < 0, 0, x)
    return x


@triton.jit
def _through_features(gradient: tl.tensor, features: tl.tensor, MAP: tl.constexpr) -> tl.tensor:
    if MAP == "softmax":
        gradient = features * (gradient - tl.sum(features * gradient, 1)[:, None])
    elif MAP == "elu":
        gradient *= tl.minimum(features, 1)
    else:
        gradient = tl.where(features > 0, gradient, 0)
    return gradient


@triton.jit
def _matrix(matrices: tl.tensor, index: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return (
        matrices + index * HEAD_DIM * HEAD_DIM + (tl.arange(0, HEAD_DIM)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM))
    )


@triton.jit(do_not_specialize=SIZES)
def sum_keys(
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    sums: tl.tensor, totals: tl.tensor,
    heads: int, tokens: int, slices: int, MAP: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    program, batch, head, start = place(heads, slices, BLOCK_M)
    own_sums, own_totals = tl.zeros((HEAD_DIM, HEAD_DIM), tl.float32), tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    for first in range(start, tokens, slices * BLOCK_M):
        values = load_rows(v + batch * v_batch + head * v_head, v_token, first, tokens, BLOCK_M, HEAD_DIM)
        features = _features(
            load_rows(k + batch * k_batch + head * k_head, k_token, first, tokens, BLOCK_M, HEAD_DIM), MAP
        )
        features = tl.where(tl.arange(0, BLOCK_M)[:, None] < tokens - first, features, 0).to(values.dtype)
        own_sums = tl.dot(tl.trans(features), values, own_sums)
        own_totals += features.to(tl.float32)
    tl.store(_matrix(sums, program, HEAD_DIM), own_sums)
    tl.store(totals + program * HEAD_DIM + tl.arange(0, HEAD_DIM), tl.sum(own_totals, 0))


@triton.jit(do_not_specialize=SIZES)
def sum_keys_backward(
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    dk: tl.tensor, dv: tl.tensor, d_batch: int, d_head: int, d_token: int,
    d_sums: tl.tensor, units: tl.tensor, d_totals: tl.tensor,
    heads: int, tokens: int, slices: int, MAP: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Each head's `d_sums` are in its own unit, which keeps them within fp16."""
    program, batch, head, start = place(heads, slices, BLOCK_M)
    own_d_sums, unit = tl.load(_matrix(d_sums, program // slices, HEAD_DIM)), tl.load(units + program // slices)
    own_d_totals = tl.load(d_totals + program // slices * HEAD_DIM + tl.arange(0, HEAD_DIM))
    for first in range(start, tokens, slices * BLOCK_M):
        values = load_rows(v + batch * v_batch + head * v_head, v_token, first, tokens, BLOCK_M, HEAD_DIM)
        features = _features(
            load_rows(k + batch * k_batch + head * k_head, k_token, first, tokens, BLOCK_M, HEAD_DIM), MAP
        )
        d_values = tl.dot(features.to(values.dtype), own_d_sums) * unit
        store_rows(dv + batch * d_batch + head * d_head, d_token, first, tokens, d_values)
        d_features = tl.dot(values, tl.trans(own_d_sums)) * unit + own_d_totals[None, :]
        d_keys = _through_features(d_features, features, MAP)
        store_rows(dk + batch * d_batch + head * d_head, d_token, first, tokens, d_keys)


@triton.jit
def load_branch(
    means: tl.tensor, totals: tl.tensor, head: tl.tensor, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`head` counts through the whole batch."""
    return tl.load(_matrix(means, head, HEAD_DIM)), tl.load(totals + head * HEAD_DIM + tl.arange(0, HEAD_DIM))


@triton.jit
def query_branch(queries: tl.tensor, means: tl.tensor, totals: tl.tensor, MAP: tl.constexpr) -> tl.tensor:
    """The branch's output for these queries, without the bias."""
    weights = _features(queries, MAP) * totals[None, :]
    shares = weights * (1 / (tl.sum(weights, 1) + EPSILON))[:, None]
    return tl.dot(shares.to(queries.dtype), means)


@triton.jit(do_not_specialize=SIZES)
def add_means(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int,
    sparse: tl.tensor, out: tl.tensor, out_batch: int, out_head: int, out_token: int,
    means: tl.tensor, totals: tl.tensor, bias: tl.tensor,
    heads: int, tokens: int, slices: int, MAP: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    program, batch, head, start = place(heads, slices, BLOCK_M)
    own_means, own_totals = load_branch(means, totals, program // slices, HEAD_DIM)
    own_bias = tl.load(bias + tl.arange(0, HEAD_DIM))
    for first in range(start, tokens, slices * BLOCK_M):
        queries = load_rows(q + batch * q_batch + head * q_head, q_token, first, tokens, BLOCK_M, HEAD_DIM)
        result = query_branch(queries, own_means, own_totals, MAP) + own_bias[None, :]
        result += load_rows(sparse + batch * out_batch + head * out_head, out_token, first, tokens, BLOCK_M, HEAD_DIM)
        store_rows(out + batch * out_batch + head * out_head, out_token, first, tokens, result)


@triton.jit(do_not_specialize=SIZES)
def add_means_backward(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int,
    do: tl.tensor, do_batch: int, do_head: int, do_token: int,
    dq: tl.tensor, d_batch: int, d_head: int, d_token: int,
    means: tl.tensor, totals: tl.tensor, d_means: tl.tensor, d_totals: tl.tensor,
    heads: int, tokens: int, slices: int, MAP: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    program, batch, head, start = place(heads, slices, BLOCK_M)
    own_means, own_totals = load_branch(means, totals, program // slices, HEAD_DIM)
    own_d_means, own_d_totals = tl.zeros((HEAD_DIM, HEAD_DIM), tl.float32), tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    for first in range(start, tokens, slices * BLOCK_M):
        gradient = load_rows(do + batch * do_batch + head * do_head, do_token, first, tokens, BLOCK_M, HEAD_DIM)
        features = _features(
            load_rows(q + batch * q_batch + head * q_head, q_token, first, tokens, BLOCK_M, HEAD_DIM), MAP
        )
        inverse = (1 / (tl.sum(features * own_totals[None, :], 1) + EPSILON))[:, None]
        shares = features * own_totals[None, :] * inverse
        own_d_means = tl.dot(tl.trans(shares.to(gradient.dtype)), gradient, own_d_means)
        d_shares = tl.dot(gradient, tl.trans(own_means))
        d_weights = (d_shares - tl.sum(d_shares * shares, 1)[:, None]) * inverse
        own_d_totals += d_weights * features
        d_queries = _through_features(d_weights * own_totals[None, :], features, MAP)
        store_rows(dq + batch * d_batch + head * d_head, d_token, first, tokens, d_queries)
    tl.store(_matrix(d_means, program, HEAD_DIM), own_d_means)
    tl.store(d_totals + program * HEAD_DIM + tl.arange(0, HEAD_DIM), tl.sum(own_d_totals, 0))
