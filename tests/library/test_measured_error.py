"""The error that the default sla measures, and `max_error`, which bounds it."""

import pytest
import torch
from sparse_inputs import local_rope, smooth
from support import normal, on_units

from attention_patch import KernelError, attention, last_run
from attention_patch.kernels import record
from attention_patch.kernels.backends.eager import regroup
from attention_patch.kernels.cards import PV
from attention_patch.kernels.testing import fp64

TOKENS = 1536


def head_errors(out, q, k, v, bias=None, rows=slice(None)):
    exact = fp64.attention(q[:, :, rows], k, v, bias=bias)
    return ((out[:, :, rows] - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).flatten()


def heads_of(*parts):
    return [torch.cat([x.float() for x in tensors], 1) for tensors in zip(*parts, strict=True)]


def half_noise(heads, tokens):
    """Summaries get much of it right, and more exact work gets the rest."""
    return smooth(heads, tokens, sharpness=0.5, noise=1)


INPUTS = {
    "smooth": lambda: smooth(2, TOKENS),
    "half noise": lambda: half_noise(2, TOKENS),
    "local": lambda: local_rope((6, 16, 16), 2, base=100, heads=2),
    "random": lambda: normal(1, 2, TOKENS, TOKENS, 64),
    "grouped and unequal": lambda: normal(2, 2, 300, 4500, 40, key_heads=1),
}


@on_units
@pytest.mark.parametrize("name", INPUTS)
def test_it_is_within_a_quarter_of_the_truth(kernel, name):
    inputs = kernel.place(INPUTS[name]())
    out = kernel(*inputs, "sla", regroup=True, sparsity=0.9)
    assert last_run().error == pytest.approx(float(head_errors(out, *inputs).mean()), rel=0.25)


@on_units
def test_one_very_bad_row_in_the_sample_does_not_stand_for_many(kernel):
    if kernel.pv in (PV.FP16, PV.FP16_HALF):
        pytest.skip("it does not round these values")
    q, k, v = kernel.normal(1, 1, 4096, 4096, 64, dtype=torch.float16)
    v += 1
    # On the dense kernel, the rounding of values averages out in every row but this one, which attends to one key.
    measured_row = int(regroup.spread(torch.tensor(regroup.SAMPLE_TOKENS + 5), 4096))
    q[0, 0, measured_row] = 3 * k[0, 0, 100]
    out = kernel(q, k, v, "sla", regroup=True, max_error=1e-4)
    row_errors = (out - fp64.attention(q, k, v))[0, 0].norm(dim=1)
    assert row_errors[measured_row] > 15 * row_errors.median()
    assert last_run().error == pytest.approx(float(head_errors(out, q, k, v)), rel=0.25)


def clusters_with_lookups(tokens, lookups, kinds=8):
    """Summaries serve all the queries but a few, which each look up a key of their own."""
    centres, values = torch.randn(2, kinds, 64)[:, torch.randint(kinds, (tokens,))]
    q, k, v = (x + torch.randn(tokens, 64) / 20 for x in (centres, centres, values))
    askers, answers = torch.randperm(tokens)[: 2 * lookups].view(2, -1)
    marks, v[answers] = torch.randn(2, lookups, 64)
    k[answers] += marks / 2
    q[askers] = 3 * marks
    return [x[None, None] for x in (q, k, v)]


@on_units
@pytest.mark.parametrize("has_loud_key", [False, True], ids=["plain", "with a loud key"])
def test_a_few_rows_that_hold_all_the_error_are_found(kernel, has_loud_key):
    q, k, v = inputs = kernel.place(clusters_with_lookups(4096, 16))
    k[0, 0, 7] *= 6 if has_loud_key else 1
    result, choices = kernel.regrouped(*inputs, sparsity=0.9)
    row_errors = (result.out - fp64.attention(q, k, v))[0, 0].square().sum(1)
    assert row_errors.topk(16).values.sum() > 0.8 * row_errors.sum() and choices.loud_tokens[0, 0, 7] == has_loud_key
    assert result.run.error == pytest.approx(float(head_errors(result.out, *inputs)), rel=0.3)
    assert head_errors(kernel(*inputs, "sla", regroup=True, sparsity=0.9, max_error=0.02), *inputs) <= 0.02


@on_units
def test_it_counts_pinned_rows_and_leaves_out_padding(kernel):
    inputs = kernel.normal(1, 2, TOKENS, TOKENS, 64)
    mask = torch.arange(TOKENS, device=kernel.device) < 1100
    inputs[0][:, :, 1100:] *= 5
    out = kernel(*inputs, "sla", regroup=True, sparsity=0.9, mask=mask, keep=[(0, 512)])
    truth = head_errors(out, *inputs, mask.double().log(), slice(1100))
    assert last_run().error == pytest.approx(float(truth.mean()), rel=0.25)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "sla"},
        {"mode": "sla", "regroup": True, "skipped": "drop"},
        {"mode": "sla", "regroup": True, "sparsity": 0},
    ],
    ids=str,
)
def test_it_is_none_where_nothing_is_sampled(kernel, options):
    kernel(*kernel.normal(1, 1, 300, 300, 64), **options)
    assert last_run().error is None


def test_the_call_leaves_it_unread(monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    with monkeypatch.context() as patch:
        patch.setattr(record.Measurement, "_means", property(lambda _: pytest.fail("it was read")))
        attention(*normal(1, 1, 300, 300, 64), mode="sla", max_error=0.1)
        run = last_run()
        assert (run.kernel, run.reason) == ("sla on reference", None) and run in {run}
    assert 0 < run.error < 0.1 and run.exact_share == 1


@on_units
@pytest.mark.parametrize("max_error", [0.08, 0.125])
def test_max_error_gives_each_head_what_it_needs(kernel, max_error):
    inputs = kernel.place(heads_of(smooth(1, TOKENS), half_noise(1, TOKENS), normal(1, 1, TOKENS, TOKENS, 64)))
    unbounded = kernel.regrouped(*inputs, sparsity=0.9).result.out
    errors = head_errors(unbounded, *inputs)
    assert errors[0] < max_error / 1.25 and 1.25 * max_error < errors[1] < errors[2]

    result, choices = kernel.regrouped(*inputs, sparsity=0.9, max_error=max_error, return_lse=True)
    errors = head_errors(result.out, *inputs)
    assert errors.max() <= 1.25 * max_error and errors[2] <= 1.2 * kernel.max_error
    assert result.run.error == pytest.approx(float(errors.mean()), rel=0.25)
    assert torch.equal(result.out[:, 0], unbounded[:, 0])
    torch.testing.assert_close(result.lse[:, 2].double(), fp64.lse(*inputs[:2])[:, 2], atol=0.1, rtol=0)

    shares = easy, middling, hard = result.measurement.heads[0, :, 1].tolist()
    assert easy == pytest.approx(0.1) and easy < middling and hard == 1
    assert middling < 1 or max_error < 0.1
    taken = [1 if share == 1 else choices.exact_units[0, head].float().mean() for head, share in enumerate(shares)]
    assert result.run.exact_share == pytest.approx(float(sum(taken) / 3), rel=0.04)
    assert torch.equal(result.out, kernel(*inputs, "sla", regroup=True, sparsity=0.9, max_error=max_error))


@on_units
@pytest.mark.parametrize(("queries", "keys"), [(700, 700), (200, 1301)])
@pytest.mark.parametrize("is_masked", [False, True], ids=["unmasked", "masked"])
def test_max_error_ends_on_the_dense_kernel_where_nothing_can_be_skipped(kernel, queries, keys, is_masked):
    q, k, v = kernel.normal(2, 2, queries, keys, 76, key_heads=1, dtype=torch.float16)
    bias = torch.randn(keys).masked_fill(torch.rand(keys) < 0.2, -torch.inf).to(q) if is_masked else None
    out = kernel(q, k, v, "sla", regroup=True, max_error=0.05, mask=bias, keep=[(600, 650)])
    kernel.assert_close(out, fp64.attention(q, k, v, bias=bias), "summarize")
    assert last_run().exact_share == 1


@on_units
@pytest.mark.slow
def test_max_error_with_so_many_queries_that_a_trial_runs_first(kernel):
    kernel.take_turn(0)
    # The second head must be well over the bound at first. With less noise, that depends on the seed.
    heads = smooth(1, 12_288), smooth(1, 12_288, sharpness=0.5, noise=1.15), normal(1, 1, 12_288, 12_288, 64)
    q, k, v = kernel.place(heads_of(*heads))
    k, v = k[:, :, :TOKENS], v[:, :, :TOKENS]
    result = kernel.regrouped(q, k, v, sparsity=0.9, max_error=0.15).result
    assert head_errors(result.out, q, k, v).max() <= 1.25 * 0.15
    easy, middling, hard = result.measurement.heads[0, :, 1].tolist()
    assert easy == pytest.approx(0.1) and easy < middling <= hard == 1


@on_units
def test_max_error_keeps_nan_and_still_bounds_the_other_heads(kernel):
    q, k, v = kernel.normal(1, 2, 700, 700, 64)
    k[0, 0, 5] = torch.nan
    out = kernel(q, k, v, "sla", regroup=True, max_error=0.1)
    assert out[0, 0].isnan().all() and head_errors(out, q, k, v)[1] <= 0.125


@on_units
def test_a_max_error_of_zero_is_none(kernel):
    inputs = kernel.normal(1, 1, 300, 700, 64)
    assert torch.equal(kernel(*inputs, "sla", regroup=True, max_error=0), kernel(*inputs, "sla", regroup=True))
    assert last_run().exact_share == pytest.approx(0.2)


@pytest.mark.parametrize("options", [{"regroup": False}, {"skipped": "drop"}], ids=str)
def test_where_max_error_cannot_apply_nothing_is_skipped(kernel, options):
    inputs = kernel.normal(1, 1, 300, 700, 64)
    with kernel.alone():
        out = attention(*inputs, mode="sla", max_error=0.1, **options)
        assert "max_error" in last_run().reason and (last_run().exact_share, last_run().error) == (1, None)
        with pytest.raises(KernelError, match="max_error"):
            attention(*inputs, mode="sla", max_error=0.1, strict=True, **options)
    assert fp64.error(out, fp64.attention(*inputs)) <= kernel.max_error
