"""Forecasting, on a model whose velocity is known in closed form: independent normal values of many sizes, in fp64."""

import itertools
import weakref
from statistics import fmean

import pytest
import torch

from attention_patch.kernels.testing import fp64
from attention_patch.runtime.forecast import forecaster as module
from attention_patch.runtime.forecast.forecaster import Forecaster
from attention_patch.runtime.forecast.parts import Parts
from attention_patch.runtime.forecast.shares import Shares

VALUES = 4096
SIZES = torch.logspace(-1.5, 1, VALUES, dtype=torch.float64)


def schedule(steps=20, shift=5):
    return [shift * left / (1 + (shift - 1) * left) for left in torch.linspace(1, 0, steps + 1).double().tolist()]


def smooth(x, sigma, step):
    return x * (sigma - (1 - sigma) * SIZES**2) / (((1 - sigma) * SIZES) ** 2 + sigma**2)


def noise(seed, batch=1):
    return torch.randn(batch, VALUES, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def euler(model, sigmas, forecaster=None, batch=1, churn=lambda step: 0, seed=0):
    x = noise(seed, batch)
    for step, (sigma, after) in enumerate(itertools.pairwise(sigmas)):
        x = x + churn(step) * noise(100 + step, batch)
        if forecaster and forecaster.begin(sigma, x):
            velocity = forecaster.forecast()
        else:
            velocity = model(x + offset_of(forecaster), sigma, step)
            if forecaster:
                forecaster.record(velocity)
        x = x + (after - sigma) * velocity
    return x + offset_of(forecaster)


def offset_of(forecaster):
    return 0 if forecaster is None or forecaster.offset is None else forecaster.offset


def forecast(model=smooth, strength=0.5, sigmas=None, breaks=(), parts=None, **options):
    sigmas = sigmas or schedule()
    forecaster = Forecaster(strength, sigmas, breaks)
    forecaster.parts = parts
    error = fp64.error(euler(model, sigmas, forecaster, **options), euler(model, sigmas, **options))
    return forecaster, error


@pytest.mark.parametrize("seed", range(12))
def test_on_any_schedule_it_beats_simply_taking_so_few_steps(seed):
    steps, shift = (12, 20, 30, 50)[seed % 4], (1, 3, 8)[seed % 3]
    forecaster, error = forecast(sigmas=schedule(steps, shift), seed=seed)
    passes = steps - len(forecaster.forecast_steps)
    fewer, exact = (euler(smooth, schedule(count, shift), seed=seed) for count in (passes, steps))
    assert passes < steps and error < min(0.012, fp64.error(fewer, exact) / 3)
    assert {0, 1, 2, steps - 1}.isdisjoint(forecaster.forecast_steps) and 0 < max(forecaster.misses) < 0.5


def test_the_slider_has_no_cliff():
    runs = [forecast(strength=step / 20, sigmas=schedule(40)) for step in range(1, 21)]
    passes = [40 - len(forecaster.forecast_steps) for forecaster, _ in runs]
    assert passes[0] >= 38 and passes[-1] <= 12
    assert all(-1 <= before - after <= 0.3 * before for before, after in itertools.pairwise(passes))
    assert all(after < 3 * before + 0.002 for (_, before), (_, after) in itertools.pairwise(runs))


def rough_in(part):
    def model(x, sigma, step):
        velocity = smooth(x, sigma, step)
        velocity[part] += 0.5 * noise(step + 1, len(x))[part]
        return velocity

    return model


def test_one_rough_video_of_a_batch_decides_for_all():
    alone, _ = forecast(batch=16)
    together, _ = forecast(rough_in(15), batch=16)
    assert len(alone.forecast_steps) >= 8 and together.forecast_steps == []


def test_a_little_rough_audio_counts_as_much_as_the_video():
    model, like = rough_in((0, slice(-16, None))), noise(0)
    assert forecast(model)[0].forecast_steps
    assert forecast(model, parts=Parts(like, [VALUES - 16, 16]))[0].forecast_steps == []


def test_what_a_mask_leaves_alone_does_not_count():
    parts = Parts(noise(0), mask=(torch.arange(VALUES) >= VALUES // 2).float())
    assert len(forecast(rough_in((0, slice(VALUES // 2))), parts=parts)[0].forecast_steps) >= 6


def test_noise_in_each_step_is_not_taken_for_curvature():
    def sparse(x, sigma, step):
        return smooth(x, sigma, step) + 0.01 * noise(step + 1)

    sigmas = schedule(40)
    exact, forecaster = euler(smooth, sigmas), Forecaster(0.5, sigmas)
    error = fp64.error(euler(sparse, sigmas, forecaster), exact)
    assert len(forecaster.forecast_steps) >= len(forecast(sigmas=sigmas)[0].forecast_steps) - 6
    assert error < 0.012


@pytest.mark.parametrize("first", [0, 7, 8, 9])
def test_no_step_with_fresh_noise_is_forecast(first):
    forecaster, error = forecast(churn=lambda step: 0.1 * (step >= first))
    assert all(step < first for step in forecaster.forecast_steps) and error < 0.01
    assert first or (forecaster.reason, error) == (module.FRESH_NOISE, 0)


def test_a_velocity_that_swings_at_first_is_not_taken_for_fresh_noise():
    def model(x, sigma, step):
        return smooth(x, sigma, step) + (step < 6) * 3 * (-1) ** step

    assert len(forecast(model, sigmas=schedule(30))[0].forecast_steps) >= 8


@pytest.mark.parametrize("switch", [8, 9, 10, 11])
def test_a_change_of_conditions_gets_real_steps_on_both_sides(switch):
    def model(x, sigma, step):
        return smooth(x, sigma, step) + 0.3 * (step >= switch)

    forecaster, error = forecast(model, breaks={switch})
    assert set(range(switch - 1, switch + 3)).isdisjoint(forecaster.forecast_steps) and error < 0.01


def test_after_a_nan_every_step_is_real():
    forecaster, _ = forecast(lambda x, sigma, step: smooth(x, sigma, step) * (torch.nan if step == 2 else 1))
    assert forecaster.forecast_steps == []


@pytest.mark.parametrize(
    ("sigmas", "reason"),
    [
        (schedule(4), module.FEW_STEPS),
        ([1, 0.9, 0.8, 0.8, 0.5, 0.2, 0], module.ODD_SIGMAS),
        ([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7], module.ODD_SIGMAS),
    ],
)
def test_schedules_that_cannot_be_forecast(sigmas, reason):
    forecaster, error = forecast(strength=1, sigmas=sigmas)
    assert (forecaster.reason, forecaster.forecast_steps, error) == (reason, [], 0)


def test_it_holds_four_velocities_and_at_the_end_none():
    alive, most = weakref.WeakValueDictionary(), []

    def model(x, sigma, step):
        most.append(len(alive))
        alive[step] = velocity = smooth(x, sigma, step)
        return velocity

    euler(model, schedule(50), forecaster := Forecaster(0.3, schedule(50)))
    forecaster.end()
    assert max(most) == 4 and not alive and forecaster.offset is None


@pytest.mark.parametrize("real", [[0, 1, 2, 3, 5, 7, 10, 13, 16, 19], [0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 17, 18, 19]])
def test_the_mean_share_is_over_the_passes_and_those_beside_gaps_get_more(real):
    usual = {step: 0.4 / 5 ** (step / 20) for step in range(20)}
    shares, given = Shares(usual), {}
    for index, step in enumerate(real):
        # The first three steps do not know yet that any will be forecast.
        shares.allot(real[index:] if index >= 3 else range(step, 20))
        given[step] = shares.share or usual[step]
    assert fmean(given.values()) == pytest.approx(fmean(usual.values()))
    assert given[2] == usual[2] and given[10] / usual[10] > 1.1 * given[3] / usual[3]
