"""The default sla, on gathered units: its formula in fp64, its budget, and its order."""

import random

import pytest
import torch
from sparse_inputs import smooth
from support import on_units

from attention_patch import last_run
from attention_patch.kernels.backends.eager import regroup
from attention_patch.kernels.testing import fp64, fp64_units
from attention_patch.kernels.testing.fp64_units import NODE, UNIT

pytestmark = on_units
BLOCK_UNITS = fp64.BLOCK // UNIT


def as_bias(mask):
    if mask is None:
        return None
    bias = mask.double().log() if mask.dtype == torch.bool else mask.double()
    return bias[:, :, 0] if bias.ndim == 4 else bias


def assert_valid_choices(choices, bias, keep):
    query_order, key_order, exact_units, opened_nodes, loud_tokens, _ = choices
    for order in (query_order, key_order):
        tokens = order.shape[2]
        assert (order.sort().values == torch.arange(tokens, device=order.device)).all()
        routed = order[..., : fp64_units.routed_tokens(tokens, keep)]
        assert not any(((start <= routed) & (routed < stop)).any() for start, stop in keep)

    units = torch.arange(exact_units.shape[3], device=exact_units.device)
    is_pinned = units * UNIT >= fp64_units.routed_tokens(key_order.shape[2], keep)
    assert (exact_units == is_pinned)[..., is_pinned].all()
    assert not (exact_units & ~opened_nodes[..., units * UNIT // NODE])[..., ~is_pinned].any()

    sharing = query_order.shape[1] // key_order.shape[1]
    is_hidden = torch.zeros_like(loud_tokens) if bias is None else (bias == -torch.inf).expand_as(key_order)
    assert not (loud_tokens & is_hidden).any()
    is_visible = ~(is_hidden | loud_tokens).gather(2, key_order.long())
    has_keys = torch.stack([x.any(2) for x in is_visible.split(UNIT, 2)], 2).repeat_interleave(sharing, 1)
    assert not (exact_units & ~has_keys[:, :, None])[..., ~is_pinned].any()
    if query_order.shape[2] == key_order.shape[2]:
        assert torch.equal(query_order, key_order.repeat_interleave(sharing, 1))
        own = units[~is_pinned]
        assert torch.equal(exact_units[:, :, own // BLOCK_UNITS, own], has_keys[..., own])


def assert_matches(kernel, q, k, v, mask=None, *, bound, row_bound=None, **options):
    """Judges the choices, the whole output, its worst row, and the log-sum-exp where there is one."""
    call = result, choices = kernel.regrouped(q, k, v, mask, **options)
    bias, keep = as_bias(mask), options.get("keep", ())
    assert_valid_choices(choices, bias, keep)
    exact, lse = fp64_units.attention(q, k, v, choices, options.get("scale"), bias, keep)
    kernel.assert_close_on_units(fp64.rows_in_order(result.out, choices.query_order), exact, bound, row_bound)
    if options.get("return_lse"):
        torch.testing.assert_close(result.lse.gather(2, choices.query_order.long()).double(), lse, atol=0.1, rtol=0)
    return call


def random_mask(pick, batch, key_heads, keys):
    """Scattered or padding, boolean or additive, shared or not."""
    shape = pick.choice([1, batch]), key_heads, 1, keys
    if pick.random() < 0.5:
        visible = torch.rand(shape) < pick.uniform(0.3, 0.9)
    else:
        visible = torch.arange(keys) < torch.randint(keys // 4, keys, (*shape[:3], 1))
    return visible if pick.random() < 0.5 else torch.randn(shape).add(3).masked_fill(~visible, -torch.inf)


THOUSANDTHS_BY_SEED = [20, 41, 16, 43, 24, 22, 19, 14, 25, 59, 19, 27, 29, 54, 14, 45]
THOUSANDTHS_BY_SEED += [17, 27, 27, 63, 30, 57, 19, 26, 26, 24, 19, 40, 22, 63, 26, 23]
"""Each random call's bound."""


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(x, marks=pytest.mark.slow) for x in range(8, 32))])
def test_random_calls(kernel, seed):
    kernel.take_turn(seed)
    pick = random.Random(seed)
    torch.manual_seed(seed)
    # Only past 16 nodes does a block meet coarse summaries.
    queries = keys = pick.randint(700, 1500)
    if seed % 2:
        queries, keys = pick.randint(1, 400), pick.randint(4200, 7000)
    batch, key_heads, sharing = pick.choice([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 3), (2, 1, 2), (1, 2, 2)])
    dtype = pick.choice([torch.float16, torch.bfloat16, torch.float32])
    head_dim = pick.choice([40, 64, 76, 128])
    q, k, v = kernel.normal(batch, key_heads * sharing, queries, keys, head_dim, key_heads=key_heads, dtype=dtype)
    if pick.random() < 0.5:
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    mask = None
    if seed % 4 > 1:
        mask = random_mask(pick, batch, pick.choice([1, key_heads]) if sharing == 1 else 1, keys).to(q.device)
    ranges = [[], [(keys - 77, keys)], [(0, 19)], [(130, 140), (keys - 100, keys - 3)]]
    options = {
        "keep": pick.choice(ranges if queries >= 300 else ranges[:2]),
        "sparsity": pick.choice([0.5, 0.8, 0.9, 0.97]),
        "scale": pick.choice([None, None, -(head_dim**-0.5), 0.05]),
        "return_lse": pick.random() < 0.5,
    }
    result, _ = assert_matches(kernel, q, k, v, mask, bound=THOUSANDTHS_BY_SEED[seed] / 1000, **options)

    again = kernel(q, k, v, "sla", regroup=True, mask=mask, **options)
    assert torch.equal(again[0] if options["return_lse"] else again, result.out)
    assert last_run().error == result.run.error


@pytest.mark.parametrize("tokens", [129, 143, 144, 145, 255, 256, 257, 289, 1023, 1024, 1025, 2049])
def test_lengths_at_the_edges_of_units_blocks_nodes_and_segments(kernel, tokens):
    bound = 0.017 if tokens < 200 else 0.022 if tokens < 1000 else 0.031
    assert_matches(kernel, *kernel.normal(1, 1, tokens, tokens, 64), bound=bound, return_lse=True)


@pytest.mark.parametrize(
    ("queries", "keys", "bound"),
    [(1, 4097, 0.026), (33, 4352, 0.045), (127, 8191, 0.077), (129, 8193, 0.085), (1025, 300, 0.023)],
)
def test_unequal_lengths_at_the_edges(kernel, queries, keys, bound):
    assert_matches(kernel, *kernel.normal(1, 1, queries, keys, 64), bound=bound, sparsity=0.9, return_lse=True)


@pytest.mark.parametrize("is_masked", [False, True], ids=["unmasked", "masked"])
def test_self_attention_with_all_three_levels(kernel, is_masked):
    q, k, v = kernel.place(smooth(1, 6000, sharpness=0.3))
    mask = torch.rand(6000).to(q.device) < 0.9 if is_masked else None
    options = {"sparsity": 0.9, "keep": [(0, 19)] * is_masked, "return_lse": True}
    _, choices = assert_matches(kernel, q, k, v, mask, bound=0.0033, row_bound=0.028 if is_masked else 0.008, **options)
    assert choices.opened_nodes.float().mean() < 0.8


def offset_keys(q, k, v):
    return q, k + 30 * torch.randn(64), v


def offset_values(q, k, v):
    return q, k, v + 100 * torch.randn(64)


def outlier_key(q, k, v):
    k[:, :, 1234] *= 3
    return q, k, v


def outlier_channel(q, k, v):
    q[..., 5] /= 5
    k[..., 5] *= 5
    return q, k, v


def outlier_value(q, k, v):
    v[:, :, 1234] *= 30
    return q, k, v


def sharp(q, k, v):
    return 3 * q, k, v


def flat(q, k, v):
    return q / 100, k, v + 0.1


AWKWARD_BOUNDS = {
    offset_keys: {"bound": 0.052},
    offset_values: {"bound": 0.0003},
    outlier_key: {"bound": 0.048},
    outlier_channel: {"bound": 0.052},
    outlier_value: {"bound": 0.044},
    sharp: {"bound": 0.039, "row_bound": 0.115},
    flat: {"bound": 0.008},
}


@pytest.mark.parametrize("change", AWKWARD_BOUNDS)
def test_awkward_values(kernel, change):
    tensors = (torch.randn(1, 1, tokens, 64) for tokens in (256, 5000, 5000))
    assert_matches(kernel, *kernel.place(change(*tensors), torch.float16), sparsity=0.9, **AWKWARD_BOUNDS[change])


def test_a_scale_of_zero_gives_the_mean(kernel):
    q, k, v = kernel.normal(1, 1, 200, 5000, 64)
    result, _ = assert_matches(kernel, q, k, v + 0.1, bound=0.0075, sparsity=0.9, scale=0.0, return_lse=True)
    assert fp64.error(result.out, fp64.attention(q, k, v + 0.1, 0.0)) < 0.02


@pytest.mark.parametrize("queries", [200, 700])
def test_a_batch_whose_keys_are_all_hidden_gives_zeros(kernel, queries):
    q, k, v = kernel.normal(2, 1, queries, 700, 64)
    k[0], v[0] = torch.nan, torch.nan
    mask = torch.tensor([False, True], device=q.device).view(2, 1, 1, 1).expand(-1, -1, -1, 700)
    result, _ = assert_matches(kernel, q, k, v, mask, bound=0.028, return_lse=True)
    assert not result.out[0].any() and 0 < result.run.error < 1


@pytest.mark.parametrize("queries", [200, 1100])
def test_what_hidden_keys_hold_changes_nothing(kernel, queries):
    q, k, v = kernel.normal(1, 1, queries, 1100, 64)
    mask = torch.arange(1100, device=q.device) % 5 > 0
    expected = kernel.regrouped(q, k, v, mask, keep=[(1050, 1100)]).result
    k[:, :, ~mask], v[:, :, ~mask] = torch.nan, torch.inf
    result = kernel.regrouped(q, k, v, mask, keep=[(1050, 1100)]).result
    assert torch.equal(result.out, expected.out) and result.run.error == expected.run.error


@pytest.mark.parametrize("spoiled", ["k", "v"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_visible_value_that_is_not_finite_reaches_every_row_of_its_head(kernel, spoiled, value):
    inputs = dict(zip("qkv", kernel.normal(1, 2, 200, 4500, 64), strict=True))
    inputs[spoiled][0, 0, 3001, 9] = value
    out = kernel.regrouped(**inputs, sparsity=0.9).result.out
    assert not out[0, 0].isfinite().all(1).any()
    assert out[0, 1].isfinite().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("role", ["probe", "sample of the fit", "exact row", "sample row"])
def test_a_query_that_is_not_finite_spoils_its_own_row_alone(kernel, role, value):
    q, k, v = kernel.place(smooth(1, 1024))
    exact, (clean, choices) = fp64.attention(q, k, v), kernel.regrouped(q, k, v, max_error=0.3)
    numbers = {"probe": 1, "sample of the fit": 100, "exact row": regroup.SAMPLE_TOKENS + 1}
    token, order = int(choices.query_order[0, 0, fp64_units.SAMPLE_ROW]), clean.order
    if role in numbers:
        token, order = int(regroup.spread(torch.tensor(numbers[role]), 1024)), None
    q[0, 0, token, 9] = value
    result = kernel.regrouped(q, k, v, order=order, max_error=0.3).result
    others = torch.arange(1024) != token
    assert result.out[0, 0, token].isnan().all()
    assert fp64.error(result.out[:, :, others], exact[:, :, others]) <= 1.25 * fp64.error(clean.out, exact)
    assert (result.run.error, result.run.exact_share) == pytest.approx((clean.run.error, 0.2), rel=0.3)


def test_the_last_groups_give_their_sample_rows_to_the_odd_rows(kernel):
    q, k, v = kernel.normal(1, 1, 6600, 1024, 64)
    assert fp64_units.corrected_tokens(6600) == 6144
    assert_matches(kernel, q, k, v, bound=0.035, sparsity=0.9)


def exact_shares(choices, keep=()):
    """Of each head's pairs of a query and a key."""
    queries, keys = (order.shape[2] for order in choices[:2])
    routed = fp64_units.routed_tokens(queries, keep)
    by_block = choices.exact_units.repeat_interleave(UNIT, 3)[..., :keys].float().mean(3)
    return (by_block.repeat_interleave(fp64.BLOCK, 2)[..., :routed].sum(2) + queries - routed) / queries


@pytest.mark.parametrize(("sparsity", "keep"), [(0.6, []), (0.9, []), (0.85, [(0, 300)])])
def test_each_head_meets_the_budget(kernel, sparsity, keep):
    structured = kernel.place(smooth(1, 4096))
    q, k, v = (torch.cat(parts, 1) for parts in zip(structured, kernel.normal(1, 1, 4096, 4096, 64), strict=True))
    result, choices = kernel.regrouped(q, k, v, sparsity=sparsity, keep=keep)
    routed_pairs = (fp64_units.routed_tokens(4096, keep) / 4096) ** 2
    assert result.run.exact_share == pytest.approx(1 - routed_pairs * sparsity)
    assert exact_shares(choices, keep).flatten().tolist() == pytest.approx([result.run.exact_share] * 2, rel=0.04)


def test_the_budget_goes_to_the_blocks_and_the_keys_that_summaries_would_get_wrong(kernel):
    """Half of the queries attend to keys that are all the same, and half to keys that differ."""
    q, k, v = kernel.normal(1, 1, 1024, 4096, 64)
    is_hard_query, is_hard_key = (torch.arange(x.shape[2], device=q.device) % 2 == 0 for x in (q, k))
    k[:, :, ~is_hard_key], v[:, :, ~is_hard_key] = 0, 1
    q[..., 0], k[..., 0] = 16 * is_hard_query - 8, 16 * is_hard_key - 8
    choices = kernel.regrouped(q, k, v, sparsity=0.7).choices
    hard_blocks = is_hard_query[choices.query_order[0, 0].long()].view(-1, fp64.BLOCK).all(1)
    hard_units = is_hard_key[choices.key_order[0, 0].long()].view(-1, UNIT).all(1)
    assert choices.exact_units[0, 0][hard_blocks][:, hard_units].float().mean() > 0.95
    by_block = choices.exact_units[0, 0].float().mean(1)
    assert by_block[hard_blocks].mean() > 2 * by_block[~hard_blocks].mean()


@pytest.mark.parametrize("keep", [[], [(100, 130)]], ids=["all routed", "keep"])
def test_an_order_can_be_used_again(kernel, keep):
    q, k, v = kernel.normal(1, 4, 1100, 1100, 64, key_heads=2)
    first, choices = kernel.regrouped(q, k, v, keep=keep)
    assert torch.equal(first.order, choices.key_order)
    order = first.order.clone()
    again = kernel.regrouped(q, k, v, order=first.order, keep=keep).result
    assert torch.equal(again.out, first.out) and again.run.error == first.run.error

    others = kernel.normal(1, 4, 1100, 1100, 64, key_heads=2)
    _, choices = assert_matches(kernel, *others, bound=0.027, order=first.order, keep=keep)
    assert torch.equal(choices.key_order, order) and torch.equal(first.order, order)


@pytest.mark.parametrize(("queries", "is_masked"), [(300, False), (700, True)])
def test_an_order_is_neither_given_nor_taken_where_it_would_not_hold(kernel, queries, is_masked):
    q, k, v = kernel.normal(1, 1, queries, 700, 64)
    mask = torch.arange(700, device=q.device) > 99 if is_masked else None
    expected = kernel.regrouped(q, k, v, mask).result
    order = torch.arange(700, dtype=torch.int32, device=q.device)[None, None]
    assert expected.order is None
    assert torch.equal(kernel.regrouped(q, k, v, mask, order).result.out, expected.out)
