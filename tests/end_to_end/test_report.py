"""What the nodes say ran, in a real ComfyUI: alone, beside other nodes, and when a run goes wrong."""

from typing import Any

import pytest
import torch
from host import BACKEND, insert, interrupt, needs, status, store, with_lora

from attention_patch.cli.run.workflow import RunError
from tools.comfyui import wan
from tools.comfyui.server import ComfyUI

pytestmark = pytest.mark.xdist_group("report")
SIZE, VIDEO = wan.Size(dim=256, ffn=8, layers=2), wan.Video(256, 256, 9, steps=2)
CALLS = 2 * SIZE.layers * VIDEO.steps
MODEL_FILE = "two_blocks.safetensors"


@pytest.fixture(scope="module", autouse=True)
def model(comfyui: ComfyUI) -> None:
    store(comfyui, MODEL_FILE, wan.random_weights(SIZE))


def workflow(video: wan.Video = VIDEO, **patch: Any) -> dict[str, Any]:
    nodes = wan.workflow(video, **patch)
    nodes[wan.LOADER]["inputs"]["unet_name"] = MODEL_FILE
    return nodes


@pytest.fixture(scope="module")
def plain(comfyui):
    # On Hopper, torch picks another kernel for a process's first attention call.
    wan.sample(comfyui, workflow())
    return wan.sample(comfyui, workflow()).latent


def reporting(nodes, sampler=wan.SAMPLER):
    inputs = {"model": nodes[sampler]["inputs"]["model"], "samples": [sampler, 0]}
    return nodes | {f"report on {sampler}": {"class_type": "AttentionPatchReport", "inputs": inputs}}


def report(comfyui, nodes):
    return comfyui.run(reporting(nodes))[f"report on {wan.SAMPLER}"]["attention_report"][0]


def calls(facts):
    return sum(row["calls"] for row in facts["kernels"])


def test_the_report_in_the_history(comfyui):
    nodes = reporting(workflow(mode="sla", sparsity=0.6, sparse_start=0.2, dense_blocks="-1"))
    nodes["save"]["inputs"]["samples"] = [f"report on {wan.SAMPLER}", 0]
    shown = comfyui.run(nodes)[f"report on {wan.SAMPLER}"]
    (facts,) = shown["attention_report"]
    assert (facts["format_version"], facts["warnings"], facts["not_finite"]) == (1, [], None)
    assert facts["card"]["name"] == comfyui.ask("/attention_patch/status")["card"]["name"]
    assert (facts["settings"]["mode"], facts["settings"]["dense_blocks"]) == ("sla", [[-1, -1]])
    assert [(row["kernel"].split()[0], row["calls"], row["reason"]) for row in facts["kernels"]] == [
        ("sage2", 2, "outside sparse_start to sparse_end"),
        ("sage2", 4, "cross-attention is never sparse"),
        ("sla", 1, None),
        ("sage2", 1, "listed in dense_blocks"),
    ]
    assert all(row["seconds"] > 0 for row in facts["kernels"]) and facts["sampling_seconds"] > 0
    assert facts["sparsity_reached"] == pytest.approx(0.6, abs=1e-3)
    error = facts["measured_error"]
    assert error > 0 and [row["measured_error"] for row in facts["kernels"]] == [None, None, error, None]
    words = f"sparsity 0.600, measured error {error:.3f}"
    assert shown["text"] == ["\n".join(facts["lines"])] and words in shown["text"][0]
    assert words in comfyui.log.read_text(errors="replace")
    assert status(comfyui, "reports")["report"] == facts


def test_a_cached_sampler_still_has_its_report(comfyui):
    nodes = workflow(mode="int8")
    comfyui.run(nodes)
    assert [(row["kernel"], row["calls"]) for row in report(comfyui, nodes)["kernels"]] == [
        (f"int8 on {BACKEND}", CALLS)
    ]


def test_each_report_covers_the_samplers_that_made_its_samples(comfyui):
    nodes = workflow(mode="sage2")
    first = nodes[wan.SAMPLER]
    nodes["beside"] = first | {"inputs": first["inputs"] | {"steps": 1}}
    nodes["after"] = first | {"inputs": first["inputs"] | {"latent_image": [wan.SAMPLER, 0]}}
    outputs = comfyui.run(reporting(reporting(reporting(nodes), "beside"), "after"))
    found = [calls(outputs[f"report on {name}"]["attention_report"][0]) for name in (wan.SAMPLER, "beside", "after")]
    assert found == [CALLS, CALLS / 2, 2 * CALLS] and calls(status(comfyui, "reports")["report"]) == 2.5 * CALLS
    assert outputs["report on after"]["attention_report"][0]["lines"][-1] == "This covers KSampler #8, KSampler #after."
    assert {one["node"] for one in status(comfyui, "reports")["report"]["samplers"]} == {wan.SAMPLER, "beside", "after"}

    # Another workflow has a sampler of its own under the same id, and the first one's samples are still cached.
    nodes |= {"renamed": first, wan.SAMPLER: first | {"inputs": first["inputs"] | {"steps": 3}}}
    nodes["finish"] = {"class_type": "Finish", "inputs": {"samples": ["renamed", 0]}}
    comfyui.run(nodes)
    nodes = reporting(nodes, "renamed")
    nodes["report on renamed"]["inputs"]["model"] = [wan.PATCH, 0]
    assert calls(comfyui.run(nodes)["report on renamed"]["attention_report"][0]) == CALLS


@pytest.mark.parametrize("expands", [False, True])
def test_a_node_that_samples_three_times_reports_them_all(comfyui, expands):
    nodes = workflow(mode="sage2")
    nodes[wan.SAMPLER] = {"class_type": "SampleThrice", "inputs": nodes[wan.SAMPLER]["inputs"] | {"expands": expands}}
    facts = report(comfyui, nodes)
    assert calls(facts) == 3 * CALLS and facts == status(comfyui, "reports")["report"]
    assert facts["samplers"] == [{"node": wan.SAMPLER, "title": "SampleThrice", "runs": 3}]
    assert facts["summary"].startswith("The result is not finite. The latent") != expands


def test_two_experts_each_report_their_own_patch(comfyui):
    nodes = workflow(mode="sage2")
    nodes["late loader"] = {"class_type": "AttentionPatchLoader", "inputs": nodes[wan.LOADER]["inputs"]}
    late = {"model": ["late loader", 0], "mode": "int8", "sparsity": 0.8}
    nodes["late patch"] = {"class_type": "AttentionPatch", "inputs": late}
    inputs = nodes[wan.SAMPLER]["inputs"] | {"model": ["late patch", 0], "latent_image": [wan.SAMPLER, 0]}
    outputs = comfyui.run(reporting(reporting(nodes | {"late": {"class_type": "KSampler", "inputs": inputs}}), "late"))
    for sampler, mode in ((wan.SAMPLER, "sage2"), ("late", "int8")):
        (row,) = outputs[f"report on {sampler}"]["attention_report"][0]["kernels"]
        assert (row["kernel"], row["calls"]) == (f"{mode} on {BACKEND}", CALLS)


def test_without_a_patch(comfyui):
    facts = report(comfyui, workflow())
    assert facts["kernels"] == [] and facts["settings"] is None and "no Attention Patch" in facts["warnings"][0]


def test_a_second_patch_wins_and_the_first_says_so(comfyui):
    nodes = insert(workflow(mode="sla"), wan.PATCH, "AttentionPatch", mode="int8", sparsity=0.8)
    facts = report(comfyui, nodes)
    assert [row["kernel"] for row in facts["kernels"]] == [f"int8 on {BACKEND}"] and facts["warnings"] == []
    assert status(comfyui, "warnings") == ["Never called: a later Attention Patch replaced this one."]


@pytest.mark.parametrize(
    ("after", "manner", "patch_calls", "words"),
    [
        (wan.LOADER, "replace", CALLS, "took over from the attention of nodes_for_tests"),
        (wan.PATCH, "replace", 0, "a later node replaced this patch with the attention of nodes_for_tests"),
        (wan.PATCH, "take self-attention", CALLS / 2, "nodes_for_tests runs in front of this patch"),
        (wan.LOADER, "take self-attention at each step", CALLS / 2, "nodes_for_tests runs in front of this patch"),
        (wan.LOADER, "leave the hook unused", 0, "Never called"),
        (wan.PATCH, "leave the hook unused", 0, "does not use ComfyUI's attention hook"),
    ],
)
def test_another_attention_node_before_or_after(comfyui, plain, after, manner, patch_calls, words):
    if "each step" in manner:
        needs(comfyui, "0.30.0")
    nodes = insert(workflow(mode="sage2"), after, "OtherAttention", manner=manner)
    facts = report(comfyui, nodes)
    assert (
        calls(facts) == patch_calls
        and words in facts["warnings"][0]
        and status(comfyui, "warnings") == facts["warnings"]
    )
    assert torch.equal(wan.sample(comfyui, nodes).latent, plain) == (patch_calls == 0)


@pytest.mark.parametrize("mode", ["sage2", "sla"])
def test_a_lora_before_or_after_gives_the_same_latent(comfyui, mode):
    before, after = (with_lora(comfyui, workflow(mode=mode), node) for node in (wan.LOADER, wan.PATCH))
    latents = [wan.sample(comfyui, nodes).latent for nodes in (before, after, workflow(mode=mode))]
    assert torch.equal(latents[0], latents[1]) and not torch.equal(latents[0], latents[2])


def test_patched_and_plain_branches_from_one_loader(comfyui, plain):
    nodes = workflow()
    patch = {"model": ["timer", 0], "mode": "sla", "sparsity": 0.9}
    nodes["patch"] = {"class_type": "AttentionPatch", "inputs": patch}
    nodes["patched"] = {"class_type": "KSampler", "inputs": nodes[wan.SAMPLER]["inputs"] | {"model": ["patch", 0]}}
    assert torch.equal(wan.sample(comfyui, reporting(nodes, "patched")).latent, plain)
    assert calls(status(comfyui, "reports", "patch")["report"]) == CALLS
    nodes = reporting(nodes)
    nodes[f"report on {wan.SAMPLER}"]["inputs"]["model"] = ["patch", 0]
    (facts,) = comfyui.run(reporting(nodes, "patched"))[f"report on {wan.SAMPLER}"]["attention_report"]
    assert facts["kernels"] == [] and "no sampler that made these samples used this model" in facts["summary"]


@pytest.mark.parametrize("how", ["error", "interrupt"])
def test_a_run_that_stops_leaves_nothing_behind(comfyui, plain, how):
    whole = wan.sample(comfyui, workflow(mode="sla"))
    nodes = insert(workflow(mode="sla"), wan.SHIFT, "Spoil", where=how)
    if how == "error":
        with pytest.raises(RunError, match="spoiled"):
            comfyui.run(nodes)
    else:
        assert interrupt(comfyui, nodes, once_logged="waiting to be interrupted")
    assert status(comfyui, "warnings") == ["The run did not finish."]
    again = wan.sample(comfyui, workflow(mode="sla"))
    assert torch.equal(again.latent, whole.latent) and again.ran == whole.ran and status(comfyui, "warnings") == []
    assert torch.equal(wan.sample(comfyui, workflow()).latent, plain)


@pytest.mark.parametrize("cause", ["model inputs", "attention inputs", "attention", "model", "sampler"])
def test_a_result_that_is_not_finite_is_traced(comfyui, cause):
    video = wan.Video(256, 256, 9, steps=1)
    facts = report(comfyui, insert(workflow(video, mode="sage2"), wan.SHIFT, "Spoil", where=cause))
    assert (facts["not_finite"]["cause"], facts["not_finite"]["inputs_already_were"]) == (cause, "inputs" in cause)
    assert facts["not_finite"]["advice"] in status(comfyui, "warnings")[0] and calls(facts) == CALLS / 2
