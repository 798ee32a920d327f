"""Sequences of different lengths in one call."""

import itertools
import random

import pytest
import torch
from support import poison_free_memory

from attention_patch import attention_varlen, last_run
from attention_patch.kernels.backends.cuda.jit import driver
from attention_patch.kernels.testing import fp64


def batch_of(query_lengths, key_lengths, head_dim, device):
    """Each sequence has its own offset in K, so that a centre taken from the wrong one shows."""
    q = torch.randn(sum(query_lengths), 4, head_dim)
    k = torch.cat([torch.randn(length, 2, head_dim) + 3 * torch.randn(2, head_dim) for length in key_lengths])
    starts = [torch.tensor([0, *itertools.accumulate(x)], device=device) for x in (query_lengths, key_lengths)]
    return *(x.to(device, torch.bfloat16) for x in (q, k, torch.randn_like(k))), starts[0], starts[1].int()


def exact(q, k, v, query_starts, key_starts, causal=False):
    outs, lses = [], []
    for rows, columns in zip(*(itertools.pairwise(x.tolist()) for x in (query_starts, key_starts)), strict=True):
        one = [x[slice(*span)].transpose(0, 1)[None] for x, span in ((q, rows), (k, columns), (v, columns))]
        visible = torch.ones(one[0].shape[2], one[1].shape[2], device=q.device)
        bias = (visible.tril() if causal else visible).log()
        outs.append(fp64.attention(*one, bias=bias)[0].transpose(0, 1))
        lses.append(fp64.lse(*one[:2], bias)[0])
    return torch.cat(outs), torch.cat(lses, 1)


@pytest.mark.parametrize("seed", range(10))
def test_random_batches(kernel, seed):
    pick = random.Random(seed)
    lengths = [[pick.choice([0, 1, 128, 192, 256, *pick.sample(range(700), 5)]) for _ in range(7)] for _ in range(2)]
    inputs, causal = batch_of(*lengths, pick.choice([64, 96, 128]), kernel.device), seed % 3 == 0
    if kernel.device == "cuda":
        poison_free_memory()
    out, lse = kernel.call(attention_varlen, *inputs, causal=causal, return_lse=True)
    expected, expected_lse = exact(*inputs, causal)
    kernel.assert_close(out, expected)
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.08, rtol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_dense(device, causal):
    inputs = batch_of([5, 0, 300, 7], [9, 4, 200, 0], 64, device)
    out, lse = attention_varlen(*inputs, mode="dense", causal=causal, return_lse=True)
    expected, expected_lse = exact(*inputs, causal)
    assert fp64.error(out, expected) < 0.005 and out.is_contiguous()
    torch.testing.assert_close(lse.double(), expected_lse, atol=1e-3, rtol=0)


@pytest.mark.hopper
def test_the_whole_batch_is_one_launch(monkeypatch):
    inputs, launched = batch_of([300] * 20, [500] * 20, 64, "cuda"), []
    attention_varlen(*inputs, mode="sage2", strict=True)
    monkeypatch.setattr(driver.Module, "launch", lambda _, name, *__: launched.append(name))
    attention_varlen(*inputs, mode="sage2", strict=True)
    assert last_run().backend == "wgmma"
    assert launched == ["kv_tile_stats", "kv_channel_stats", "quantise_kv", "compute_v_offsets", "attention_fwd"]


def test_a_captured_graph_follows_new_lengths(kernel):
    if kernel.device == "cpu":
        pytest.skip("needs a GPU")
    inputs = batch_of([300, 500, 100], [200, 200, 500], 128, "cuda")
    kernel.call(attention_varlen, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernel.call(attention_varlen, *inputs)
    for x, new in zip(inputs, batch_of([10, 90, 800], [700, 150, 50], 128, "cuda"), strict=True):
        x.copy_(new)
    graph.replay()
    kernel.assert_close(out, exact(*inputs)[0])
