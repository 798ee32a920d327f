"""Every dense quantised kernel against fp64, on every back end that this machine has."""

import random

import pytest
import torch
from support import Kernel

from attention_patch.kernels.cards import PV
from attention_patch.kernels.testing import fp64


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_unit_normal(kernel, dtype, head_dim):
    q, k, v = kernel.normal(2, 3, kernel.size(1001, 201), 1503, head_dim, dtype=dtype)
    out, exact = kernel(q, k, v), fp64.attention(q, k, v)
    kernel.assert_close(out, exact)
    assert fp64.error(out, exact) > kernel.max_error / 2, "too exact to have been quantised"


@pytest.mark.parametrize("backend", ["reference", pytest.param("wgmma", marks=pytest.mark.hopper)])
def test_sage2_and_sage2_plus_plus_differ_in_arithmetic(backend):
    sage2, plus_plus = Kernel(backend, PV.FP8), Kernel(backend, PV.FP8_HALF)
    inputs = sage2.normal(1, 2, 300, 700, 128)
    assert not torch.equal(sage2(*inputs), plus_plus(*inputs))


@pytest.mark.parametrize("head_dim", [1, 8, 20, 40, 72, 80, 96, 127])
def test_any_head_dim_is_scaled_by_its_own_size(kernel, head_dim):
    q, k, v = kernel.normal(2, 2, 200, 700, head_dim)
    assert fp64.error(kernel(q, k, v), fp64.attention(q, k, v)) <= kernel.max_error * (2 if head_dim == 1 else 1)


@pytest.mark.parametrize(("v_dtype", "level"), [(torch.float32, 0), (torch.float32, 1e5), (torch.bfloat16, 0)])
def test_fp32(kernel, v_dtype, level):
    q, k, v = kernel.normal(1, 2, 200, 900, 128, dtype=torch.float32)
    v = (v + level).to(v_dtype)
    kernel.assert_close(kernel(q, k, v), fp64.attention(q, k, v))


def test_grouped_queries_whose_key_heads_have_their_own_offsets(kernel):
    q, k, v = kernel.normal(2, 8, 200, 700, 128, key_heads=2)
    offsets = torch.tensor([5, -9]).to(k)[:, None, None]
    k, v = k + offsets, v + offsets / 50
    kernel.assert_close(kernel(q, k, v), fp64.attention(q, k, v))


@pytest.mark.parametrize("head_dim", [64, 80, 128])
@pytest.mark.parametrize("k_offset", [0, 3])
def test_lse_is_that_of_the_true_scores(kernel, head_dim, k_offset):
    q, k, v = kernel.normal(2, 4, kernel.size(333, 70), 1500, head_dim, key_heads=2)
    k += k_offset
    out, lse = kernel(q, k, v, return_lse=True)
    assert torch.equal(out, kernel(q, k, v))
    assert lse.dtype == torch.float32 and (lse - fp64.lse(q, k)).abs().max() <= 0.02


def test_all_keys_equal(kernel):
    q, k, v = kernel.normal(1, 2, 100, 1000, 128)
    k = k[:, :, :1].expand_as(k)
    kernel.assert_close(kernel(q, k, v), fp64.attention(q, k, v))


def test_every_short_key_length(kernel):
    q, k, v = kernel.normal(1, kernel.size(2, 1), 70, 257, 128)
    for keys in range(1, 258):
        short = q, k[:, :, :keys], v[:, :, :keys]
        assert fp64.error(kernel(*short), fp64.attention(*short)) <= kernel.max_error, keys


@pytest.mark.parametrize("queries", [1, 8, 9, 63, 64, 65, 191, 192, 193, 385])
def test_query_lengths(kernel, queries):
    q, k, v = kernel.normal(2, 4, queries, 503, 64)
    kernel.assert_close(kernel(q, k, v), fp64.attention(q, k, v))


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_layouts_and_strides(kernel, seed):
    kernel.take_turn(seed)
    pick = random.Random(seed)
    batch, key_heads, group = pick.randint(1, 3), pick.randint(1, 3), pick.choice([1, 1, 4])
    queries, keys, head_dim = pick.randint(20, 600), pick.randint(1, 900), pick.choice([64, 128])
    dtype, layout = pick.choice([torch.float16, torch.bfloat16]), pick.choice(["HND", "NHD"])

    def view(heads, tokens):
        """A window, its outer axes in any order, into a buffer that is otherwise NaN."""
        sizes, order = (batch, heads, tokens), pick.sample(range(3), 3)
        start = pick.choice([0, 8, 8, 3])
        shape = [sizes[axis] + 1 for axis in order] + [head_dim + 16]
        buffer = torch.full(shape, torch.nan, dtype=dtype, device=kernel.device)
        window = buffer[1:, 1:, 1:, start : start + head_dim].permute(*map(order.index, range(3)), 3)
        return window.copy_(torch.randn(window.shape))

    inputs = view(key_heads * group, queries), view(key_heads, keys), view(key_heads, keys)
    to_layout = (lambda x: x.transpose(1, 2)) if layout == "NHD" else (lambda x: x)
    out = kernel(*map(to_layout, inputs), layout=layout)
    kernel.assert_close(to_layout(out), fp64.attention(*inputs))


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_contiguous_inputs_give_a_contiguous_output(kernel, layout):
    assert kernel(*kernel.normal(2, 5, 5, 5, 64), layout=layout).is_contiguous()


def test_broadcast_batch_and_spaced_channels(kernel):
    q, k, v = kernel.normal(1, 2, 200, 300, 128)
    q, k, v = q[..., ::2].expand(3, -1, -1, -1), k[..., :64].expand(3, -1, -1, -1), v[..., 64:].expand(3, -1, -1, -1)
    kernel.assert_close(kernel(q, k, v), fp64.attention(q, k, v))


@pytest.mark.parametrize("scale", [0.02, 0.1, -0.1])
def test_scale(kernel, scale):
    q, k, v = kernel.normal(1, 2, 200, 900, 128)
    kernel.assert_close(kernel(q, k, v, scale=scale), fp64.attention(q, k, v, scale))


def test_inputs_are_untouched_and_results_repeat(kernel):
    x = kernel.normal(1, 3, 900, 1, 128)[0] / 2 + 1
    before = x.clone()
    assert torch.equal(kernel(x, x, x), kernel(x, x, x))
    assert torch.equal(x, before)


@pytest.mark.parametrize("zeroed", ["q", "k", "v", "channel", "scale"])
def test_zeros(kernel, zeroed):
    q, k, v = kernel.normal(1, 2, 100, 1000, 128)
    if zeroed != "scale":
        {"q": q, "k": k, "v": v, "channel": v[..., 5]}[zeroed].zero_()
    scale = 0 if zeroed == "scale" else None
    out, exact = kernel(q, k, v, scale=scale), fp64.attention(q, k, v, scale)
    assert (out - exact).norm() <= kernel.max_error * exact.norm()


@pytest.mark.parametrize(("dtype", "level"), [(torch.bfloat16, 1e5), (torch.float16, 100), (torch.float16, 65504)])
def test_large_values_under_flat_attention(kernel, dtype, level):
    q, k, v = kernel.normal(1, 1, 64, 8192, 128, dtype=dtype)
    q, v = q * 0, (v.float() + level).to(dtype)
    assert fp64.worst_row_error(kernel(q, k, v), fp64.attention(q, k, v)) < 0.004


def test_a_tile_of_largest_weights_and_values_does_not_overflow(kernel):
    q, k, v = kernel.normal(1, 1, 64, 256, 128)
    q[:], k[:, :, :128], k[:, :, 128:], v[:, :, :128], v[:, :, 128:] = 1, 1, -1, 7, -7
    assert fp64.worst_row_error(kernel(q, k, v), fp64.attention(q, k, v)) < 0.004


def test_a_few_huge_rows_of_v(kernel):
    q, k, v = kernel.normal(1, 2, 200, 2000, 128)
    v[:, :, 100:108] *= 1e4
    assert fp64.error(kernel(q, k, v), fp64.attention(q, k, v)) <= kernel.max_error


def test_ragged_keys_with_very_low_scores(kernel):
    q, k, v = kernel.normal(1, 1, 65, 65, 128)
    out = kernel(q / 100 + 1.33, k / 100 - 1.33, torch.ones_like(v))
    assert torch.equal(out, torch.ones_like(out))


def test_outlier_channels_in_k(kernel):
    q, k, v = kernel.normal(1, 2, 500, 4096, 128)
    q[..., :4] /= 50
    k[..., :4] *= 50
    assert fp64.error(kernel(q, k, v), fp64.attention(q, k, v)) <= 0.12


def test_an_offset_common_to_all_channels_of_q(kernel):
    q, k, v = kernel.normal(1, 2, 200, 2000, 128)
    q = q / 4 + 1
    kernel.assert_close(kernel(q, k, v), fp64.attention(q, k, v))


@pytest.mark.parametrize("strength", [0.3, 1, 3, 4, 6])
def test_one_channel_that_fills_the_whole_range_of_scores(kernel, strength):
    """Rotated, these rows are 127 throughout, so scores reach INT8's limits while the weights still matter."""
    q, k, v = kernel.normal(1, 1, 64, 512, 128)
    q[..., 1:], k[..., 1:] = 0, 0
    q[..., 0], k[..., 0] = strength, torch.linspace(-strength, strength, 128).repeat(4)
    v = v / 10 + (k[..., :1] < 0)
    kernel.assert_close(kernel(q, k, v), fp64.attention(q, k, v))


def test_a_long_flat_tail_behind_one_strong_key(kernel):
    q, k, v = kernel.normal(1, 1, 16, 65536, 64)
    q[:], k[:], v[:] = 1, k / 100, v / 100 + 1
    k[:, :, 0], v[:, :, 0] = 11.5 / 8, 0
    exact = fp64.attention(q, k, v)
    assert 0.3 < exact.mean() < 0.5
    assert fp64.error(kernel(q, k, v), exact) <= kernel.max_error


@pytest.mark.parametrize("order", [1, -1])
def test_scores_that_span_thousands_of_powers_of_two(kernel, order):
    q, k, v = kernel.normal(1, 1, 64, 2048, 64)
    q[:] = 10
    k[:] = (order * torch.arange(16.0)).repeat_interleave(128)[:, None]
    kernel.assert_close(kernel(q, k, v), fp64.attention(q, k, v))


def test_no_drift_at_260_000_keys(kernel):
    q, k, v = kernel.normal(1, 1, 32, 260_000, kernel.size(128, 32))
    k, v = k + 20, v + 1
    short = q, k[:, :, :4000], v[:, :, :4000]
    long_error = fp64.error(kernel(q, k, v), fp64.attention(q, k, v))
    assert long_error <= fp64.error(kernel(*short), fp64.attention(*short)) < 0.004


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("which", range(3))
def test_a_broken_input_never_gives_a_plausible_output(kernel, which, bad):
    inputs = kernel.normal(1, 2, 200, 300, 64)
    inputs[which][0, 0, 150, 7] = bad
    out = kernel(*inputs)
    assert not out[0, 0, 150, 7].isfinite()
    assert out[0, 1].isfinite().all()
