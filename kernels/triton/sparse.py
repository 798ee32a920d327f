"""Block-sparse attention in 16 bits, forward and backward.

Each program owns one block and walks its list of the other side's steps of 64 tokens. Nothing is added atomically,
so gradients repeat bit for bit.
"""

# Triton reads annotations at run time, so they must not be postponed.
import triton
import triton.language as tl

from .rows import load_rows, place, store_rows

STEP = tl.constexpr(64)
LOG2_E = tl.constexpr(1.4426950408889634)
SIZES = ("heads", "queries", "keys", "blocks", "steps")


@triton.jit(do_not_specialize=["blocks", "steps", "own_size", "other_size"])
def list_steps(
    kept: tl.tensor, head_stride: int, own_stride: int, other_stride: int, lists: tl.tensor, lengths: tl.tensor,
    blocks: int, steps: int, own_size: int, other_size: int, OWN: tl.constexpr,
) -> None:  # fmt: skip
    """Turns a mask of blocks into each program's list. The strides say whether queries or keys own the programs."""
    program = tl.program_id(0).to(tl.int64)
    row = kept + program // blocks * head_stride + program % blocks * OWN // own_size * own_stride
    length = 0
    for first in range(0, steps, 512):
        step = first + tl.arange(0, 512)
        taken = tl.load(row + (step * STEP // other_size).to(tl.int64) * other_stride, step < steps, 0).to(tl.int32)
        tl.store(lists + program * steps + length + tl.cumsum(taken) - 1, step, taken != 0)
        length += tl.sum(taken)
    tl.store(lengths + program, length)


@triton.jit(do_not_specialize=SIZES)
def forward(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int,
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    out: tl.tensor, out_batch: int, out_head: int, out_token: int,
    levels: tl.tensor, lists: tl.tensor, lengths: tl.tensor,
    heads: int, queries: int, keys: int, blocks: int, steps: int, scale: float,
    OWN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`levels` gets each row's log2 of its sum of weights."""
    program, batch, head, first = place(heads, blocks, OWN)
    k += batch * k_batch + head * k_head
    v += batch * v_batch + head * v_head
    own_q = load_rows(q + batch * q_batch + head * q_head, q_token, first, queries, OWN, WIDTH)
    output, total = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN,), tl.float32)
    level = tl.full((OWN,), -3e38, tl.float32)
    for index in range(tl.load(lengths + program)):
        start = tl.load(lists + program * steps + index) * STEP
        octaves = tl.dot(own_q, tl.trans(load_rows(k, k_token, start, keys, STEP, WIDTH))) * (scale * LOG2_E)
        octaves += tl.where(tl.arange(0, STEP) < keys - start, 0, float("-inf"))[None, :]
        top = tl.maximum(level, tl.max(octaves, 1))
        weights, rescale = tl.exp2(octaves - top[:, None]), tl.exp2(level - top)
        total, level = total * rescale + tl.sum(weights, 1), top
        values = load_rows(v, v_token, start, keys, STEP, WIDTH)
        output = tl.dot(weights.to(values.dtype), values, output * rescale[:, None])
    store_rows(out + batch * out_batch + head * out_head, out_token, first, queries, output / total[:, None])
    tl.store(levels + program * OWN + tl.arange(0, OWN), level + tl.log2(total))


@triton.jit(do_not_specialize=SIZES)
def query_gradients(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int,
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    g: tl.tensor, g_batch: int, g_head: int, g_token: int,
    out: tl.tensor, dq: tl.tensor, out_batch: int, out_head: int, out_token: int,
    levels: tl.tensor, overlaps: tl.tensor, lists: tl.tensor, lengths: tl.tensor,
    heads: int, queries: int, keys: int, blocks: int, steps: int, scale: float,
    OWN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`g` is the output's gradient. `overlaps` gets each row's g . out, for `key_gradients`."""
    program, batch, head, first = place(heads, blocks, OWN)
    k += batch * k_batch + head * k_head
    v += batch * v_batch + head * v_head
    own_q = load_rows(q + batch * q_batch + head * q_head, q_token, first, queries, OWN, WIDTH)
    own_g = load_rows(g + batch * g_batch + head * g_head, g_token, first, queries, OWN, WIDTH)
    own_out = load_rows(out + batch * out_batch + head * out_head, out_token, first, queries, OWN, WIDTH)
    overlap = tl.sum(own_g.to(tl.float32) * own_out.to(tl.float32), 1)
    tl.store(overlaps + program * OWN + tl.arange(0, OWN), overlap)
    level = tl.load(levels + program * OWN + tl.arange(0, OWN))
    gradient = tl.zeros((OWN, WIDTH), tl.float32)
    for index in range(tl.load(lengths + program)):
        start = tl.load(lists + program * steps + index) * STEP
        their_k = load_rows(k, k_token, start, keys, STEP, WIDTH)
        their_v = load_rows(v, v_token, start, keys, STEP, WIDTH)
        octaves = tl.dot(own_q, tl.trans(their_k)) * (scale * LOG2_E) - level[:, None]
        # A padding key is zeros, so its weight only has to stay finite.
        d_scores = tl.exp2(tl.minimum(octaves, 0)) * (tl.dot(own_g, tl.trans(their_v)) - overlap[:, None])
        gradient = tl.dot(d_scores.to(their_k.dtype), their_k, gradient)
    store_rows(dq + batch * out_batch + head * out_head, out_token, first, queries, gradient * scale)


@triton.jit(do_not_specialize=SIZES)
def key_gradients(
    q: tl.tensor, q_batch: int, q_head: int, q_token: int,
    k: tl.tensor, k_batch: int, k_head: int, k_token: int,
    v: tl.tensor, v_batch: int, v_head: int, v_token: int,
    g: tl.tensor, g_batch: int, g_head: int, g_token: int,
    dk: tl.tensor, dv: tl.tensor, d_batch: int, d_head: int, d_token: int,
    levels: tl.tensor, overlaps: tl.tensor, rows_per_head: int, lists: tl.tensor, lengths: tl.tensor,
    heads: int, queries: int, keys: int, blocks: int, steps: int, scale: float,
    OWN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A padding query has no gradient, so it adds nothing."""
    program, batch, head, first = place(heads, blocks, OWN)
    q += batch * q_batch + head * q_head
    g += batch * g_batch + head * g_head
    rows = (batch * heads + head) * rows_per_head + tl.arange(0, STEP)
    own_k = load_rows(k + batch * k_batch + head * k_head, k_token, first, keys, OWN, WIDTH)
    own_v = load_rows(v + batch * v_batch + head * v_head, v_token, first, keys, OWN, WIDTH)
    k_gradient, v_gradient = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for index in range(tl.load(lengths + program)):
        start = tl.load(lists + program * steps + index) * STEP
        their_q = load_rows(q, q_token, start, queries, STEP, WIDTH)
        their_g = load_rows(g, g_token, start, queries, STEP, WIDTH)
        level, overlap = tl.load(levels + rows + start), tl.load(overlaps + rows + start)
        weights = tl.exp2(tl.dot(own_k, tl.trans(their_q)) * (scale * LOG2_E) - level[None, :])
        d_scores = weights * (tl.dot(own_v, tl.trans(their_g)) - overlap[None, :])
        v_gradient = tl.dot(weights.to(their_g.dtype), their_g, v_gradient)
        k_gradient = tl.dot(d_scores.to(their_q.dtype), their_q, k_gradient)
    store_rows(dk + batch * d_batch + head * d_head, d_token, first, keys, k_gradient * scale)
    store_rows(dv + batch * d_batch + head * d_head, d_token, first, keys, v_gradient)
