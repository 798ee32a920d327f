"""apply() on diffusers' own pipelines: the schedule and the report."""

import json
import statistics

import pytest
import torch
from patched import BACKEND, apply, calls_by_reason, placed, run
from tiny_diffusers import PIPELINES, VIDEO, diffusers, generate, wan, wan_pipeline

import attention_patch
from attention_patch.kernels.testing import fp64
from attention_patch.pipelines.timesteps import as_sigmas, share_left
from attention_patch.runtime.schedule import Schedule
from attention_patch.runtime.settings import Settings

TOP_K = {"skipped": "drop", "regroup": False}


def sparsities(calls):
    return [1 - (call.inputs.share or 1 - call.spec.sparsity) for call in calls if call.inputs.k.shape[2] >= VIDEO]


@pytest.mark.parametrize("name", PIPELINES)
def test_one_line(name, calls):
    pipeline, inputs = placed(*PIPELINES[name]())
    exact = generate(pipeline, inputs, steps=4)
    patch = apply(pipeline, mode="sla")
    assert 0 < fp64.error(generate(pipeline, inputs, steps=4), exact) < 0.02

    by_step = sparsities(calls)[::2]
    assert by_step == sorted(set(by_step))
    assert statistics.fmean(by_step) == pytest.approx(0.8, abs=0.01)
    report = json.loads(json.dumps(patch.report()))
    row = report["kernels"][0]
    assert (row["kernel"], row["calls"], row["reason"]) == (f"sla on {BACKEND}", 8, None)
    assert (report["format_version"], report["warnings"], report["settings"]["references"]) == (1, [], "sparse")
    assert 0.6 < report["sparsity_reached"] < 0.82
    assert 0 < report["measured_error"] < 0.5
    assert report["sampling_seconds"] > 0

    patch.remove()
    assert torch.equal(generate(pipeline, inputs, steps=4), exact)
    assert json.loads(json.dumps(patch.report())) == report


@pytest.mark.parametrize("experts", [1, 2])
def test_sparse_start_and_end_are_shares_of_the_steps(experts, calls):
    pipeline, inputs = placed(*wan_pipeline(experts, layers=1))
    patch = apply(pipeline, "sla", sparsity=0.5, sparse_start=0.2, sparse_end=0.8, **TOP_K)
    generate(pipeline, inputs | {"guidance_scale": 4, "negative_prompt_embeds": -inputs["prompt_embeds"]}, steps=5)
    assert sparsities(calls) == [0, 0, *[0.5] * 6, 0, 0]

    # The next generation has a report of its own, and follows a scheduler that was swapped in.
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=12.0)
    generate(pipeline, inputs, steps=3)
    assert sparsities(calls)[10:] == [0, 0.5, 0.5]
    assert sum(calls_by_reason(patch).values()) == 6


def test_a_bare_model_goes_by_the_noise_level_or_by_a_given_scheduler(calls):
    pipeline, inputs = placed(*wan_pipeline(layers=1))
    for scheduler in (None, pipeline.scheduler):
        apply(pipeline.transformer, "sla", sparsity=0.5, sparse_start=0.25, scheduler=scheduler, **TOP_K)
        generate(pipeline, inputs, steps=4)
    assert [timestep > 750 for timestep in pipeline.scheduler.timesteps] == [True, True, True, False]
    assert sparsities(calls) == [0, 0, 0, 0.5, 0, 0.5, 0.5, 0.5]


@pytest.mark.parametrize("kind", ["FlowMatchEulerDiscreteScheduler", "CogVideoXDDIMScheduler"])
@pytest.mark.parametrize("first", [0, 20])
def test_each_step_is_found_from_a_timestep_in_bf16(kind, first):
    scheduler = getattr(diffusers, kind)(**{"shift": 12.0} if "Flow" in kind else {})
    scheduler.set_timesteps(50)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(first)
    schedule, numbers = Schedule(Settings("sla"), share_left, falls=True), []
    for timestep in scheduler.timesteps[first:]:
        numbers.append(schedule.at(*as_sigmas(float(timestep.bfloat16() / 1000) * 1000, scheduler)).number)
        scheduler.step(torch.zeros(1), timestep, torch.zeros(1))
    assert numbers == list(range(first, 50))


def test_cfg_passes_and_near_steps_share_a_token_order_as_under_the_node(calls):
    pipeline, inputs = placed(*wan_pipeline(layers=1))
    inputs |= {"guidance_scale": 4, "negative_prompt_embeds": -inputs["prompt_embeds"]}
    patch = apply(pipeline, "sla")
    first = generate(pipeline, inputs, steps=12)
    assert [call.inputs.order is not None for call in calls if call.is_sparse] == [False, True, True, True] * 6
    assert patch.generation.orders.bytes == 0 and torch.equal(generate(pipeline, inputs, steps=12), first)
    # The share is data, so the steps need few plans.
    assert len({call.inputs.share for call in calls if call.is_sparse}) == 12
    assert len({call.spec for call in calls if call.is_sparse}) <= 6


def test_max_error_buys_exact_work():
    model, inputs = placed(*wan(layers=1))
    reports = []
    for bound in (None, 0.03):
        with apply(model, "sla", sparsity=0.9, max_error=bound, strict=True) as patch:
            run(model, inputs)
        reports.append(patch.report())
    assert reports[1]["measured_error"] <= 0.03 < reports[0]["measured_error"]
    assert reports[1]["sparsity_reached"] < reports[0]["sparsity_reached"]
    assert "max_error needs" in apply(model, "sage2", max_error=0.1).report()["warnings"][0]


@pytest.mark.parametrize(("skipped", "bound"), [("auto", Settings.max_error), ("drop", 0)])
def test_the_default_bound_applies_where_it_can(calls, skipped, bound):
    model, inputs = placed(*wan(layers=1))
    with attention_patch.apply(model, "sla", skipped=skipped, strict=True) as patch:
        run(model, inputs)
    assert [call.spec.max_error or 0 for call in calls if call.is_sparse] == [bound]
    assert patch.report()["warnings"] == []
