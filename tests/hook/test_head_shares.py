"""How one pass's errors become the next one's shares."""

import pytest
import torch
from newest_host import DEVICE, LINEAR_SIGMAS
from sparse_inputs import loud_rope, smooth

from attention_patch.kernels.backends.eager import unit_routing
from attention_patch.kernels.testing import fp64
from attention_patch.runtime.head_shares import HeadShares, spread
from attention_patch.runtime.model_pass import ModelPass, SelfAttention
from attention_patch.runtime.request import Call
from attention_patch.runtime.run import SamplingRun
from attention_patch.runtime.settings import Settings


@pytest.mark.parametrize("mean", [0.02, 0.2, 0.5, 0.9])
def test_each_item_keeps_the_mean_and_a_harder_head_never_gets_less(mean):
    difficulties = (torch.randn(20, 48) * torch.rand(20, 1) * 3 - 4).exp().sort().values
    shares = spread(difficulties, mean, 0)
    torch.testing.assert_close(shares.mean(1), torch.full((20,), mean), rtol=0.01, atol=0)
    assert (shares.diff() >= 0).all()
    torch.testing.assert_close(shares[3:4], spread(difficulties[3:4], mean, 0))


@pytest.mark.parametrize(("mean", "reached"), [(0.2, 0.2), (0.1, 0.125)])
def test_what_a_short_call_must_take_comes_out_of_the_mean(mean, reached):
    shares = HeadShares({"call": torch.tensor([[1e-4, 0.01, 0.1]])}, mean, 0).of("call", 1, 1024)
    assert float(shares.min()) == pytest.approx(0.125, rel=0.01)
    assert float(shares.mean()) == pytest.approx(reached, rel=0.003)


def test_errors_that_are_zero_or_not_finite_still_give_shares():
    shares = spread(torch.tensor([[0, 0, 0], [0.1, torch.nan, torch.inf]]), 0.2, 0)
    assert shares.mean(1).tolist() == pytest.approx([0.2, 0.2], rel=0.01) and shares.min() > 0


def test_a_batch_of_another_size_takes_the_hardest_item():
    latest = {"call": torch.tensor([[0.1, 0.01], [0.01, 0.1]])}
    shares = HeadShares(latest, 0.2, 0)
    assert shares.of("call", 1, 9999).flatten().tolist() == pytest.approx([0.2, 0.2])
    assert shares.of("other", 1, 9999) is None


def passes(blocks, count, max_error):
    """The outputs of each pass through blocks with these inputs."""
    run = SamplingRun(Settings("sla", strict=True, max_error=max_error), DEVICE, LINEAR_SIGMAS.percent_to_sigma)
    for _ in range(count):
        model_pass, outs = ModelPass(run, run.step()), []
        model_pass.head_shares = run.head_shares(model_pass.step, "model")
        for number, inputs in enumerate(blocks):
            call = Call()
            call.q, call.k, call.v = (x.bfloat16() for x in inputs)
            outs.append(run.attend(model_pass, call, SelfAttention(number, ())))
        yield torch.cat(outs)


@pytest.mark.usefixtures("on_reference")
def test_work_moves_between_blocks_and_a_run_repeats():
    blocks = smooth(1, 2048), smooth(1, 2048, sharpness=0.5, noise=1)
    exact = torch.cat([fp64.attention(*(x.bfloat16() for x in inputs)) for inputs in blocks])
    first, second = passes(blocks, 2, 0)
    assert fp64.error(second[1], exact[1]) < 0.9 * fp64.error(first[1], exact[1])
    assert fp64.error(second, exact) < fp64.error(first, exact)
    assert torch.equal(second, list(passes(blocks, 2, 0))[1])


@pytest.mark.usefixtures("on_reference")
def test_the_bound_is_not_paid_for_twice(monkeypatch):
    inputs, tries, route = loud_rope(48, energy=0.93), [], unit_routing.route
    monkeypatch.setattr(unit_routing, "route", lambda *args: tries.append(args) or route(*args))
    counts = []
    for out in passes([inputs], 2, 0.3):
        assert fp64.error(out, fp64.attention(*inputs)) <= 0.3
        counts.append(len(tries))
        tries.clear()
    assert counts[0] > counts[1] == 1
