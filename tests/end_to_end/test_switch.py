"""The default mode, for models that have no patch of their own, in a real ComfyUI."""

import json

import pytest
import torch
from host import BACKEND, SHARED_SIZE, insert, serve, status, store, store_settings, weights_with_branches
from safetensors import safe_open

from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.testing import fp64
from attention_patch.runtime.settings import Settings
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("switch")
SETTING, VARIABLE = "AttentionPatch.DefaultMode", "ATTENTION_PATCH_DEFAULT"
VIDEO = wan.Video(256, 256, 9, steps=2)
CALLS = 2 * SHARED_SIZE.layers * VIDEO.steps


def set_mode(comfyui, mode):
    comfyui.fetch(f"/settings/{SETTING}", mode)


@pytest.fixture
def switch(comfyui):
    yield lambda mode: set_mode(comfyui, mode)
    store_settings(comfyui.base, "{}")


@pytest.fixture(scope="module")
def plain(comfyui):
    # On Hopper, torch picks another kernel for a process's first attention call.
    wan.sample(comfyui, wan.workflow(VIDEO))
    return wan.sample(comfyui, wan.workflow(VIDEO)).latent


def sample(comfyui, nodes):
    """The latent, and what the run logged."""
    earlier = comfyui.log.stat().st_size
    latent = wan.saved_latent(comfyui, comfyui.run(nodes))
    return latent, comfyui.log.read_bytes()[earlier:].decode(errors="replace")


def default(comfyui):
    return comfyui.ask("/attention_patch/status")["default"]


def kernels(facts):
    return {row["kernel"]: row["calls"] for row in facts["kernels"]}


def test_it_is_off_until_it_is_set(comfyui, plain):
    assert default(comfyui) == {"mode": None, "source": None, "error": None}
    assert "Attention Patch" not in sample(comfyui, wan.workflow(VIDEO))[1]


def test_comfyuis_sampler_and_cache_stay_its_own(comfyui, switch):
    for_branches = {"load_lora", "add_patches", "get_key_patches", "state_dict_for_saving", "save_checkpoint"}
    for mode in ("sla", "off"):
        switch(mode)
        nodes = wan.workflow(VIDEO)
        entry = comfyui.wait(comfyui.queue(nodes))
        assert (entry["prompt"][2].keys() == nodes.keys()) == (mode == "off")
        assert {"load_lora"} <= set(comfyui.ask("/tests/patched")) <= for_branches


def test_a_prompt_from_the_history_runs_again_as_it_did(comfyui, switch):
    switch("int8")
    entry = comfyui.wait(comfyui.queue(wan.workflow(VIDEO)))
    stored = entry["prompt"][2]
    stored["timer"]["inputs"]["run"] += " again"
    switch("sla")
    assert torch.equal(sample(comfyui, stored)[0], wan.saved_latent(comfyui, entry["outputs"]))


def test_an_outputs_metadata_says_what_made_it_even_from_the_cache(comfyui, switch):
    def saved(nodes, extra):
        request = {"prompt": nodes, "extra_data": {"extra_pnginfo": {"workflow": {"extra": extra}}}}
        (file,) = comfyui.wait(comfyui.ask("/prompt", request)["prompt_id"])["outputs"]["save"]["latents"]
        with safe_open(comfyui.base / "output" / file["filename"], "pt") as opened:
            return json.loads(opened.metadata()["workflow"])["extra"], json.loads(opened.metadata()["prompt"])

    switch("int8")
    nodes, made = wan.workflow(VIDEO), {"mode": "int8", "kernels": [f"int8 on {BACKEND}"], "forecast_steps": 0}
    nodes[wan.SAMPLER]["inputs"]["cfg"] = 1
    for prefix in ("sampled", "cached"):
        nodes["save"]["inputs"]["filename_prefix"] = prefix
        extra, prompt = saved(nodes, {})
        ((patch, note),) = extra["attention_patch"].items()
        assert note == {"default_mode": f"the setting {SETTING}", "samplers": {wan.SAMPLER: made}}
        assert prompt[patch]["_meta"]["attention_patch"] == note
    switch("off")
    assert saved(nodes, extra)[0] == {}


def test_a_guider_and_a_model_in_a_subgraph_are_patched(comfyui, switch):
    switch("int8")
    nodes = wan.workflow(VIDEO)
    nodes["4:1"] = nodes.pop("timer")
    model, schedule = {"model": ["4:1", 0]}, {"scheduler": "simple", "steps": VIDEO.steps, "denoise": 1}
    parts = {
        "guider": ("BasicGuider", model | {"conditioning": [wan.POSITIVE, 0]}),
        "sigmas": ("BasicScheduler", model | schedule),
        "noise": ("RandomNoise", {"noise_seed": 0}),
        "sampler": ("KSamplerSelect", {"sampler_name": "euler"}),
    }
    nodes |= {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in parts.items()}
    links = {name: [name, 0] for name in parts} | {"latent_image": [wan.LATENT, 0]}
    nodes[wan.SAMPLER] = {"class_type": "SamplerCustomAdvanced", "inputs": links}
    assert f"int8 on {BACKEND} x {CALLS}" in sample(comfyui, nodes)[1]


def test_a_report_on_a_model_that_two_samplers_share_is_of_the_nearest(comfyui, switch):
    switch("int8")
    nodes = wan.workflow(VIDEO)
    nodes["shift"] = {"class_type": "ModelSamplingSD3", "inputs": {"model": [wan.LOADER, 0], "shift": 3}}
    late = nodes[wan.SAMPLER]["inputs"] | {"model": ["shift", 0], "latent_image": [wan.SAMPLER, 0], "steps": 1}
    nodes["late"] = {"class_type": "KSampler", "inputs": late}
    inputs = {"model": [wan.LOADER, 0], "samples": ["late", 0]}
    outputs = comfyui.run(nodes | {"report": {"class_type": "AttentionPatchReport", "inputs": inputs}})
    assert kernels(outputs["report"]["attention_report"][0]) == {f"int8 on {BACKEND}": CALLS / 2}


def test_a_malformed_prompt_gets_comfyuis_own_error(comfyui, switch):
    switch("sla")
    with pytest.raises(RunError, match="class_type"):
        comfyui.queue(wan.workflow(VIDEO) | {"broken": {"inputs": {}}})


def test_the_setting_runs_the_mode_and_says_so(comfyui, switch, plain):
    switch("int8")
    latent, log = sample(comfyui, wan.workflow(VIDEO))
    assert 0 < fp64.error(latent, plain.double()) < 0.01
    assert f"runs in mode int8, from the setting {SETTING}" in log and f"int8 on {BACKEND} x {CALLS}" in log
    assert default(comfyui) == {"mode": "int8", "source": f"the setting {SETTING}", "error": None}
    assert status(comfyui, "nodes", "default") == [{"kernel": f"int8 on {BACKEND}", "calls": CALLS, "reason": None}]
    assert status(comfyui, "warnings", "default") == []


def test_sla_is_a_newly_added_node(comfyui, switch):
    with_node = wan.sample(comfyui, wan.workflow(VIDEO, mode="sla", max_error=Settings.max_error))
    switch("sla")
    assert torch.equal(sample(comfyui, wan.workflow(VIDEO))[0], with_node.latent)
    assert status(comfyui, "nodes", "default") == with_node.ran and f"sla on {BACKEND}" in with_node.kernels
    settings = [status(comfyui, "reports", node)["report"]["settings"] for node in ("default", wan.PATCH)]
    assert settings[0] == settings[1] and settings[0]["references"] == Settings.references


def test_a_change_samples_again_and_loads_nothing_again(comfyui, switch, plain):
    nodes, latents, cached = wan.workflow(VIDEO), [], []
    for mode in ("off", "sage2", "sage2", "sla", "off"):
        switch(mode)
        entry = comfyui.wait(comfyui.queue(nodes))
        latents.append(wan.saved_latent(comfyui, entry["outputs"]))
        cached.append(set(dict(entry["status"]["messages"])["execution_cached"]["nodes"]))
    off, sage2, _, sla, off_again = latents
    assert torch.equal(off, plain) and torch.equal(off_again, plain)
    assert 0 < fp64.error(sage2, plain.double()) < fp64.error(sla, plain.double())
    assert [wan.SAMPLER in nodes for nodes in cached[:4]] == [False, False, True, False]
    assert all({wan.LOADER, wan.POSITIVE} <= nodes for nodes in cached[1:])


@pytest.mark.parametrize("class_type", ["ExpandsIntoSampler", "ExpandsIntoAnything"])
def test_a_node_that_expands_into_a_sampler_follows_each_change(comfyui, switch, plain, class_type):
    nodes, errors = wan.workflow(VIDEO), []
    nodes[wan.SAMPLER]["class_type"] = class_type
    for mode in ("sage2", "sla", "off"):
        switch(mode)
        errors.append(fp64.error(sample(comfyui, nodes)[0], plain.double()))
    assert errors[1] > errors[0] > errors[2] == 0


def test_a_patch_and_a_comparison_override_it(comfyui, switch):
    own = wan.sample(comfyui, wan.workflow(VIDEO, mode="dense"))
    switch("sla")
    latent, log = sample(comfyui, wan.workflow(VIDEO, mode="dense"))
    assert torch.equal(latent, own.latent) and "sla" not in log

    nodes = wan.workflow(wan.Video(256, 256, 1, steps=1))
    nodes[wan.SAMPLER]["class_type"] = "AttentionPatchCompare"
    for name in ("save", "times"):
        nodes[name]["inputs"]["samples"] = [wan.SAMPLER, 3]
    compared, log = sample(comfyui, nodes)
    assert "no patch of its own" not in log
    switch("off")
    assert fp64.error(compared, sample(comfyui, wan.workflow(wan.Video(256, 256, 1, steps=1)))[0].double()) < 0.002


def test_another_packs_attention_is_the_models_own_choice(comfyui, switch, plain):
    switch("sla")
    latent, log = sample(comfyui, insert(wan.workflow(VIDEO), wan.LOADER, "OtherAttention", manner="replace"))
    assert torch.equal(latent, plain) and "not applied, because another node has chosen this model's attention" in log


def test_training_is_left_alone(comfyui, switch, plain):
    switch("sla")
    nodes = wan.workflow(VIDEO)
    nodes[wan.SAMPLER]["class_type"] = "SampleWithGradients"
    latent, log = sample(comfyui, nodes)
    assert fp64.error(latent, plain.double()) < 1e-5 and "not applied, because this model is being trained" in log


def test_a_call_that_the_kernels_refuse_is_exact(comfyui, switch, plain):
    switch("sage2")
    comfyui.fetch("/tests/card", {"name": "NVIDIA GeForce GTX 1080", "sm": 61})
    try:
        latent, _ = sample(comfyui, wan.workflow(VIDEO))
    finally:
        comfyui.fetch("/tests/card", {})
    (row,) = status(comfyui, "nodes", "default")
    assert torch.equal(latent, plain) and (row["kernel"], row["calls"]) == ("ComfyUI's attention", CALLS)
    assert row["reason"]


def test_nothing_is_left_on_the_model_even_by_a_run_that_fails(comfyui, switch):
    def holdings(seed):
        nodes["describe"] = {"class_type": "DescribeModel", "inputs": {"model": model, "samples": [wan.SAMPLER, 0]}}
        nodes[wan.SAMPLER]["inputs"]["seed"] = seed
        return comfyui.run(nodes)["describe"]["holds"]

    nodes, model = wan.workflow(VIDEO), ["timer", 0]
    before = holdings(1)
    switch("sla")
    assert holdings(2) == before
    # A text of the wrong width fails inside the model, which stays cached.
    nodes[wan.POSITIVE]["inputs"]["width"] = 7
    with pytest.raises(RunError):
        holdings(3)
    assert status(comfyui, "warnings", "default") == ["The run did not finish."]
    del nodes[wan.POSITIVE]["inputs"]["width"]
    assert holdings(4) == before


def test_the_report_of_two_samplers_and_of_a_cached_one(comfyui, switch):
    switch("int8")
    nodes = wan.workflow(VIDEO)
    nodes["late loader"] = {"class_type": "AttentionPatchLoader", "inputs": nodes[wan.LOADER]["inputs"]}
    late = nodes[wan.SAMPLER]["inputs"] | {"model": ["late loader", 0], "latent_image": [wan.SAMPLER, 0], "steps": 1}
    nodes["late"] = {"class_type": "KSampler", "inputs": late}
    nodes["save"]["inputs"]["samples"] = ["late", 0]
    comfyui.run(nodes)
    assert kernels(status(comfyui, "reports", "default")["report"]) == {f"int8 on {BACKEND}": 1.5 * CALLS}

    for model, calls in ((wan.SHIFT, CALLS), ("late loader", CALLS / 2)):
        inputs = {"model": [model, 0], "samples": ["late", 0]}
        outputs = comfyui.run(nodes | {"report": {"class_type": "AttentionPatchReport", "inputs": inputs}})
        (facts,) = outputs["report"]["attention_report"]
        assert kernels(facts) == {f"int8 on {BACKEND}": calls}
        assert facts["settings"]["mode"] == "int8" and facts["warnings"] == []


def test_an_sla_checkpoint_runs_in_sla_and_stops_in_any_other_mode(comfyui, switch):
    store(comfyui, "trained_for_the_switch.safetensors", weights_with_branches(SHARED_SIZE))
    nodes = wan.workflow(VIDEO)
    nodes[wan.LOADER]["class_type"] = "AttentionPatchLoader"
    nodes[wan.LOADER]["inputs"]["unet_name"] = "trained_for_the_switch.safetensors"
    for mode in ("auto", "dense"):
        switch(mode)
        with pytest.raises(RunError, match="add an Attention Patch in mode sla"):
            comfyui.run(nodes)
    switch("sla")
    comfyui.run(nodes)
    assert f"sla on {BACKEND}" in kernels(status(comfyui, "reports", "default")["report"])


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (json.dumps({SETTING: "sage3"}), f"{SETTING} is 'sage3', but must be one of off, auto, dense"),
        (json.dumps({SETTING: True}), f"{SETTING} is True"),
        ('{"Comfy', "comfy.settings.json cannot be read"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(comfyui, switch, plain, stored, words):
    store_settings(comfyui.base, stored)
    latent, log = sample(comfyui, wan.workflow(VIDEO))
    assert torch.equal(latent, plain) and words in log
    assert default(comfyui)["mode"] is None and words in default(comfyui)["error"]


def test_the_variable_wins_over_the_setting(tmp_path):
    store_settings(tmp_path, json.dumps({SETTING: "int8"}))
    # On Windows, `set NAME=value && ...` keeps the space.
    with serve(tmp_path, SHARED_SIZE, environment={VARIABLE: "Sage2 "}) as comfyui:
        assert f"the default mode is sage2, from {VARIABLE}" in comfyui.log.read_text(errors="replace")
        assert f"sage2 on {BACKEND} x {CALLS}" in sample(comfyui, wan.workflow(VIDEO))[1]
        assert comfyui.ask("/tests/patched") == ["load_lora"]
        assert default(comfyui) == {"mode": "sage2", "source": VARIABLE, "error": None}
