"""Block-sparse attention in 16 bits, forward and backward.

Each program owns one block and walks its list of the other side's steps of 64 tokens. Nothing is added atomically,
so gradients repeat bit for bit.
"""

# Triton reads annotations at run time, so they must not be postponed.
import triton
import triton.language as tl

from .common import LOG2_E, load_rows, place, store_rows

BLOCK_OTHER = tl.constexpr(64)
SIZES = ("heads", "queries", "keys", "blocks", "steps")


@triton.jit(do_not_specialize=["blocks", "steps", "own_size", "other_size"])
def list_steps(
    kept: tl.tensor, head_stride: int, own_stride: int, other_stride: int, lists: tl.tensor, lengths: tl.tensor,
    blocks: int, steps: int, own_size: int, other_size: int, BLOCK_OWN: tl.constexpr,
) -> None:  # fmt: skip
    """Turns a mask of blocks into each program's list. The strides say whether queries or keys own the programs."""
    program = tl.program_id(0).to(tl.int64)
    row = kept + program // blocks * head_stride + program % blocks * BLOCK_OWN // own_size * own_stride
    length = 0
    for first in range(0, steps, 512):
        step = first + tl.arange(0, 512)
        taken = tl.load(row + (step * BLOCK_OTHER // other_size).to(tl.int64) * other_stride, step < steps, 0).to(
            tl.int32
        )
        tl.store(lists + program * steps + length + tl.cumsum(taken) - 1, step, taken != 0)
        length += tl.sum(taken)
    tl.store(lengths + program, length)


@triton.jit
def attend_block(
    own_q: tl.tensor, k: tl.tensor, k_token: int, v: tl.tensor, v_token: int,
    step_list: tl.tensor, length: tl.tensor, keys: int, scale: float,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The block's output, and each row's log2 of its sum of weights."""
    BLOCK_OWN: tl.constexpr = own_q.shape[0]
    HEAD_DIM: tl.constexpr = own_q.shape[1]
    acc_o, row_sum = tl.zeros((BLOCK_OWN, HEAD_DIM), tl.float32), tl.zeros((BLOCK_OWN,), tl.float32)
    row_max = tl.full((BLOCK_OWN,), -3e38, tl.float32)
    for index in range(length):
        start = tl.load(step_list + index) * BLOCK_OTHER
        their_k = load_rows(k, k_token, start, keys, BLOCK_OTHER, HEAD_DIM)
        scores_log2 = tl.dot(own_q, tl.trans(their_k)) * (scale * LOG2_E)
        scores_log2 += tl.where(tl.arange(0, BLOCK_OTHER) < keys - start, 0, float("-inf"))[None, :]
        new_max = tl.maximum(row_max, tl.max(scores_log2, 1))
        probs, rescale = tl.exp2(scores_log2 - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum, row_max = row_sum * rescale + tl.sum(probs, 1), new_max
        values = load_rows(v, v_token, start, keys, BLOCK_OTHER, HEAD_DIM)
        acc_o = tl.dot(probs.to(values.dtype), values, acc_o * rescale[:, None])
    return acc_o / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit(do_not_specialize=SIZES)
def fwd(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int,
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    out: tl.tensor, out_batch: int, out_head: int, out_token: int,
    lse_log2: tl.tensor, lists: tl.tensor, lengths: tl.tensor,
    heads: int, queries: int, keys: int, blocks: int, steps: int, scale: float,
    BLOCK_OWN: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    program, batch, head, first = place(heads, blocks, BLOCK_OWN)
    k += batch * k_batch + head * k_head
    v += batch * v_batch + head * v_head
    own_q = load_rows(q + batch * q_batch + head * q_head, q_token, first, queries, BLOCK_OWN, HEAD_DIM)
    length = tl.load(lengths + program)
    rows, row_lse = attend_block(own_q, k, k_token, v, v_token, lists + program * steps, length, keys, scale)
    store_rows(out + batch * out_batch + head * out_head, out_token, first, queries, rows)
    tl.store(lse_log2 + program * BLOCK_OWN + tl.arange(0, BLOCK_OWN), row_lse)


@triton.jit(do_not_specialize=SIZES)
def bwd_dq(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int,
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    do: tl.tensor, do_batch: int, do_head: int, do_token: int,
    out: tl.tensor, dq: tl.tensor, out_batch: int, out_head: int, out_token: int,
    lse_log2: tl.tensor, delta: tl.tensor, lists: tl.tensor, lengths: tl.tensor,
    heads: int, queries: int, keys: int, blocks: int, steps: int, scale: float,
    BLOCK_OWN: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """`do` is the output's gradient. `delta` gets each row's do . out, for `bwd_dkdv`."""
    program, batch, head, first = place(heads, blocks, BLOCK_OWN)
    k += batch * k_batch + head * k_head
    v += batch * v_batch + head * v_head
    own_q = load_rows(q + batch * q_batch + head * q_head, q_token, first, queries, BLOCK_OWN, HEAD_DIM)
    own_do = load_rows(do + batch * do_batch + head * do_head, do_token, first, queries, BLOCK_OWN, HEAD_DIM)
    own_out = load_rows(out + batch * out_batch + head * out_head, out_token, first, queries, BLOCK_OWN, HEAD_DIM)
    row_delta = tl.sum(own_do.to(tl.float32) * own_out.to(tl.float32), 1)
    tl.store(delta + program * BLOCK_OWN + tl.arange(0, BLOCK_OWN), row_delta)
    row_lse = tl.load(lse_log2 + program * BLOCK_OWN + tl.arange(0, BLOCK_OWN))
    gradient = tl.zeros((BLOCK_OWN, HEAD_DIM), tl.float32)
    for index in range(tl.load(lengths + program)):
        start = tl.load(lists + program * steps + index) * BLOCK_OTHER
        their_k = load_rows(k, k_token, start, keys, BLOCK_OTHER, HEAD_DIM)
        their_v = load_rows(v, v_token, start, keys, BLOCK_OTHER, HEAD_DIM)
        scores_log2 = tl.dot(own_q, tl.trans(their_k)) * (scale * LOG2_E) - row_lse[:, None]
        # A padding key is zeros, so its weight only has to stay finite.
        d_scores = tl.exp2(tl.minimum(scores_log2, 0)) * (tl.dot(own_do, tl.trans(their_v)) - row_delta[:, None])
        gradient = tl.dot(d_scores.to(their_k.dtype), their_k, gradient)
    store_rows(dq + batch * out_batch + head * out_head, out_token, first, queries, gradient * scale)


@triton.jit(do_not_specialize=SIZES)
def bwd_dkdv(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int,
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    do: tl.tensor, do_batch: int, do_head: int, do_token: int,
    dk: tl.tensor, dv: tl.tensor, d_batch: int, d_head: int, d_token: int,
    lse_log2: tl.tensor, delta: tl.tensor, rows_per_head: int, lists: tl.tensor, lengths: tl.tensor,
    heads: int, queries: int, keys: int, blocks: int, steps: int, scale: float,
    BLOCK_OWN: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """A padding query has no gradient, so it adds nothing."""
    program, batch, head, first = place(heads, blocks, BLOCK_OWN)
    q += batch * q_batch + head * q_head
    do += batch * do_batch + head * do_head
    rows = (batch * heads + head) * rows_per_head + tl.arange(0, BLOCK_OTHER)
    own_k = load_rows(k + batch * k_batch + head * k_head, k_token, first, keys, BLOCK_OWN, HEAD_DIM)
    own_v = load_rows(v + batch * v_batch + head * v_head, v_token, first, keys, BLOCK_OWN, HEAD_DIM)
    k_gradient, v_gradient = tl.zeros((BLOCK_OWN, HEAD_DIM), tl.float32), tl.zeros((BLOCK_OWN, HEAD_DIM), tl.float32)
    for index in range(tl.load(lengths + program)):
        start = tl.load(lists + program * steps + index) * BLOCK_OTHER
        their_q = load_rows(q, q_token, start, queries, BLOCK_OTHER, HEAD_DIM)
        their_do = load_rows(do, do_token, start, queries, BLOCK_OTHER, HEAD_DIM)
        row_lse, row_delta = tl.load(lse_log2 + rows + start), tl.load(delta + rows + start)
        probs = tl.exp2(tl.dot(own_k, tl.trans(their_q)) * (scale * LOG2_E) - row_lse[None, :])
        d_scores = probs * (tl.dot(own_v, tl.trans(their_do)) - row_delta[None, :])
        v_gradient = tl.dot(probs.to(their_do.dtype), their_do, v_gradient)
        k_gradient = tl.dot(d_scores.to(their_q.dtype), their_q, k_gradient)
    store_rows(dk + batch * d_batch + head * d_head, d_token, first, keys, k_gradient * scale)
    store_rows(dv + batch * d_batch + head * d_head, d_token, first, keys, v_gradient)
