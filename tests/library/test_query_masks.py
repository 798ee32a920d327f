"""Masks that differ between queries, on the quantised kernels themselves."""

import random

import pytest
import torch
from support import on_query_masks
from test_masks import HIDING_VALUES, as_mask, bias_of, causal_bias

from attention_patch import KernelError, attention, last_run
from attention_patch.kernels.testing import fp64

pytestmark = on_query_masks


def regions(queries, keys, count=3):
    """As in regional prompting: each run of queries sees its own run of keys, and the first few keys."""
    query, key = (torch.arange(tokens) * count // tokens for tokens in (queries, keys))
    return (query[:, None] == key) | (torch.arange(keys) < 10)


@pytest.mark.parametrize("hiding", HIDING_VALUES)
def test_regions(kernel, hiding):
    q, k, v = kernel.normal(1, 2, *kernel.size((2000, 3000), (500, 900)), 128)
    visible = regions(q.shape[2], k.shape[2]).to(q.device)
    out = kernel(q, k, v, mask=as_mask(visible, hiding))
    kernel.assert_close(out, fp64.attention(q, k, v, bias=bias_of(visible)))


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(x, marks=pytest.mark.slow) for x in range(8, 24))])
def test_random_masks(kernel, seed):
    kernel.take_turn(seed)
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, key_heads, sharing = pick.choice([(1, 2, 1), (2, 1, 2), (2, 2, 1), (1, 2, 2)])
    queries, keys = pick.choice([2, 128, pick.randint(30, 500)]), pick.choice([256, pick.randint(130, 700)])
    head_dim, dtype = [64, 128, 256, 40][seed % 4], pick.choice([torch.float16, torch.bfloat16])
    head_dim = min(head_dim, kernel.limits.max_head_dim or head_dim)
    q, k, v = kernel.normal(batch, key_heads * sharing, queries, keys, head_dim, key_heads=key_heads, dtype=dtype)
    shape = pick.choice([1, batch]), pick.choice([1, key_heads * sharing]), queries, keys
    mask = torch.rand(shape) < 0.7 if pick.random() < 0.5 else regions(queries, keys).expand(shape).clone()
    mask_dtype = pick.choice([torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64])
    if mask_dtype != torch.bool:
        mask = (torch.randn(shape) * pick.choice([0, 1]) + 5 * torch.randn(queries, 1) + bias_of(mask)).to(mask_dtype)
    mask = (mask.mT.contiguous().mT if pick.random() < 0.3 else mask).to(q.device)
    causal = pick.random() < 0.3
    bias = (bias_of(mask) if mask_dtype == torch.bool else mask.double()) + (causal_bias(q, k) if causal else 0)

    out, lse = kernel(q, k, v, mask=mask, causal=causal, return_lse=True)
    kernel.assert_close(out, fp64.attention(q, k, v, bias=bias))
    torch.testing.assert_close(lse.double(), fp64.lse(q, k, bias), atol=0.08, rtol=0)
    assert torch.equal(kernel(q, k, v, mask=mask, causal=causal), out)


@pytest.mark.parametrize("hiding", HIDING_VALUES[:2])
def test_queries_that_see_no_key_give_zeros(kernel, hiding):
    q, k, v = kernel.normal(1, 2, 400, 300, 64)
    sees = ((torch.arange(400) < 100) | (torch.arange(400) > 300))[:, None].to(q.device)
    out, lse = kernel(q, k, v + 1, mask=as_mask(sees, hiding), return_lse=True)
    kernel.assert_close(out, fp64.attention(q, k, v + 1, bias=bias_of(sees)))
    assert torch.equal(lse.isfinite(), sees.T.expand_as(lse))


def test_a_row_that_is_all_minus_10_000_sees_every_key(kernel):
    q, k, v = kernel.normal(1, 1, 200, 300, 64)
    mask = as_mask(regions(200, 300), -10_000.0, torch.float32).to(q.device)
    mask[150:] = -10_000
    kernel.assert_close(kernel(q, k, v, mask=mask), fp64.attention(q, k, v, bias=mask))


def test_keys_that_no_query_sees_leave_no_trace(kernel):
    q, k, v = kernel.normal(1, 2, 200, 500, 64)
    is_padding = torch.arange(500, device=q.device) % 50 > 40
    mask = regions(200, 500).to(q.device) & ~is_padding
    out = kernel(q, k, v, mask=mask)
    k[:, :, is_padding] = v[:, :, is_padding] = torch.nan
    assert torch.equal(kernel(q, k, v, mask=mask), out)


def test_a_nan_in_the_mask_spoils_its_row_alone(kernel):
    q, k, v = kernel.normal(1, 1, 200, 300, 64)
    mask = torch.zeros(200, 300).to(q)
    mask[77, 140] = torch.nan
    assert kernel(q, k, v, mask=mask)[0, 0].isnan().any(1).nonzero().tolist() == [[77]]


def test_sla_skips_nothing_and_says_so(kernel):
    q, k, v = kernel.normal(1, 1, 300, 700, 64)
    mask = regions(300, 700).to(q.device)
    with kernel.alone():
        out = attention(q, k, v, mode="sla", mask=mask)
        assert (last_run().kernel, last_run().exact_share) == (f"{kernel.mode} on {kernel.backend}", 1)
        assert "differs between queries" in last_run().reason
        with pytest.raises(KernelError, match="differs between queries"):
            attention(q, k, v, mode="sla", mask=mask, strict=True)
    kernel.assert_close(out, fp64.attention(q, k, v, bias=bias_of(mask)))
