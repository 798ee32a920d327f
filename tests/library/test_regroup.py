"""Regrouping is a permutation that gathers alike tokens, and sla on it is sla on the permuted tokens."""

import random

import pytest
import torch
from support import on_kernels_where

from attention_patch.kernels.testing import fp64


def mixed_kinds(kernel, tokens, kinds, head_dim, queries=None):
    """Each query attends almost only to the keys of its own kind, which lie anywhere."""
    q, k, v = kernel.normal(1, kernel.size(2, 1), queries or tokens, tokens, head_dim)
    # The kinds lie on a grid with unequal sides, as features of different strengths would.
    sides = torch.linalg.qr(torch.randn(head_dim, head_dim))[0][:4] * torch.tensor([[6.0], [4.5], [3.5], [2.7]])
    of_keys = torch.randperm(tokens) % kinds
    for x, its_kinds in ((q, torch.randperm(queries) % kinds if queries else of_keys), (k, of_keys)):
        bits = its_kinds[:, None] >> torch.arange(4) & 1
        x.mul_(0.3).add_(((2.0 * bits - 1) @ sides * (head_dim / 64) ** 0.25).to(x))
    return q, k, v


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("has_one_order", [True, False], ids=["one order", "two"])
def test_it_finds_the_keys_that_top_k_alone_cannot(kernel, head_dim, has_one_order):
    keys = kernel.size(4096, 2048)
    q, k, v = mixed_kinds(kernel, keys, 16, head_dim, None if has_one_order else keys // 2)
    exact = fp64.attention(q, k, v)
    plain, regrouped = (kernel(q, k, v, "sla", sparsity=0.75, regroup=on) for on in (False, True))
    assert fp64.error(regrouped, exact) < 0.06 < 0.4 < fp64.error(plain, exact)
    assert torch.equal(regrouped, kernel(q, k, v, "sla", sparsity=0.75, regroup=True))


@pytest.mark.parametrize("seed", range(12))
def test_random_calls_are_sla_on_a_permutation(kernel, seed):
    kernel.take_turn(seed)
    pick = random.Random(seed)
    key_heads, queries = pick.randint(1, 2), pick.randint(300, kernel.size(1500, 400))
    keys = pick.randint(*kernel.size((2000, 5000), (1600, 2000)))
    heads, queries = (key_heads, keys // 2) if seed % 2 else (key_heads * pick.choice([1, 3]), queries)
    keys = queries if seed % 2 else keys
    shape = pick.randint(1, 2), heads, queries, keys, pick.choice([40, 64, 128])
    q, k, v = kernel.normal(*shape, key_heads=key_heads, dtype=pick.choice([torch.float16, torch.bfloat16]))
    keep = pick.choice([[], [(0, 19)], [(130, 140), (keys - 100, keys)]])
    blocks = {"keep": keep, "block_size": pick.choice([(128, 128), (128, 128), (128, 64), (64, 64)])}
    # test_units.py has the summaries of the kernels that gather units.
    skipped = "drop" if kernel.gathers_units else pick.choice(["drop", "summarize"])
    out = kernel(q, k, v, "sla", sparsity=0.7, skipped=skipped, regroup=True, **blocks)

    choices = kernel.regrouped(q, k, v, sparsity=0.7, skipped=skipped, **blocks).choices
    pinned = []
    for order in choices[:2]:
        tokens = order.shape[2]
        positions = torch.arange(tokens, device=order.device)
        assert (order.sort().values == positions).all() and (order != positions).any()
        kept = [token for start, stop in keep for token in range(start, min(stop, tokens))]
        assert (order[..., tokens - len(kept) :] == positions[kept]).all()
        multiple = max(blocks["block_size"])
        pinned.append([((tokens - len(kept)) // multiple * multiple, tokens)] if kept else [])
    queries, keys = choices[:2]
    q, k, v, out = map(fp64.rows_in_order, (q, k, v, out), (queries, keys, keys, queries))
    exact = fp64.sparse_attention(q, k, v, 0.7, skipped, blocks["block_size"], pinned[1], choices.probes, pinned[0])
    kernel.assert_close(out, exact, skipped)


@pytest.mark.parametrize("scale", [0.125, -0.125])
def test_summaries_are_exact_where_the_queries_agree(kernel, scale):
    """Plain means lose most of a skipped block's weight here."""
    q, k, v = kernel.normal(1, kernel.size(2, 1), 2000, 2000, 64)
    q[:], v = 1.5 * q[:, :, :1], v + k
    mask = torch.randn(2000).to(q).masked_fill(torch.arange(2000, device=q.device) % 7 == 0, -torch.inf)
    exact, options = fp64.attention(q, k, v, scale, mask), {"sparsity": 0.9, "scale": scale, "mask": mask}
    assert fp64.error(kernel(q, k, v, "sla", **options), exact) > 0.3
    assert fp64.error(kernel(q, k, v, "sla", regroup=True, **options), exact) < 0.05


def test_the_lse_follows_its_row(kernel):
    q, k, v = mixed_kinds(kernel, 2048, 16, 64)
    q *= torch.rand(2048, 1).to(q) / 4 + 1
    _, lse = kernel(q, k, v, "sla", sparsity=0.5, regroup=True, return_lse=True)
    torch.testing.assert_close(lse.double(), fp64.lse(q, k), atol=0.1, rtol=0)


def test_hidden_keys_change_nothing(kernel):
    q, k, v = mixed_kinds(kernel, 2048, 16, 64)
    mask = (torch.arange(2048) % 5 > 0).to(q.device)
    out = kernel(q, k, v, "sla", sparsity=0.5, regroup=True, mask=mask)
    # The queries of hidden keys count as padding and are not regrouped, so only fine summaries serve them well.
    rows = slice(None) if kernel.gathers_units else mask
    assert fp64.error(out[:, :, rows], fp64.attention(q[:, :, rows], k[:, :, mask], v[:, :, mask])) < 0.1
    k[:, :, ~mask], v[:, :, ~mask] = torch.nan, 1000
    assert torch.equal(out, kernel(q, k, v, "sla", sparsity=0.5, regroup=True, mask=mask))


@pytest.mark.parametrize("fill", [0, 3e4, torch.inf, torch.nan])
def test_tokens_that_cannot_be_told_apart_are_still_each_taken_once(kernel, fill):
    q, k, v = kernel.normal(1, 1, 700, 3000, 64)
    out = kernel(q.fill_(fill), k.fill_(fill), v, "sla", regroup=True)
    orders = kernel.regrouped(q, k, v).choices
    assert all((order.sort().values == torch.arange(order.shape[2], device=q.device)).all() for order in orders[:2])
    assert out.isfinite().all() == q.isfinite().all()


@pytest.mark.parametrize(
    "options", [{"mode": None}, {}, {"skipped": "drop"}, {"regroup": True, "skipped": "drop"}], ids=str
)
def test_one_query_that_is_nan_leaves_the_other_rows_finite(kernel, options):
    q, k, v = kernel.normal(1, 1, 1024, 1024, 64)
    q[0, 0, 632, 9] = torch.nan
    out = kernel(q, k, v, **{"mode": "sla", "sparsity": 0.5 * (options != {"mode": None})} | options)
    assert out[0, 0].isnan().any(1).nonzero().flatten().tolist() == [632]


@on_kernels_where(lambda limits: limits.follows_order)
def test_sharing_a_run_among_ctas_changes_nothing(kernel, monkeypatch):
    q, k, v = kernel.normal(2, 1, 200, 5001, 64)
    mask = torch.arange(5001, device=q.device) < q.new_tensor([5001, 200], dtype=torch.int32).view(2, 1, 1, 1)
    alone = kernel.regrouped(q, k, v, mask).choices.key_order
    monkeypatch.setattr("attention_patch.kernels.backends.cuda.regroup.MIN_SHARED_RUN", 0)
    assert torch.equal(kernel.regrouped(q, k, v, mask).choices.key_order, alone)
