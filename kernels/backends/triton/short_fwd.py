"""All of SLA's forward pass in three launches, for short calls that need no gradients.

In such a call the host takes longer to launch a kernel than the card takes to run it. The arrays between the kernels
share one allocation of floats, and each argument that ends in `_at` is an offset into it.
"""

# Triton reads annotations at run time, so they must not be postponed.
import triton
import triton.language as tl

from .common import load_rows, place, store_rows
from .linear_fwd_bwd import load_branch, query_branch, sum_keys
from .sparse_fwd_bwd import BLOCK_OTHER, attend_block

MAX_SLICES = tl.constexpr(16)
RANKED_AT_ONCE = tl.constexpr(64)
PROJECTED_FEATURES = tl.constexpr(16)
PROJECTED_CHANNELS = tl.constexpr(32)
SIZES = ("heads", "queries", "keys", "blocks", "key_blocks", "kept", "steps", "slices")


@triton.jit
def _block_mean(
    x: tl.tensor, stride: int, first: tl.tensor, tokens: int, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    rows = load_rows(x, stride, first, tokens, BLOCK, HEAD_DIM).to(tl.float32)
    return tl.sum(rows, 0) / tl.minimum(tokens - first, BLOCK)


@triton.jit(do_not_specialize=SIZES)
def summarise_keys(
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    scratch: tl.tensor, slice_totals_at: int, k_means_at: int,
    heads: int, keys: int, key_blocks: int, slices: int,
    KEY_BLOCK: tl.constexpr, MAP: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """For one slice of a head: the linear branch's sums, which start the scratch space, and its blocks' mean keys."""
    slice_totals = scratch + slice_totals_at
    sum_keys(
        k, k_batch, k_head, k_token, v, v_batch, v_head, v_token, scratch, slice_totals, heads, keys, slices,
        MAP, HEAD_DIM,
    )  # fmt: skip
    program, batch, head, first_block = place(heads, slices, 1)
    k_means = scratch + k_means_at + program // slices * key_blocks * HEAD_DIM + tl.arange(0, HEAD_DIM)
    for block in range(first_block, key_blocks, slices):
        mean = _block_mean(k + batch * k_batch + head * k_head, k_token, block * KEY_BLOCK, keys, KEY_BLOCK, HEAD_DIM)
        tl.store(k_means + block * HEAD_DIM, mean)


@triton.jit
def _score_blocks(q_mean: tl.tensor, k_means: tl.tensor, scores: tl.tensor, key_blocks: int) -> None:
    """Stores integers that sort as the scores do. Unlike NaN they always have an order, so a list cannot overflow."""
    HEAD_DIM: tl.constexpr = q_mean.shape[0]
    for first in range(0, key_blocks, RANKED_AT_ONCE):
        block = first + tl.arange(0, RANKED_AT_ONCE)
        means = load_rows(k_means, HEAD_DIM, first, key_blocks, RANKED_AT_ONCE, HEAD_DIM)
        bits = tl.sum(means * q_mean[None, :], 1).to(tl.int32, bitcast=True)
        tl.store(scores + block, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), block < key_blocks)


@triton.jit
def _list_best_steps(
    scores: tl.tensor, step_list: tl.tensor, key_blocks: int, kept: int, steps: int, KEY_BLOCK: tl.constexpr
) -> None:
    """Writes the list's length, and then the steps of the `kept` best blocks. Among equal scores the earlier win."""
    length = 0
    for first in range(0, steps, RANKED_AT_ONCE):
        step = first + tl.arange(0, RANKED_AT_ONCE)
        block = (step * BLOCK_OTHER // KEY_BLOCK)[:, None]
        score = tl.load(scores + block, block < key_blocks, 0)
        rank = tl.zeros((RANKED_AT_ONCE,), tl.int32)
        for first_rival in range(0, key_blocks, RANKED_AT_ONCE):
            rival = first_rival + tl.arange(0, RANKED_AT_ONCE)[None, :]
            rival_score = tl.load(scores + rival, rival < key_blocks, -(2**31))
            rank += tl.sum(((rival_score > score) | ((rival_score == score) & (rival < block))).to(tl.int32), 1)
        taken = ((rank < kept) & (step < steps)).to(tl.int32)
        tl.store(step_list + length + tl.cumsum(taken), step, taken != 0)
        length += tl.sum(taken)
    tl.store(step_list, length)


@triton.jit
def _project_features(
    sums: tl.tensor, slice_totals: tl.tensor, weight: tl.tensor, means: tl.tensor, totals: tl.tensor,
    first: tl.tensor, slices: int, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """`LinearBranch.projected_means` for some features of one head."""
    feature = first + tl.arange(0, PROJECTED_FEATURES)
    part = tl.arange(0, MAX_SLICES)[:, None]
    row = part * HEAD_DIM + feature[None, :]
    total = tl.sum(tl.load(slice_totals + row, part < slices, 0), 0)
    divisor = tl.where(total > 0, total, 1)[:, None]
    projected = tl.zeros((PROJECTED_FEATURES, HEAD_DIM), tl.float32)
    for first_channel in tl.static_range(0, HEAD_DIM, PROJECTED_CHANNELS):
        channel = first_channel + tl.arange(0, PROJECTED_CHANNELS)
        parts = tl.load(sums + row[:, :, None] * HEAD_DIM + channel[None, None, :], part[:, :, None] < slices, 0)
        weights = tl.load(weight + tl.arange(0, HEAD_DIM)[None, :] * HEAD_DIM + channel[:, None]).to(tl.float32)
        projected = tl.dot(tl.sum(parts, 0) / divisor, weights, projected, input_precision="ieee")
    store_rows(means, HEAD_DIM, first, HEAD_DIM, projected)
    tl.store(totals + feature, total)


@triton.jit(do_not_specialize=SIZES)
def route_and_project(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int, weight: tl.tensor,
    scratch: tl.tensor, slice_totals_at: int, k_means_at: int, scores_at: int, lists_at: int,
    means_at: int, totals_at: int,
    heads: int, queries: int, blocks: int, key_blocks: int, kept: int, steps: int, slices: int, scale: float,
    BLOCK_OWN: tl.constexpr, KEY_BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Lists the steps of one query block. A head's first blocks also share out its projection."""
    program, batch, head, first = place(heads, blocks, BLOCK_OWN)
    own_head = program // blocks
    integers = scratch.to(tl.pointer_type(tl.int32))
    scores = integers + scores_at + program * key_blocks
    q_mean = _block_mean(q + batch * q_batch + head * q_head, q_token, first, queries, BLOCK_OWN, HEAD_DIM)
    q_mean = tl.where(scale < 0, -q_mean, q_mean)
    _score_blocks(q_mean, scratch + k_means_at + own_head * key_blocks * HEAD_DIM, scores, key_blocks)
    # Each thread reads scores that others have stored.
    tl.debug_barrier()
    _list_best_steps(scores, integers + lists_at + program * (1 + steps), key_blocks, kept, steps, KEY_BLOCK)

    sums = scratch + own_head * slices * HEAD_DIM * HEAD_DIM
    slice_totals = scratch + slice_totals_at + own_head * slices * HEAD_DIM
    means = (scratch + means_at).to(q.dtype) + own_head * HEAD_DIM * HEAD_DIM
    totals = scratch + totals_at + own_head * HEAD_DIM
    for group in range(first // BLOCK_OWN, HEAD_DIM // PROJECTED_FEATURES, blocks):
        _project_features(sums, slice_totals, weight, means, totals, group * PROJECTED_FEATURES, slices, HEAD_DIM)


@triton.jit(do_not_specialize=SIZES)
def fwd_with_branch(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int,
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    out: tl.tensor, out_batch: int, out_head: int, out_token: int, bias: tl.tensor,
    scratch: tl.tensor, lists_at: int, means_at: int, totals_at: int,
    heads: int, queries: int, keys: int, blocks: int, steps: int, scale: float,
    BLOCK_OWN: tl.constexpr, MAP: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    program, batch, head, first = place(heads, blocks, BLOCK_OWN)
    k += batch * k_batch + head * k_head
    v += batch * v_batch + head * v_head
    own_q = load_rows(q + batch * q_batch + head * q_head, q_token, first, queries, BLOCK_OWN, HEAD_DIM)
    step_list = scratch.to(tl.pointer_type(tl.int32)) + lists_at + program * (1 + steps)
    sparse, _ = attend_block(own_q, k, k_token, v, v_token, step_list + 1, tl.load(step_list), keys, scale)
    means, totals = load_branch((scratch + means_at).to(q.dtype), scratch + totals_at, program // blocks, HEAD_DIM)
    result = sparse + query_branch(own_q, means, totals, MAP) + tl.load(bias + tl.arange(0, HEAD_DIM))[None, :]
    store_rows(out + batch * out_batch + head * out_head, out_token, first, queries, result)
