"""apply(forecast=) on diffusers' own pipelines."""

import copy

import pytest
import torch
from patched import apply, placed, run
from tiny_diffusers import PIPELINES, diffusers, generate, wan, wan_pipeline
from torch._dynamo.testing import CompileCounterWithBackend

from attention_patch.kernels.testing import fp64

STEPS = 16
CACHE = diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)


def smoothed(pipeline):
    """Random weights change at random with the timestep, which no trained model does."""
    for model in (pipeline.transformer, getattr(pipeline, "transformer_2", None)):
        for module in model.modules() if model else ():
            if isinstance(module, diffusers.models.embeddings.Timesteps):
                module.scale = 0.002
    return pipeline


def small_wan(experts=1):
    pipeline, inputs = placed(*wan_pipeline(experts, layers=1))
    guided = {"guidance_scale": 3, "negative_prompt_embeds": -inputs["prompt_embeds"], "height": 64, "width": 64}
    return smoothed(pipeline), inputs | guided


def stand_ins(pipeline):
    return {"step"} & vars(pipeline.scheduler).keys() or vars(pipeline.transformer).get("_compiled_call_impl")


@pytest.mark.parametrize("name", PIPELINES)
def test_the_model_runs_less_often_and_the_result_stays_close(name):
    pipeline, inputs = placed(*PIPELINES[name]())
    smoothed(pipeline)
    inputs |= {"height": 128, "width": 128}
    exact, passes = generate(pipeline, inputs, STEPS), []
    for model in filter(None, (pipeline.transformer, getattr(pipeline, "transformer_2", None))):
        model.proj_out.register_forward_hook(lambda *_: passes.append(1))
    patch = apply(pipeline, "dense", forecast=0.5)
    own = generate(pipeline, inputs, STEPS)
    forecast = patch.report()["forecast"]
    assert forecast["steps"] == STEPS and len(passes) == len(forecast["real_steps"]) <= 12
    assert not stand_ins(pipeline) and torch.equal(generate(pipeline, inputs, STEPS), own)
    patch.remove()
    fewer = generate(pipeline, inputs, len(forecast["real_steps"]))
    assert 0 < fp64.error(own, exact.double()) < fp64.error(fewer, exact.double()) / 2


def test_with_cfg_each_expert_has_a_history_of_its_own():
    pipeline, inputs = small_wan(experts=2)
    exact, patch = generate(pipeline, inputs, STEPS), apply(pipeline, "dense", forecast=0.7)
    assert fp64.error(generate(pipeline, inputs, STEPS), exact.double()) < 0.01
    second = int((pipeline.scheduler.timesteps >= 875).sum())
    assert set(range(second - 1, second + 3)) < set(patch.report()["forecast"]["real_steps"]) != set(range(STEPS))


def test_with_sla_the_slider_is_the_mean_over_the_passes(calls):
    pipeline, inputs = placed(*wan_pipeline(layers=1))
    apply(smoothed(pipeline), "sla", sparsity=0.75, forecast=0.7)
    generate(pipeline, inputs, STEPS)
    shares = [call.inputs.share for call in calls if call.is_sparse]
    assert len(shares) < 12 and sum(shares) / len(shares) == pytest.approx(0.25, abs=0.03)


def test_a_compiled_model_is_not_compiled_again():
    pipeline, inputs = small_wan()
    with apply(pipeline, "dense", forecast=0.7):
        wanted = generate(pipeline, inputs, STEPS)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    pipeline.transformer.compile(backend=counter, fullgraph=True)
    compiled = pipeline.transformer._compiled_call_impl
    apply(pipeline, "dense", forecast=0.7)
    assert fp64.error(generate(pipeline, inputs, STEPS), wanted.double()) < 1e-5
    assert counter.frame_count == 1 and pipeline.transformer._compiled_call_impl is compiled
    torch.compiler.reset()


@pytest.mark.parametrize("then", ["generate", "call the model", "remove"])
def test_an_interrupt_in_a_forecast_step_leaves_no_stale_output(then):
    pipeline, inputs = small_wan()
    patch, (_, model_inputs) = apply(pipeline, "dense", forecast=0.7), placed(*wan(layers=1))
    wanted, alone = generate(pipeline, inputs, STEPS), run(copy.deepcopy(pipeline.transformer), model_inputs)
    skipped = min(set(range(STEPS)) - set(patch.report()["forecast"]["real_steps"]))

    def interrupt(_pipeline, step, _timestep, tensors):
        if step + 1 == skipped:
            raise KeyboardInterrupt
        return tensors

    with pytest.raises(KeyboardInterrupt):
        generate(pipeline, inputs | {"callback_on_step_end": interrupt}, STEPS)
    if then == "generate":
        assert torch.equal(generate(pipeline, inputs, STEPS), wanted)
    elif then == "call the model":
        assert fp64.error(run(pipeline.transformer, model_inputs), alone.double()) < 1e-4
    else:
        patch.remove()
    assert not stand_ins(pipeline)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.transformer.enable_cache(CACHE), "another cache"),
        (lambda x: setattr(x, "scheduler", diffusers.UniPCMultistepScheduler()), "only a flow model"),
        (lambda x: setattr(x, "scheduler", diffusers.FlowMatchHeunDiscreteScheduler()), "does not fall"),
        (
            lambda x: setattr(x, "scheduler", diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)),
            "noise",
        ),
    ],
)
def test_where_it_cannot_forecast_it_runs_every_step_and_says_why(change, words):
    pipeline, inputs = small_wan()
    change(pipeline)
    patch = apply(pipeline, "dense", forecast=1)
    generate(pipeline, inputs, 8)
    assert words in patch.report()["forecast"]["reason"] and not stand_ins(pipeline)


def test_a_model_without_its_scheduler_says_so():
    model, inputs = placed(*wan(layers=1))
    patch = apply(model, "dense", forecast=0.5)
    run(model, inputs)
    assert patch.report()["warnings"][0].startswith("No step was forecast")
