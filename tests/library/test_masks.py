"""Causal masks, key masks and block masks on the quantised kernels themselves."""

import random

import pytest
import torch

from attention_patch.kernels.testing import fp64

HIDING_VALUES = [False, -torch.inf, -10_000.0, torch.finfo(torch.bfloat16).min]


def bias_of(visible):
    return visible.double().log()


def causal_bias(q, k):
    return bias_of(torch.ones(q.shape[2], k.shape[2], device=q.device).tril())


def block_bias(blocks, size, q, k):
    return bias_of(
        blocks.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)[..., : q.shape[2], : k.shape[2]]
    )


def as_mask(visible, hiding, dtype=torch.bfloat16):
    return visible if hiding is False else torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, hiding)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (129, 129), (1000, 1000), (700, 300), (300, 700)])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_causal(kernel, queries, keys, head_dim):
    q, k, v = kernel.normal(kernel.size(2, 1), 2, queries, keys, head_dim)
    kernel.assert_close(kernel(q, k, v, causal=True), fp64.attention(q, k, v, bias=causal_bias(q, k)))


@pytest.mark.parametrize("hiding", HIDING_VALUES)
@pytest.mark.parametrize("pattern", ["first half", "last half", "every other"])
def test_hidden_keys_leave_no_trace(kernel, hiding, pattern):
    q, k, v = kernel.normal(2, 2, kernel.size(200, 70), 1000, 128)
    key = torch.arange(1000, device=q.device)
    visible = {"first half": key >= 500, "last half": key < 500, "every other": key % 2 == 0}[pattern]
    exact = fp64.attention(q, k[:, :, visible], v[:, :, visible])
    k[:, :, ~visible], v[:, :, ~visible] = 300, 1000
    out = kernel(q, k, v, mask=as_mask(visible, hiding))
    kernel.assert_close(out, exact)
    k[:, :, ~visible] = v[:, :, ~visible] = torch.nan
    assert torch.equal(kernel(q, k, v, mask=as_mask(visible, hiding)), out)


@pytest.mark.parametrize("hiding", HIDING_VALUES[:2])
def test_a_sequence_with_no_visible_key_gives_zeros(kernel, hiding):
    q, k, v = kernel.normal(3, 2, 100, 400, 64)
    visible = torch.arange(400, device=q.device) < torch.tensor([400, 0, 1], device=q.device).view(3, 1, 1, 1)
    out, lse = kernel(q, k, v + 1, mask=as_mask(visible, hiding), return_lse=True)
    kernel.assert_close(out, fp64.attention(q, k, v + 1, bias=bias_of(visible)))
    assert (lse[1] == -torch.inf).all() and lse[[0, 2]].isfinite().all()


def test_a_mask_of_any_values_on_each_head(kernel):
    q, k, v = kernel.normal(2, 3, 200, 2000, 64)
    mask = torch.randn(2, 3, 1, 2000).to(q) + 7
    out, lse = kernel(q, k, v, mask=mask.expand(-1, -1, 200, -1), return_lse=True)
    kernel.assert_close(out, fp64.attention(q, k, v, bias=mask))
    assert (lse - fp64.lse(q, k, mask)).abs().max() <= 0.04


def test_a_strong_key_under_a_strong_bias_still_counts(kernel):
    q, k, v = kernel.normal(1, 1, 64, 128, 64)
    mask = torch.zeros(128).to(q)
    q[:], k[:], k[:, :, 5], mask[5] = 1, 0, 3, -20
    assert fp64.error(kernel(q, k, v, mask=mask), fp64.attention(q, k, v, bias=mask)) <= 2 * kernel.max_error


@pytest.mark.parametrize("size", [(128, 128), (128, 64), (64, 64), (192, 128), (256, 192)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
def test_block_mask(kernel, size, dtype):
    queries, keys = kernel.size((700, 4500), (300, 900))
    q, k, v = kernel.normal(2, 2, queries, keys, 128)
    blocks = torch.rand(2, 2, -(-queries // size[0]), -(-keys // size[1]), device=q.device) < 0.3
    blocks[:, :, 1] = False
    out = kernel(q, k, v, block_mask=blocks.to(dtype), block_size=size)
    kernel.assert_close(out, fp64.attention(q, k, v, bias=block_bias(blocks, size, q, k)))


def test_loud_tiles_do_not_reach_the_queries_that_cannot_see_them(kernel):
    q, k, v = kernel.normal(1, 2, 1024, 1024, 128)
    v[:, :, 512:] += 1000
    kernel.assert_close(
        kernel(q, k, v, causal=True)[:, :, :512], fp64.attention(q, k, v, bias=causal_bias(q, k))[:, :, :512]
    )
    blocks = (torch.arange(8, device=q.device) < 4)[None]
    kernel.assert_close(kernel(q, k, v, block_mask=blocks), fp64.attention(q, k[:, :, :512], v[:, :, :512]))


@pytest.mark.parametrize("seed", range(24))
def test_random_mixtures(kernel, seed):
    kernel.take_turn(seed)
    pick = random.Random(seed)
    batch, key_heads, queries, keys = (
        pick.randint(1, 3),
        pick.randint(1, 2),
        pick.randint(30, 700),
        pick.randint(30, 900),
    )
    heads = key_heads * pick.choice([1, 2])
    q, k, v = kernel.normal(batch, heads, queries, keys, pick.choice([48, 64, 128]), key_heads=key_heads)
    options, bias = {}, torch.zeros(batch, heads, queries, keys, dtype=torch.float64, device=q.device)
    if pick.random() < 0.5:
        options["causal"] = True
        bias += causal_bias(q, k)
    if pick.random() < 0.6:
        visible = (torch.rand(pick.choice([1, batch]), 1, 1, keys) < 0.7).to(q.device)
        options["mask"] = as_mask(visible, pick.choice(HIDING_VALUES[:2]), torch.float32)
        bias += bias_of(visible)
    if pick.random() < 0.5:
        size = (128 >> seed % 2, pick.choice([64, 128]))
        blocks = (torch.rand(pick.choice([1, heads]), -(-queries // size[0]), -(-keys // size[1])) < 0.8).to(q.device)
        blocks[..., 0, 0] = True
        options |= {"block_mask": blocks, "block_size": size}
        bias += block_bias(blocks, size, q, k)
    out, lse = kernel(q, k, v, return_lse=True, **options)
    kernel.assert_close(out, fp64.attention(q, k, v, bias=bias))
    # A row of a few keys has the whole of their scores' rounding in its lse.
    torch.testing.assert_close(lse.double(), fp64.lse(q, k, bias), atol=0.08, rtol=0)
