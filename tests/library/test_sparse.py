"""sla against top-k block attention in fp64, on every back end that this machine has."""

import random

import pytest
import torch

from attention_patch import last_run
from attention_patch.kernels.call.blocks import MAX_PINNED_RANGES, Blocks
from attention_patch.kernels.testing import fp64

both_kinds = pytest.mark.parametrize("skipped", ["drop", "summarize"])


def assert_matches(kernel, q, k, v, sparsity, skipped, **blocks):
    out = kernel(q, k, v, "sla", sparsity=sparsity, skipped=skipped, **blocks)
    assert last_run().mode == "sla"
    assert last_run().exact_share == pytest.approx(float(fp64.kept_blocks(q, k, sparsity, **blocks).double().mean()))
    kernel.assert_close(out, fp64.sparse_attention(q, k, v, sparsity, skipped, **blocks), skipped)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_unit_normal(kernel, skipped, dtype, head_dim):
    assert_matches(kernel, *kernel.normal(2, 2, kernel.size(1100, 140), 2600, head_dim, dtype=dtype), 0.8, skipped)


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes(kernel, seed):
    kernel.take_turn(seed)
    pick = random.Random(seed)
    key_heads, queries, keys = pick.randint(1, 2), pick.randint(16, kernel.size(1300, 300)), pick.randint(129, 5000)
    heads = key_heads * pick.choice([1, 3])
    inputs = kernel.normal(pick.randint(1, 2), heads, queries, keys, pick.choice([64, 128]), key_heads=key_heads)
    assert_matches(kernel, *inputs, pick.uniform(0.05, 0.98), pick.choice(["drop", "summarize"]))


@both_kinds
@pytest.mark.parametrize("keys", [16_385, 20_160, 33_600])
def test_blocks_that_differ_over_several_tiles_of_summaries(kernel, skipped, keys):
    q, k, v = kernel.normal(1, 2, kernel.size(300, 40), keys, 64)
    for x in (k, v):
        x += torch.randn(1, 2, keys // 128 + 1, 64).to(x).repeat_interleave(128, 2)[:, :, :keys] / 2
    assert_matches(kernel, q, k, v, 0.9, skipped)


def test_a_ragged_block_is_summarised_at_its_own_size(kernel):
    q, k, v = kernel.normal(1, 1, 128, 128 + 16, 64)
    q[:], k[:, :, :128], k[:, :, 128:], v[:, :, :128], v[:, :, 128:] = 0.01, 0.01, -0.01, 0, 1
    out = kernel(q, k, v, "sla", sparsity=0.5, skipped="summarize")
    assert fp64.worst_row_error(out, torch.full_like(out, 16 / 144).double()) < 0.02


@pytest.mark.parametrize(("keys", "sparsity", "kept"), [(512, 0.9, 1), (1280, 0.9, 1), (1280, 0.7, 3), (8192, 0.5, 32)])
def test_how_many_blocks_are_kept_when_all_tie(kernel, keys, sparsity, kept):
    q, k, v = kernel.normal(1, 1, 130, keys, 64)
    v[:] = torch.eye(64)[: keys // 128].repeat_interleave(128, 0)
    out = kernel(q * 0, k, v, "sla", sparsity=sparsity, skipped="drop")
    assert ((out > 0.5 / kept) == (torch.arange(64, device=out.device) < kept)).all()


@both_kinds
def test_sparsity_zero_is_the_dense_kernel(kernel, skipped):
    q, k, v = kernel.normal(1, 2, 400, 900, 128)
    assert torch.equal(kernel(q, k, v, "sla", sparsity=0, skipped=skipped), kernel(q, k, v))


def test_a_negative_scale_keeps_the_blocks_that_it_favours(kernel):
    q, k, v = kernel.normal(1, 2, 400, 2000, 64)
    out = kernel(q, k, v, "sla", sparsity=0.7, skipped="drop", scale=-1 / 8)
    assert fp64.error(out, fp64.sparse_attention(-q, k, v, 0.7, "drop")) <= kernel.max_error


@both_kinds
def test_nan_keys_end_in_nan_and_not_in_a_hang(kernel, skipped):
    q, k, v = kernel.normal(1, 1, 200, 2000, 64)
    assert kernel(q, k * torch.nan, v, "sla", skipped=skipped).isnan().all()


@both_kinds
def test_padding_is_neither_chosen_nor_summarised(kernel, skipped):
    q, k, v = kernel.normal(1, 2, 300, 2560, 64)
    k[:, :, 1200:], v[:, :, 1200:] = 5 * q.mean(2, keepdim=True).sign(), 1000
    mask = torch.arange(2560, device=q.device) < 1200
    out = kernel(q, k, v, "sla", sparsity=0.8, skipped=skipped, mask=mask)
    exact = fp64.sparse_attention(q, k[:, :, :1200], v[:, :, :1200], 0.6, skipped)
    kernel.assert_close(out, exact, skipped)


@both_kinds
def test_unequal_lengths_with_more_queries_than_one_router_takes(kernel, skipped):
    assert_matches(kernel, *kernel.normal(1, 1, kernel.size(4680, 520), 9360, 64), 0.9, skipped)


@both_kinds
@pytest.mark.parametrize("block_size", [(128, 64), (64, 128), (64, 64)])
@pytest.mark.parametrize(("keys", "head_dim"), [(9000, 64), (1400, 128), (1500, 128)])
def test_blocks_of_64(kernel, skipped, block_size, keys, head_dim):
    assert_matches(
        kernel, *kernel.normal(1, 2, kernel.size(450, 140), keys, head_dim), 0.82, skipped, block_size=block_size
    )


@pytest.mark.parametrize("regroup", [False, True])
def test_every_row_sees_a_prefix_that_is_to_be_kept(kernel, regroup):
    """Its block's mean hides it from the router, so top-k alone would lose it."""
    q, k, v = kernel.normal(1, 1, kernel.size(640, 384), 19 + 8192, 64)
    q[..., 0], k[:, :, :19, 0], k[:, :, 19:128, 0], v[:, :, :19] = 8, 10, -8, 5
    exact = fp64.attention(q, k, v)
    assert fp64.error(kernel(q, k, v, "sla", sparsity=0.9), exact) > 0.5
    assert fp64.worst_row_error(kernel(q, k, v, "sla", sparsity=0.9, keep=[(0, 19)], regroup=regroup), exact) < 0.1


@pytest.mark.parametrize("seed", range(8))
def test_random_ranges_to_keep(kernel, seed):
    kernel.take_turn(seed)
    pick = random.Random(seed)
    tokens = pick.randint(*kernel.size((1500, 2000), (1000, 1200)))
    keep = [(start, start + pick.randint(0, 140)) for start in pick.sample(range(tokens - 140), pick.randint(1, 3))]
    blocks = {"keep": keep + [(tokens - 3, tokens)] * (seed % 2), "block_size": (128, pick.choice([64, 128]))}
    inputs = kernel.normal(kernel.size(2, 1), 2, tokens, tokens, 64, key_heads=pick.randint(1, 2))
    assert_matches(kernel, *inputs, 0.8, pick.choice(["drop", "summarize"]), **blocks)


def test_keeping_everything_is_the_dense_kernel(kernel):
    q, k, v = kernel.normal(1, 2, 900, 900, 64)
    assert torch.equal(kernel(q, k, v, "sla", keep=[(0, 500), (400, 900)], regroup=True), kernel(q, k, v))
    assert last_run().exact_share == 1


def test_more_ranges_than_a_kernel_holds_are_all_kept():
    keep = [(start, start + 1) for start in random.Random(0).sample(range(100_000), 30)]
    blocks = Blocks.keeping(100_000, 128, keep)
    pinned = blocks.is_pinned("cpu")
    assert len(blocks.pinned) == MAX_PINNED_RANGES and all(pinned[start // 128] for start, _ in keep)
    assert blocks.free_tokens == (~pinned).repeat_interleave(128)[:100_000].sum()
