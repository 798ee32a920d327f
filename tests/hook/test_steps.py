"""Each step's share of the exact work."""

import itertools
from statistics import fmean

import pytest

from attention_patch.kernels.call.units import MAX_SPARSE_SHARE
from attention_patch.runtime import budget
from attention_patch.runtime.schedule import EARLY_STEP, OUTSIDE_SCHEDULE, Schedule
from attention_patch.runtime.settings import Settings


def shifted(percent, shift=8):
    return shift * (1 - percent) / (1 + (shift - 1) * (1 - percent))


def simple(steps):
    """As ComfyUI's scheduler of that name, which picks from 1,000 sigmas."""
    return [shifted(int(step * 1000 / steps) / 1000) for step in range(steps)] + [0.0]


def run(sigmas, sparsity=0.8, start=0, end=1, falls=True, at=None):
    steps = Schedule(Settings("sla", sparsity, sparse_start=start, sparse_end=end), shifted, falls)
    return [steps.at(sigma, sigmas) for sigma in at or sigmas[:-1]]


def shares(steps):
    return [1 - step.sparsity for step in steps if step.why_dense != OUTSIDE_SCHEDULE]


@pytest.fixture(autouse=True)
def eightfold(monkeypatch):
    monkeypatch.setattr(budget, "FALL", 8.0)


@pytest.mark.parametrize("steps", [1, 2, 4, 8, 20, 30])
@pytest.mark.parametrize(("start", "end"), [(0, 1), (0.2, 1), (0, 0.6)])
@pytest.mark.parametrize("sparsity", [0.8, 0.95])
def test_the_slider_is_the_mean_of_a_share_that_falls(steps, start, end, sparsity):
    found = shares(run(simple(steps), sparsity, start, end))
    assert found == sorted(found, reverse=True) and bool(found) == (steps > 1 or start == 0)
    if found:
        assert fmean(found) == pytest.approx(1 - sparsity, rel=0.025)
        assert found[0] / found[-1] == pytest.approx(8 ** (1 - 1 / len(found)), rel=0.1)


@pytest.mark.parametrize("mean", [0.5, 0.7, 0.95])
def test_what_the_cap_cuts_off_goes_to_later_steps(mean):
    found = [budget.exact_share(mean, step / 20, (step + 1) / 20) for step in range(20)]
    assert max(found) == found[0] == 1 and fmean(found) == pytest.approx(mean, rel=0.01)


def test_a_step_that_could_skip_little_is_dense_unless_the_slider_asks_for_that():
    steps = run(simple(20), 0.6)
    assert steps[0].why_dense == EARLY_STEP and steps[-1].why_dense is None
    assert all(1 - step.sparsity <= MAX_SPARSE_SHARE for step in steps if not step.why_dense)
    assert any(1 - step.sparsity > MAX_SPARSE_SHARE for step in run(simple(20), 0.2) if not step.why_dense)
    assert {step[:2] for step in run(simple(20), 0)} == {(0, None)}


@pytest.mark.parametrize(("steps", "split"), [(4, 2), (8, 1), (20, 10), (30, 7)])
@pytest.mark.parametrize("start", [0, 0.2])
def test_split_samplers_agree_with_one_sampler(steps, split, start):
    sigmas = simple(steps)
    parts = run(sigmas[: split + 1], start=start) + run(sigmas[split:], start=start)
    assert shares(parts) == shares(run(sigmas, start=start))


@pytest.mark.parametrize("start", [0, 0.2])
@pytest.mark.parametrize(
    "sigmas",
    [simple(66)[-21:], [(1 - 0.56 * step / 19) ** 7 for step in range(20)] + [0.0]],
    ids=["denoise 0.3", "karras"],
)
def test_the_slider_is_the_mean_on_any_schedule_whose_steps_the_host_knows(sigmas, start):
    def part(first, last):
        schedule = Schedule(Settings("sla", 0.8, sparse_start=start), shifted, falls=True)
        schedule.before, schedule.after = sigmas[:first], sigmas[last:-1]
        return shares(schedule.at(sigma, sigmas[first : last + 1]) for sigma in sigmas[first:last])

    assert fmean(part(0, 20)) == pytest.approx(0.2, rel=1e-3) and part(0, 7) + part(7, 20) == part(0, 20)


def test_an_evaluation_within_a_step_has_the_steps_share():
    sigmas = simple(8)
    middles = [fmean(pair) for pair in itertools.pairwise(sigmas)]
    assert shares(run(sigmas, at=middles)) == shares(run(sigmas))
    assert shares(run(sigmas[:5], at=[sigmas[4]])) == shares(run(sigmas))[4:5]


@pytest.mark.parametrize("sigmas", [[], [0.5], [0.5, 0.5], [0.1, 0.5, 0.9], [30.0, 20.0, 0.5, 0.0]])
def test_odd_schedules_still_get_a_share(sigmas):
    assert all(0.05 < share < 0.5 for share in shares(run(sigmas, at=[0.5, 1.0])))


def test_other_formulas_stay_flat():
    assert {step.sparsity for step in run(simple(20), falls=False)} == {0.8}
