"""A few very large keys or values must not cost the others their precision, in the default sla."""

import random

import pytest
import torch
from sparse_inputs import smooth
from support import assert_within, normal, on_units
from test_units import assert_matches

from attention_patch.kernels.testing import fp64

pytestmark = on_units
TOKENS = 1536
SAMPLED, NOT_SAMPLED = 949, 1235
"""The kernels take their means from a sample of the tokens."""


def ignoring(token, q, k):
    """Makes every query ignore this token, with a key of the usual size."""
    q[..., 0], k[..., 0] = 16, k[..., 0] / 16
    k[:, :, token] = 0
    k[:, :, token, 0] = -10
    return q, k


@pytest.mark.parametrize("token", [SAMPLED, NOT_SAMPLED])
@pytest.mark.parametrize("factor", [100, 1000, 10_000])
def test_a_large_value_that_the_queries_ignore_changes_little(kernel, token, factor):
    q, k, v = (x.float() for x in smooth(1, TOKENS, sharpness=0.5, noise=1))
    q, k = ignoring(token, q, k)

    def error(v):
        inputs = kernel.place((q, k, v))
        return fp64.error(kernel(*inputs, "sla", regroup=True, sparsity=0.5), fp64.attention(*inputs))

    without = error(v)
    v[:, :, token] *= factor
    assert error(v) <= 1.3 * without


@pytest.mark.parametrize("token", [SAMPLED, NOT_SAMPLED])
@pytest.mark.parametrize(("case", "factor"), list(enumerate([10, 30, 100])))
def test_max_error_holds_a_head_with_a_far_longer_key(kernel, token, case, factor):
    kernel.take_turn(case + token)
    q, k, v = kernel.normal(1, 2, TOKENS, TOKENS, 64)
    k[:, 0, token] *= factor
    result, choices = kernel.regrouped(q, k, v, sparsity=0.9, max_error=0.05, return_lse=True)
    assert choices.loud_tokens[0, 0, token] and not choices.loud_tokens[0, 1].any()
    # Half of the queries attend to that key alone, which would hide the error of the others.
    exact = fp64.attention(q, k, v)
    others = (q[0, 0].float() @ k[0, 0, token].float() < 0).nonzero()[:, 0]
    assert fp64.error(result.out[:, :1], exact[:, :1]) <= 1.25 * 0.05
    assert result.measurement.heads[0, 0, 1] == 1
    assert fp64.error(result.out[:, :1, others], exact[:, :1, others]) <= 1.25 * kernel.max_error
    torch.testing.assert_close(result.lse.double(), fp64.lse(q, k), atol=0.1, rtol=0)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, 12))])
def test_random_calls(kernel, seed):
    kernel.take_turn(seed)
    pick = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys = (pick.randint(1, 700), pick.randint(4200, 5000)) if seed % 2 else [pick.randint(900, 1500)] * 2
    q, k, v = normal(2, 2, queries, keys, pick.choice([40, 64, 76, 128]), torch.float32, key_heads=pick.choice([1, 2]))
    is_visible = torch.rand(keys) < (0.8 if seed % 4 > 1 else 2)
    mask = torch.randn(keys).masked_fill(~is_visible, -torch.inf).to(kernel.device) if seed % 4 > 1 else None
    # With the most that may be loud, one of them among the pinned.
    most = min(keys // 128, 32)
    long_keys, large_values = torch.tensor([keys - 1, *pick.sample(range(keys - 1), 2 * most - 1)]).view(2, most)
    k[1, 0, long_keys] *= 8
    v[1, 0, large_values] *= 1500
    inputs = kernel.place((q, k, v), pick.choice([torch.float16, torch.bfloat16]))
    options = {"keep": pick.choice([[], [(keys - 50, keys)]]), "return_lse": pick.random() < 0.5}
    # The loud values make up most of the whole, so the worst row is what judges the other heads.
    row_bound = 0.09 if seed % 4 == 1 else 0.046
    result, choices = assert_matches(kernel, *inputs, mask, bound=0.0035, row_bound=row_bound, **options)

    expected = torch.zeros(k.shape[:3], dtype=torch.bool)
    expected[1, 0, long_keys] = expected[1, 0, large_values] = True
    # Once a head has any, the kernels may take the next loudest too.
    assert choices.loud_tokens.cpu()[expected & is_visible].all()
    assert choices.loud_tokens.sum() == choices.loud_tokens[1, 0].sum() <= 64
    assert torch.equal(kernel.regrouped(*inputs, mask, **options).result.out, result.out)


@pytest.mark.parametrize("count", [16, 17, 65, 300])
@pytest.mark.parametrize("side", ["keys", "values"])
def test_there_is_no_cliff_past_what_a_list_holds(kernel, side, count):
    q, k, v = (x.float() for x in smooth(2, 2048, sharpness=0.5))
    loud = torch.randperm(2048)[:count]
    q, k = ignoring(loud, q, k)

    def errors(k, v):
        inputs = kernel.place((q, k, v))
        result = kernel.regrouped(*inputs, sparsity=0.5, return_lse=True).result
        torch.testing.assert_close(result.lse.double(), fp64.lse(*inputs[:2]), atol=0.1, rtol=0)
        true = list(map(fp64.error, result.out[0], fp64.attention(*inputs)[0]))
        assert result.measurement.heads[0, :, 0].tolist() == pytest.approx(true, rel=0.3)
        return true, result.measurement.heads[0, :, 1].tolist()

    without, _ = errors(k, v)
    (k if side == "keys" else v)[0, 0, loud] *= 30 if side == "keys" else 3000
    found, shares = errors(k, v)
    assert found[0] <= 1.3 * without[0] and found[1] == without[1]
    assert shares[1] == 0.5 and (count > 16 or shares[0] == 0.5) and (count < 300 or shares[0] == 1)


@pytest.mark.parametrize("max_error", [None, 0.3])
def test_crowded_heads_that_share_keys_with_a_mask_and_more_queries_than_keys(kernel, max_error):
    q, k, v = kernel.normal(2, 4, 1100, 700, 40, key_heads=2, dtype=torch.float16)
    k[1, 0, ::9] *= 12
    bias = torch.randn(700).masked_fill(torch.rand(700) < 0.2, -torch.inf).to(q)
    result = kernel.regrouped(q, k, v, bias, max_error=max_error, keep=[(0, 19)]).result
    exact = fp64.attention(q, k, v, bias=bias)
    assert_within(result.out[1, :2], exact[1, :2], 0.002, 0.006)
    assert result.measurement.heads[1, :2, 1].tolist() == [1, 1] and result.out.isfinite().all()
