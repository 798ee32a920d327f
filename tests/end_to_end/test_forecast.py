"""Forecasting in a real ComfyUI, on the second small model, against the same run with every step real."""

from dataclasses import replace

import pytest
import torch
from host import BACKEND, insert, needs, status

from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.testing import fp64
from tools.comfyui import wan
from tools.shapes import render, scenes, textures
from tools.shapes.model import TEXT_WIDTH, TEXTURES_FILE, SmallWan

pytestmark = pytest.mark.xdist_group("forecast")
CLIP = render.Clip(frames=2, pixels=32, prompt="ripples", cfg=3, seed=11)
USUAL = ["euler", "uni_pc", "res_multistep", "dpmpp_2m"]
FORECAST = [*USUAL, "ddim", "uni_pc_bh2", "ipndm", "deis", "gradient_estimation", "sa_solver"]
ON_CHANGE = pytest.mark.on_change(
    "ComfyUI", files=["runtime/forecast/*.py", "nodes/hook/forecasting.py", "tools/comfyui/pinned.py"]
)


def report(comfyui):
    return status(comfyui, "reports")["report"]


def compare(comfyui, edit=lambda nodes: nodes, clip=CLIP, **patch):
    """The worst video's PSNR, and the report's `forecast`."""
    patch = {"mode": "dense", "forecast": 0.5} | patch
    exact, own = (
        wan.sample(comfyui, edit(render.workflow(clip, **x))).latent for x in (patch | {"forecast": 0}, patch)
    )
    return float(render.psnr(scenes.to_pictures(own), scenes.to_pictures(exact)).min()), report(comfyui)["forecast"]


def with_sampler(**inputs):
    def edit(nodes):
        nodes[wan.SAMPLER]["inputs"] |= inputs
        return nodes

    return edit


def choices(comfyui, name):
    return comfyui.ask("/object_info/KSampler")["KSampler"]["input"]["required"][name][0]


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def test_comfyui_runs_the_second_model_as_it_was_trained(comfyui):
    latent = wan.sample(comfyui, render.workflow(replace(CLIP, steps=1))).latent
    noise, model = (
        torch.randn(latent.shape, generator=torch.Generator().manual_seed(CLIP.seed)),
        SmallWan.load(TEXTURES_FILE),
    )
    with torch.no_grad():
        wanted, unwanted = (
            model(noise, torch.ones(1), textures.conditioning(seed, TEXT_WIDTH)).double()
            for seed in (textures.PROMPTS[CLIP.prompt], textures.NO_PROMPT)
        )
    assert fp64.error(latent, noise - torch.lerp(unwanted, wanted, CLIP.cfg)) < 0.02 < fp64.error(wanted, unwanted)


def test_it_is_off_unless_set(comfyui):
    comfyui.run(render.workflow(replace(CLIP, steps=6), mode="dense"))
    assert report(comfyui)["forecast"] is None and report(comfyui)["settings"]["forecast"] == 0


def test_the_report_and_the_progress(comfyui):
    sample = wan.sample(comfyui, render.workflow(CLIP, mode="dense", forecast=0.5, strict=True))
    facts = report(comfyui)
    forecast, passes = facts["forecast"], len(facts["forecast"]["real_steps"])
    assert (forecast["steps"], forecast["reason"], facts["warnings"]) == (20, None, [])
    assert sum(row["calls"] for row in facts["kernels"]) == 8 * passes and len(sample.step_ends) == 20
    assert 0 < forecast["measured_miss"] < 0.2 and forecast["seconds_saved"] > 0
    assert any(line.startswith(f"Forecast {20 - passes} of 20 steps") for line in facts["lines"])
    assert torch.equal(wan.sample(comfyui, render.workflow(CLIP, mode="dense", forecast=0.5)).latent, sample.latent)


@pytest.mark.parametrize("sampler", FORECAST)
def test_a_sampler_that_can_be_forecast(comfyui, sampler):
    psnr, forecast = compare(comfyui, with_sampler(sampler_name=sampler))
    assert psnr > (42 if sampler in USUAL else 35)
    assert len(forecast["real_steps"]) <= (15 if sampler in USUAL else 20)


@ON_CHANGE
@pytest.mark.parametrize("half", [0, 1])
def test_every_other_sampler_runs_every_step_and_says_why(comfyui, half):
    for sampler in [name for name in choices(comfyui, "sampler_name") if name not in FORECAST][half::2]:
        clip = replace(CLIP, frames=1, pixels=16, steps=6, sampler=sampler)
        psnr, forecast = compare(comfyui, clip=clip, forecast=1)
        assert psnr == torch.inf and forecast["reason"].startswith("this sampler"), sampler


@ON_CHANGE
def test_every_scheduler(comfyui):
    for scheduler in choices(comfyui, "scheduler"):
        psnr, forecast = compare(comfyui, with_sampler(scheduler=scheduler))
        assert psnr > 38 and len(forecast["real_steps"]) < 18, scheduler


def test_a_batch(comfyui):
    psnr, forecast = compare(comfyui, clip=replace(CLIP, videos=3))
    assert psnr > 42 and not forecast["reason"]


@pytest.mark.parametrize("edge", [0, 48], ids=["hard", "soft"])
def test_a_mask_with_a_lower_denoise(comfyui, edge):
    def edit(nodes):
        size = 4 * CLIP.pixels
        nodes["solid"] = node("SolidMask", value=1, width=size // 2, height=size)
        nodes["soft"] = node("FeatherMask", mask=["solid", 0], left=0, top=0, right=edge, bottom=0)
        nodes["empty"] = node("SolidMask", value=0, width=size, height=size)
        nodes["mask"] = node("MaskComposite", destination=["empty", 0], source=["soft", 0], x=0, y=0, operation="add")
        nodes["masked"] = node("SetLatentNoiseMask", samples=[wan.LATENT, 0], mask=["mask", 0])
        return with_sampler(latent_image=["masked", 0], denoise=0.7)(nodes)

    psnr, forecast = compare(comfyui, edit)
    assert 42 < psnr < torch.inf and len(forecast["real_steps"]) <= 15
    exact, own = (wan.sample(comfyui, edit(render.workflow(CLIP, mode="dense", forecast=x))).latent for x in (0, 0.5))
    torch.testing.assert_close(own[..., 9:], exact[..., 9:])


def test_split_samplers_hand_over_the_repaired_latent(comfyui):
    def edit(nodes):
        inputs = nodes[wan.SAMPLER]["inputs"]
        inputs["noise_seed"] = inputs.pop("seed")
        first = {"add_noise": "enable", "start_at_step": 0, "end_at_step": 13, "return_with_leftover_noise": "enable"}
        last = {"add_noise": "disable", "start_at_step": 13, "end_at_step": 20, "return_with_leftover_noise": "disable"}
        nodes["early"] = node("KSamplerAdvanced", **inputs | first)
        nodes[wan.SAMPLER] = node("KSamplerAdvanced", **inputs | last | {"latent_image": ["early", 0]})
        return nodes

    psnr, forecast = compare(comfyui, edit, forecast=0.6)
    assert psnr > 48 and forecast["steps"] == 20 and {12, 13, 14, 15} < set(forecast["real_steps"]) != set(range(20))


def test_another_guider_and_its_denoised_output(comfyui):
    def edit(nodes, slot=1):
        model, conditions = {"model": ["timer", 0]}, {"cond1": [wan.POSITIVE, 0], "cond2": [wan.POSITIVE, 0]}
        cfgs = {"cfg_conds": 2, "cfg_cond2_negative": 3, "style": "regular", "negative": [wan.NEGATIVE, 0]}
        nodes["guider"] = node("DualCFGGuider", **model, **conditions, **cfgs)
        nodes["sigmas"] = node("BasicScheduler", **model, scheduler="simple", steps=20, denoise=1)
        nodes["noise"], nodes["sampler"] = (
            node("RandomNoise", noise_seed=0),
            node("KSamplerSelect", sampler_name="euler"),
        )
        links = {name: [name, 0] for name in ("guider", "sigmas", "noise", "sampler")}
        nodes[wan.SAMPLER] = node("SamplerCustomAdvanced", **links, latent_image=[wan.LATENT, 0])
        nodes["unscaled"]["inputs"]["samples"] = [wan.SAMPLER, slot]
        return nodes

    psnr, forecast = compare(comfyui, edit)
    assert psnr > 42 and not forecast["reason"]
    both = (
        wan.sample(comfyui, edit(render.workflow(CLIP, mode="dense", forecast=0.5), slot)).latent for slot in (0, 1)
    )
    torch.testing.assert_close(*both, atol=1e-4, rtol=0)


def a_second_prompt(nodes):
    nodes["other"] = node("RandomConditioning", **nodes[wan.POSITIVE]["inputs"] | {"seed": textures.PROMPTS["lava"]})
    nodes["late"] = node("ConditioningSetTimestepRange", conditioning=["other", 0], start=0.57, end=1)
    nodes["both"] = node("ConditioningCombine", conditioning_1=[wan.POSITIVE, 0], conditioning_2=["late", 0])
    return with_sampler(positive=["both", 0])(nodes)


def skipped_layers(nodes):
    inputs = {"double_layers": "2", "single_layers": "", "scale": 2, "start_percent": 0.57, "end_percent": 1}
    return insert(nodes, wan.SHIFT, "SkipLayerGuidanceDiT", **inputs, rescaling_scale=0)


@pytest.mark.parametrize("edit", [a_second_prompt, skipped_layers])
def test_what_starts_midway_gets_real_steps(comfyui, edit):
    psnr, forecast = compare(comfyui, edit, forecast=0.7)
    assert psnr > 40 and {11, 12, 13, 14} < set(forecast["real_steps"]) and not forecast["reason"]


def test_context_windows(comfyui):
    windows = {"context_length": 5, "context_overlap": 0, "context_schedule": "standard_static", "context_stride": 1}
    windows |= {"closed_loop": False, "fuse_method": "flat", "freenoise": False}
    windows |= {"retain_first_frame": False, "split_conds_to_windows": False}
    psnr, forecast = compare(
        comfyui, lambda nodes: insert(nodes, wan.SHIFT, "WanContextWindowsManual", **windows), replace(CLIP, frames=4)
    )
    assert psnr > 42 and not forecast["reason"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU can stand for two cards")
def test_two_cards(comfyui):
    needs(comfyui, "0.30.0")
    psnr, forecast = compare(comfyui, lambda nodes: insert(nodes, wan.LOADER, "SecondCard"))
    assert psnr > 42 and not forecast["reason"]


def test_a_compiled_model(comfyui):
    psnr, forecast = compare(comfyui, lambda nodes: insert(nodes, wan.SHIFT, "FullGraph", what="blocks"))
    assert psnr > 42 and not forecast["reason"]


def test_a_model_that_predicts_noise(comfyui):
    psnr, forecast = compare(comfyui, lambda nodes: insert(nodes, wan.SHIFT, "PredictsNoise"))
    assert psnr > 42 and len(forecast["real_steps"]) <= 15


@pytest.mark.parametrize("family", ["h3", "ltx-2"])
@pytest.mark.parametrize("is_rough", [False, True])
def test_audio_is_judged_on_its_own(comfyui, family, is_rough):
    needs(comfyui, "0.30.0")
    sampler = {"seed": 0, "steps": 12, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    links = {"positive": ["tiny", 1], "negative": ["tiny", 1], "latent_image": ["tiny", 2]}
    comfyui.run(
        {
            "tiny": node("TinyModel", family=family, seed=0, text=19, referring=False, subclass=False),
            "known": node("KnownVelocity", model=["tiny", 0], rough_audio=is_rough),
            wan.PATCH: node("AttentionPatch", model=["known", 0], mode="dense", sparsity=0.8, forecast=0.6),
            "sampler": node("KSampler", model=[wan.PATCH, 0], **sampler, **links),
            "finish": node("Finish", samples=["sampler", 0]),
        }
    )
    assert (len(report(comfyui)["forecast"]["real_steps"]) == 12) == is_rough


@pytest.mark.parametrize("after", [wan.LOADER, wan.SHIFT])
@pytest.mark.parametrize("cache", ["EasyCache", "LazyCache", "SkipsBlocksAtTimes"])
def test_beside_another_cache_it_stands_down(comfyui, cache, after):
    inputs = {"reuse_threshold": 0.1, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
    psnr, forecast = compare(comfyui, lambda nodes: insert(nodes, after, cache, **inputs), replace(CLIP, steps=10))
    assert psnr == torch.inf and "another cache" in forecast["reason"]


def test_with_sla_the_slider_is_the_mean_over_the_passes(comfyui):
    comfyui.run(
        render.workflow(
            replace(CLIP, frames=4, pixels=64, cfg=1), mode="sla", sparsity=0.7, forecast=0.7, strict=True, max_error=0
        )
    )
    facts = report(comfyui)
    assert len(facts["forecast"]["real_steps"]) <= 13 and f"sla on {BACKEND}" in {x["kernel"] for x in facts["kernels"]}
    assert facts["sparsity_reached"] == pytest.approx(0.7, abs=0.02) and facts["warnings"] == []


@pytest.mark.parametrize("where", ["nowhere", "error", "interrupt at the third pass"])
def test_nothing_is_kept_after_a_run(comfyui, where):
    nodes = insert(render.workflow(CLIP, mode="dense", forecast=0.5), wan.SHIFT, "Spoil", where=where)
    assert comfyui.wait(comfyui.queue(nodes), 300)["status"]["completed"] == (where == "nowhere")
    assert comfyui.ask("/tests/forecast_tensors") == 0


def test_a_later_patch_without_a_forecast_replaces_one_with(comfyui):
    nodes = insert(
        render.workflow(CLIP, mode="dense", forecast=1), wan.PATCH, "AttentionPatch", mode="dense", sparsity=0.8
    )
    own = wan.sample(comfyui, nodes).latent
    assert torch.equal(own, wan.sample(comfyui, render.workflow(CLIP, mode="dense")).latent)


def test_a_value_off_the_slider_is_refused(comfyui):
    with pytest.raises(RunError, match="forecast"):
        comfyui.run(render.workflow(CLIP, forecast=2))
