"""Calls that do not reach the hook by themselves, in a real ComfyUI: those that are caught, and those that are not."""

import pytest
import torch
from host import BACKEND, insert, needs, status, store, weights_with_branches

from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.testing import fp64
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("missed calls")
SIZE, VIDEO = wan.Size(dim=128, ffn=8, layers=3), wan.Video(256, 256, 9, steps=3)
SPARSE = {"mode": "sla", "sparsity": 0.8, "sparse_start": 0.3, "dense_blocks": "1"}
PLAIN, TRAINED = "three_blocks.safetensors", "three_trained_blocks.safetensors"


@pytest.fixture(scope="module", autouse=True)
def models(comfyui):
    store(comfyui, PLAIN, wan.random_weights(SIZE))
    store(comfyui, TRAINED, weights_with_branches(SIZE))


def workflow(file=PLAIN, **patch):
    nodes = wan.workflow(VIDEO, **patch)
    nodes[wan.LOADER]["inputs"]["unet_name"] = file
    if file == TRAINED:
        nodes[wan.LOADER]["class_type"] = "AttentionPatchLoader"
    return nodes


def behind(nodes, class_type, **inputs):
    return insert(nodes, wan.SHIFT, class_type, **inputs)


def sparse_calls(run):
    return sum(row["calls"] for row in run.ran if row["kernel"] == f"sla on {BACKEND}")


def stops(comfyui, nodes, words):
    with pytest.raises(RunError, match=f"{words}.*strict is on"):
        comfyui.run(nodes)
    assert status(comfyui, "warnings")[-1] == "The run did not finish."


@pytest.mark.parametrize(
    ("file", "patch"), [(PLAIN, SPARSE), (PLAIN, {"mode": "int8"}), (TRAINED, {"mode": "sla", "sparsity": 0.9})]
)
def test_blocks_that_drop_the_options_give_the_same_latent_and_report(comfyui, file, patch):
    usual = wan.sample(comfyui, workflow(file, strict=True, **patch))
    cached = wan.sample(comfyui, behind(workflow(file, strict=True, **patch), "Cache", skips=""))
    assert f"{patch['mode']} on {BACKEND}" in cached.kernels and status(comfyui, "warnings") == []
    assert cached.ran == usual.ran and torch.equal(cached.latent, usual.latent)


def test_a_skipped_block_shifts_no_number(comfyui):
    run = wan.sample(comfyui, behind(workflow(**SPARSE | {"dense_blocks": "0", "strict": True}), "Cache", skips="0"))
    assert sparse_calls(run) == 2 * 2 and status(comfyui, "warnings") == []


def test_other_code_and_other_threads_keep_comfyuis_attention(comfyui):
    run = wan.sample(comfyui, behind(workflow(mode="int8"), "Bystanders"))
    assert [row["calls"] for row in run.ran] == [2 * SIZE.layers * VIDEO.steps]


@pytest.mark.parametrize("where", ["nowhere", "error", "interrupt at the third pass"])
def test_nothing_is_left_behind(comfyui, where):
    nodes = behind(behind(workflow(**SPARSE), "Cache", skips=""), "Spoil", where=where)
    history = comfyui.wait(comfyui.queue(nodes), 300)
    assert history["status"]["completed"] == (where == "nowhere") and comfyui.ask("/tests/leftovers") == []


def test_a_hook_that_calls_comfyuis_attention_again_is_not_caught_again(comfyui):
    plain = wan.sample(comfyui, workflow()).latent
    cached = wan.sample(comfyui, behind(behind(workflow(mode="int8"), "Cache", skips=""), "PlainFallback"))
    assert cached.ran == [] and fp64.error(cached.latent, plain.double()) < 0.002


def on_two_cards(comfyui, nodes):
    needs(comfyui, "0.30.0")
    if torch.cuda.is_available():
        pytest.skip("only the CPU can stand for two cards")
    nodes[wan.SAMPLER]["inputs"]["cfg"] = 3
    return insert(nodes, wan.LOADER, "SecondCard")


def test_two_cards_catch_their_own_calls_and_run_their_own_trained_branches(comfyui):
    def guided(skipped="auto"):
        nodes = workflow(TRAINED, mode="sla", sparsity=0.9, dense_blocks="1", sparse_start=0, skipped=skipped)
        nodes[wan.SAMPLER]["inputs"]["cfg"] = 3
        return nodes

    two = wan.sample(comfyui, behind(on_two_cards(comfyui, guided()), "Cache", skips=""))
    one, without_branches = (wan.sample(comfyui, guided(skipped)).latent.double() for skipped in ("auto", "drop"))
    assert sparse_calls(two) == 2 * 2 * VIDEO.steps
    # One card batches the two passes, which rounds otherwise.
    assert fp64.error(two.latent, one) < fp64.error(without_branches, one) / 10


def test_one_card_traces_a_nan_while_the_others_calls_are_counted(comfyui):
    run = wan.sample(comfyui, behind(on_two_cards(comfyui, workflow(mode="int8")), "Spoil", where="model"))
    assert [row["calls"] for row in run.ran] == [2 * 2 * SIZE.layers * VIDEO.steps]
    assert status(comfyui, "reports")["report"]["not_finite"]["cause"] == "model"


def test_seedvr2_which_passes_no_options(comfyui):
    needs(comfyui, "0.30.0")

    def upscaling(**patch):
        nodes = wan.workflow(wan.Video(256, 256, 1, steps=1), **patch)
        nodes[wan.LOADER] = {"class_type": "TinySeedVR2", "inputs": {}}
        links = {"positive": [wan.LOADER, 1], "negative": [wan.LOADER, 1], "latent_image": [wan.LOADER, 2]}
        nodes[wan.SAMPLER]["inputs"] |= links
        return nodes

    plain, run = (wan.sample(comfyui, nodes) for nodes in (upscaling(), upscaling(mode="int8", strict=True)))
    assert run.kernels == {f"int8 on {BACKEND}"} and status(comfyui, "warnings") == []
    assert 0 < fp64.error(run.latent, plain.latent.double()) < 0.02
    # Its windows hold text, so sla must skip nothing.
    stops(comfyui, upscaling(mode="sla", sparse_start=0, strict=True), "No call ran as sla: this sequence may hold")


def test_a_replaced_self_attention(comfyui):
    nodes = behind(workflow(mode="sla"), "OwnForward", layer="self_attn", blocks="012", through="torch")
    assert sparse_calls(wan.sample(comfyui, nodes)) == 0
    (warning,) = status(comfyui, "warnings")
    assert "a node of nodes_for_hook replaced the forward of self_attn" in warning
    nodes[wan.LOADER] = workflow(TRAINED)[wan.LOADER]
    with pytest.raises(RunError, match=f"replaced the forward of self_attn.*because {TRAINED} was trained with SLA"):
        comfyui.run(nodes)
    # It stopped after the first step.
    assert [row["calls"] for row in status(comfyui, "nodes")] == [SIZE.layers]


def test_some_blocks_call_sageattention_themselves(comfyui):
    comfyui.run(behind(workflow(mode="int8"), "OwnForward", layer="self_attn", blocks="02", through="sage"))
    (warning,) = status(comfyui, "warnings")
    assert "in 2 of 3 blocks" in warning and "through this pack's sageattention as" in warning


@pytest.mark.parametrize("mode", ["auto", "sla"])
def test_a_node_that_takes_only_the_late_steps(comfyui, mode):
    comfyui.run(behind(workflow(mode=mode), "TakesLateSteps"))
    assert "in 6 of 9 calls: the attention of nodes_for_hook ran those" in status(comfyui, "warnings")[-1]


@pytest.mark.parametrize("other", ["SageHook", "TakesLateSteps"])
def test_a_trained_branch_that_misses_its_calls_stops_the_run(comfyui, other):
    with pytest.raises(RunError, match=f"nodes_for_hook.*stopped the run, because {TRAINED} was trained with SLA"):
        comfyui.run(behind(workflow(TRAINED, mode="sla", sparsity=0.9), other))


def test_a_later_sage_node(comfyui):
    comfyui.run(behind(workflow(**SPARSE), "SageHook"))
    (warning,) = status(comfyui, "warnings")
    assert "replaced this patch with the attention of nodes_for_hook" in warning and "pack's sageattention" in warning
    stops(comfyui, behind(workflow(strict=True, **SPARSE), "SageHook"), "a later node replaced this patch")


@pytest.mark.parametrize(("layer", "through"), [("cross_attn", "torch"), ("self_attn", "host")])
def test_a_replaced_layer_that_keeps_no_self_attention_away(comfyui, layer, through):
    nodes = behind(workflow(strict=True, **SPARSE), "OwnForward", layer=layer, blocks="012", through=through)
    assert sparse_calls(wan.sample(comfyui, nodes)) == 2 * 2 and status(comfyui, "warnings") == []


@pytest.mark.parametrize("mode", ["sla", "int8"])
def test_strict_stops_when_no_call_used_the_mode(comfyui, mode):
    nodes = behind(workflow(**SPARSE | {"mode": mode, "strict": True}), "FullPrecision")
    stops(comfyui, nodes, f"No call ran as {mode}: the model asked for full precision")


@pytest.mark.parametrize(
    "own", [{"sparse_start": 0.9}, {"sparse_end": 0.3}, {"dense_blocks": "0--1"}, {"sparsity": 0}], ids=str
)
def test_strict_accepts_a_schedule_that_asks_for_nothing_sparse(comfyui, own):
    run = wan.sample(comfyui, workflow(strict=True, **SPARSE | own))
    assert run.kernels == {f"sage2 on {BACKEND}"} and status(comfyui, "warnings") == []
