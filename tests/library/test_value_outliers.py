"""Large values must not cost the others their precision, on the kernels that take whole tiles."""

import pytest
import torch
from test_loud_tokens import ignoring
from test_masks import bias_of, causal_bias

from attention_patch.kernels.backends.cuda.tiles import STATS_STRIDE
from attention_patch.kernels.testing import fp64


def row_errors(out, exact):
    return (out - exact).norm(dim=3) / exact.norm(dim=3)


@pytest.mark.parametrize("factor", [100, 1000, 10_000])
@pytest.mark.parametrize(("keys", "head_dim"), [(100, 128), (1000, 64), (4096, 128)])
def test_a_large_value_that_the_queries_ignore_changes_little(kernel, factor, keys, head_dim):
    q, k, v = kernel.normal(1, 1, 64, keys, head_dim)
    q, k = ignoring(keys - 3, q, k)
    k[:, :, keys - 3] *= 2
    without = fp64.error(kernel(q, k, v), fp64.attention(q, k, v))
    v[:, :, keys - 3] *= factor
    out, lse = kernel(q, k, v, return_lse=True)
    assert fp64.error(out, fp64.attention(q, k, v)) <= 2 * without
    torch.testing.assert_close(lse.double(), fp64.lse(q, k), atol=0.08, rtol=0)


def test_one_large_channel_of_a_few_ignored_tokens(kernel):
    q, k, v = kernel.normal(1, 1, 64, 2000, 128)
    for token in (0, 700, 701):
        q, k = ignoring(token, q, k.clone())
    k[:, :, [0, 700, 701], 0] = -20
    without = fp64.error(kernel(q, k, v), fp64.attention(q, k, v))
    v[:, :, [0, 700, 701], 9] = 3000
    assert fp64.error(kernel(q, k, v), fp64.attention(q, k, v)) <= 2 * without


@pytest.mark.parametrize("sharpness", [1, 3])
@pytest.mark.parametrize("kind", ["plain", "causal", "key mask", "query mask"])
def test_values_of_very_different_sizes(kernel, kind, sharpness):
    if kind == "query mask" and kernel.backend == "triton":
        pytest.skip("Triton takes no such mask")
    q, k, v = kernel.normal(1, 2, 300, 2001, 128)
    q *= sharpness
    v *= (2 * torch.randn(1, 2, 2001, 1)).exp().to(v)
    mask = {"key mask": torch.rand(2001) < 0.7, "query mask": torch.rand(300, 2001) < 0.7}.get(kind)
    mask = None if mask is None else mask.to(q.device)
    bias = causal_bias(q, k) if kind == "causal" else None if mask is None else bias_of(mask)
    errors = row_errors(kernel(q, k, v, mask=mask, causal=kind == "causal"), fp64.attention(q, k, v, bias=bias))
    assert errors.quantile(0.99) <= 0.11


def test_summaries_keep_the_outliers(kernel):
    q, k, v = kernel.normal(1, 1, 128, 2048, 64)
    v[:, :, ::200] *= 100
    out = kernel(q / 4, k, v, "sla", sparsity=0.8)
    assert fp64.error(out, fp64.sparse_attention(q / 4, k, v, 0.8, "summarize")) <= 0.05


@pytest.mark.parametrize("hidden_from_sample", ["a channel", "every channel", "a mean"])
def test_what_a_sample_of_the_tokens_does_not_show(kernel, hidden_from_sample):
    q, k, v = kernel.normal(1, 1, 64, 4200, 64, dtype=torch.float16)
    if hidden_from_sample == "a mean":
        k[:, :, ::STATS_STRIDE] += 0.5
        v[:, :, ::STATS_STRIDE] -= 1
    else:
        v[:, :, ::STATS_STRIDE, 5 if hidden_from_sample == "a channel" else slice(None)] = 0
    kernel.assert_close(kernel(q, k, v), fp64.attention(q, k, v))
