"""sla against top-k block attention in fp64, on every back end that this machine has."""

import random

import pytest
import torch
from support import MAX_ERROR, MAX_ROW_ERROR, MAX_SUMMARIZE_ERROR

from tools import fp64

both_kinds = pytest.mark.parametrize("skipped", ["drop", "summarize"])


def assert_matches(backend, q, k, v, sparsity, skipped):
    out = backend(q, k, v, "sla", sparsity=sparsity, skipped=skipped)
    exact = fp64.sparse_attention(q, k, v, sparsity, skipped)
    assert fp64.error(out, exact) <= (MAX_SUMMARIZE_ERROR if skipped == "summarize" else MAX_ERROR)
    assert fp64.worst_row_error(out, exact) <= MAX_ROW_ERROR


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_unit_normal(backend, skipped, dtype, head_dim):
    assert_matches(backend, *backend.normal(2, 2, 1100, 2600, head_dim, dtype=dtype), 0.8, skipped)


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes(backend, seed):
    pick = random.Random(seed)
    key_heads, queries, keys = pick.randint(1, 2), pick.randint(16, 1300), pick.randint(129, 5000)
    heads = key_heads * pick.choice([1, 3])
    inputs = backend.normal(pick.randint(1, 2), heads, queries, keys, pick.choice([64, 128]), key_heads=key_heads)
    assert_matches(backend, *inputs, pick.uniform(0.05, 0.98), pick.choice(["drop", "summarize"]))


@both_kinds
@pytest.mark.parametrize("keys", [16_385, 20_160, 33_600])
def test_blocks_that_differ_over_several_tiles_of_summaries(backend, skipped, keys):
    q, k, v = backend.normal(1, 2, 300, keys, 64)
    for x in (k, v):
        x += torch.randn(1, 2, keys // 128 + 1, 64).to(x).repeat_interleave(128, 2)[:, :, :keys] / 2
    assert_matches(backend, q, k, v, 0.9, skipped)


def test_a_ragged_block_is_summarised_at_its_own_size(backend):
    q, k, v = backend.normal(1, 1, 128, 128 + 16, 64)
    q[:], k[:, :, :128], k[:, :, 128:], v[:, :, :128], v[:, :, 128:] = 0.01, 0.01, -0.01, 0, 1
    out = backend(q, k, v, "sla", sparsity=0.5, skipped="summarize")
    assert fp64.worst_row_error(out, torch.full_like(out, 16 / 144).double()) < 0.02


@pytest.mark.parametrize(("keys", "sparsity", "kept"), [(512, 0.9, 1), (1280, 0.9, 1), (1280, 0.7, 3), (8192, 0.5, 32)])
def test_how_many_blocks_are_kept_when_all_tie(backend, keys, sparsity, kept):
    q, k, v = backend.normal(1, 1, 130, keys, 64)
    v[:] = torch.eye(64)[: keys // 128].repeat_interleave(128, 0)
    out = backend(q * 0, k, v, "sla", sparsity=sparsity, skipped="drop")
    assert ((out > 0.5 / kept) == (torch.arange(64, device=out.device) < kept)).all()


@both_kinds
def test_sparsity_zero_is_sage2(backend, skipped):
    q, k, v = backend.normal(1, 2, 400, 900, 128)
    assert torch.equal(backend(q, k, v, "sla", sparsity=0, skipped=skipped), backend(q, k, v, "sage2"))


def test_a_negative_scale_keeps_the_blocks_that_it_favours(backend):
    q, k, v = backend.normal(1, 2, 400, 2000, 64)
    out = backend(q, k, v, "sla", sparsity=0.7, skipped="drop", scale=-1 / 8)
    assert fp64.error(out, fp64.sparse_attention(-q, k, v, 0.7, "drop")) <= MAX_ERROR


@both_kinds
def test_nan_keys_end_in_nan_and_not_in_a_hang(backend, skipped):
    q, k, v = backend.normal(1, 1, 200, 2000, 64)
    assert backend(q, k * torch.nan, v, "sla", skipped=skipped).isnan().all()
