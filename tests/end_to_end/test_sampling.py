"""A whole sparse run in a real ComfyUI: its falling budget, its token orders and max_error."""

import contextlib
import json
import uuid

import pytest
import torch
from host import BACKEND, ROUNDING, SHARED_SIZE, insert, needs, status, store, weights_with_branches
from safetensors.torch import save_file

from attention_patch.cli.run.workflow import RunError
from attention_patch.runtime.schedule import EARLY_STEP
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("sampling")
ORDER_BYTES = SHARED_SIZE.layers * 768 * 4
REUSING_STEPS = 12
"""The fewest at which an order serves two."""


def workflow(steps, cfg=1.0, frames=9, **patch):
    patch = {"mode": "sla", "sparsity": 0.8, "sparse_start": 0, "strict": True} | patch
    nodes = wan.workflow(wan.Video(256, 256, frames, steps), **patch)
    nodes[wan.SAMPLER]["inputs"]["cfg"] = cfg
    return nodes


def watch(comfyui, nodes, fails=False):
    file = uuid.uuid4().hex
    with pytest.raises(RunError) if fails else contextlib.nullcontext():
        comfyui.run(insert(nodes, wan.PATCH, "WatchOrders", file=file))
    return torch.load(comfyui.base / "output" / file)


def test_orders_are_reused_counted_in_the_estimate_and_freed(comfyui):
    few, many = (watch(comfyui, workflow(steps)) for steps in (4, REUSING_STEPS))
    assert (few["given"], max(few["bytes"])) == ([False] * 4, 0)
    assert (many["given"], max(many["bytes"])) == ([False, True] * 6, ORDER_BYTES)
    assert ORDER_BYTES <= many["memory_required"] - few["memory_required"] <= 2 * ORDER_BYTES
    assert few["left"] == many["left"] == (0, 0, False)


@pytest.mark.parametrize("where", ["error", "interrupt at the third pass"])
def test_cfg_keeps_one_order_and_a_seed_repeats_after_a_run_that_stopped(comfyui, where):
    first = wan.sample(comfyui, workflow(REUSING_STEPS, cfg=3))
    assert max(watch(comfyui, workflow(REUSING_STEPS, cfg=3))["bytes"]) == ORDER_BYTES
    failed = watch(comfyui, insert(workflow(REUSING_STEPS, cfg=3), wan.SHIFT, "Spoil", where=where), fails=True)
    assert failed["left"] == (0, 0, False)
    assert where == "error" or failed["given"] == [False, True, False]
    assert torch.equal(wan.sample(comfyui, workflow(REUSING_STEPS, cfg=3)).latent, first.latent)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU can stand for two cards")
@pytest.mark.parametrize("after", [wan.SHIFT, wan.PATCH], ids=["before the patch", "after the patch"])
def test_two_cards_keep_their_own_orders_and_a_seed_repeats(comfyui, after):
    needs(comfyui, "0.30.0")

    def on_two_cards():
        return insert(workflow(REUSING_STEPS, cfg=3), after, "SecondCard")

    first = wan.sample(comfyui, on_two_cards())
    assert sum(row["calls"] for row in first.ran if row["kernel"].startswith("sla")) == 2 * REUSING_STEPS
    calls = watch(comfyui, on_two_cards())["threads"]
    by_thread = [[given for thread, given in calls if thread == own] for own in {thread for thread, _ in calls}]
    assert by_thread == [[False, True] * 6] * 2
    assert torch.equal(wan.sample(comfyui, on_two_cards()).latent, first.latent)


def test_the_pass_that_traces_a_nan_sorts_as_the_first_did(comfyui):
    seen = watch(comfyui, insert(workflow(REUSING_STEPS), wan.SHIFT, "Spoil", where="model"))
    assert seen["given"][:3] == [False, False, True]


def test_each_context_window_has_its_own_order(comfyui):
    windows = {"context_length": 9, "context_overlap": 0, "context_schedule": "standard_static", "context_stride": 1}
    windows |= {"closed_loop": False, "fuse_method": "flat", "freenoise": False}
    windows |= {"retain_first_frame": False, "split_conds_to_windows": False}
    seen = watch(comfyui, insert(workflow(REUSING_STEPS, frames=21), wan.SHIFT, "WanContextWindowsManual", **windows))
    assert seen["given"] == [False, False, True, True] * 6


def test_the_steps_share_one_row_and_a_dense_early_step_passes_strict(comfyui):
    rows = wan.sample(comfyui, workflow(4, sparsity=0.45, frames=17)).ran
    assert [(row["kernel"], row["calls"], row["reason"]) for row in rows] == [
        (f"sage2 on {BACKEND}", 1, EARLY_STEP),
        (f"sage2 on {BACKEND}", 4, "cross-attention is never sparse"),
        (f"sla on {BACKEND}", 3, None),
    ]
    facts = status(comfyui, "reports")["report"]
    assert facts["warnings"] == []
    assert facts["sparsity_reached"] == pytest.approx(0.75 * (1 - rows[2]["exact_share"]), abs=1e-3)


def test_max_error_buys_exact_work_and_the_report_shows_it(comfyui):
    def report(max_error):
        comfyui.run(workflow(1, max_error=max_error))
        return status(comfyui, "reports")["report"]

    free = report(0)
    bounded = report(free["measured_error"] / 2)
    assert bounded["measured_error"] <= 1.25 * free["measured_error"] / 2
    assert bounded["sparsity_reached"] < free["sparsity_reached"] == 0.8 and bounded["warnings"] == []
    assert bounded["sparsity_planned"] == 0.8 and "max_error" not in free["summary"]
    assert f"lowered the sparsity from 0.80 to {bounded['sparsity_reached']:.2f}" in bounded["summary"]
    (warning,) = report(0.001)["warnings"]
    assert warning.startswith("max_error 0.001 was missed")


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ({"mode": "sage2"}, "in mode sage2"),
        ({"skipped": "drop"}, "needs regroup"),
        ({"regroup": False}, "needs regroup"),
    ],
)
def test_a_max_error_that_cannot_apply_is_warned_of(comfyui, patch, words):
    run = wan.sample(comfyui, workflow(1, max_error=0.1, strict=False, **patch))
    assert words in status(comfyui, "warnings")[0] and run.kernels == {f"sage2 on {BACKEND}"}
    assert status(comfyui, "reports")["report"]["measured_error"] is None


def test_clips_that_run_one_at_a_time_are_each_sorted(comfyui):
    def of_two_clips():
        nodes = workflow(REUSING_STEPS)
        nodes[wan.LATENT]["inputs"]["batch_size"] = 2
        return insert(nodes, wan.SHIFT, "OneClipAtATime")

    assert not any(watch(comfyui, of_two_clips())["given"])


@pytest.mark.parametrize("sampler", [{"denoise": 0.3}, {"scheduler": "karras"}], ids=str)
def test_the_slider_is_the_mean(comfyui, sampler):
    nodes = workflow(6, sparsity=0.7, frames=17)
    nodes[wan.SAMPLER]["inputs"] |= sampler
    comfyui.run(nodes)
    assert status(comfyui, "reports")["report"]["sparsity_reached"] == pytest.approx(0.7, abs=0.01)


def test_split_samplers_skip_as_one_does_on_an_uneven_schedule(comfyui):
    nodes = workflow(6, sparsity=0.7, frames=17)
    nodes[wan.SAMPLER]["inputs"]["scheduler"] = "karras"
    comfyui.run(nodes)
    whole = status(comfyui, "reports")["report"]["sparsity_reached"]
    same = nodes[wan.SAMPLER]["inputs"] | {"noise_seed": 0, "return_with_leftover_noise": "enable"}
    first = same | {"add_noise": "enable", "start_at_step": 0, "end_at_step": 2}
    second = same | {"add_noise": "disable", "start_at_step": 2, "end_at_step": 6, "latent_image": ["first", 0]}
    nodes |= {
        key: {"class_type": "KSamplerAdvanced", "inputs": x} for key, x in (("first", first), (wan.SAMPLER, second))
    }
    comfyui.run(nodes)
    assert status(comfyui, "reports")["report"]["sparsity_reached"] == pytest.approx(whole, abs=1e-3)
    assert status(comfyui, "warnings") == []

    nodes["first"]["inputs"]["model"] = [wan.LOADER, 0]
    comfyui.run(nodes)
    reached = status(comfyui, "reports")["report"]["sparsity_reached"]
    assert reached > 0.73 and f"a sparsity of {reached:.2f}, because 0.7 is" in status(comfyui, "warnings")[0]


def test_a_causal_wan_is_sparse_over_its_cached_frames(comfyui):
    needs(comfyui, "0.30.0")
    config = json.dumps({"transformer": {"causal_ar": True}})
    save_file(
        wan.random_weights(SHARED_SIZE), comfyui.base / "models/diffusion_models/causal.safetensors", {"config": config}
    )
    nodes = wan.workflow(wan.Video(288, 256, 9, steps=1), mode="sla", sparsity=0.5, strict=True)
    nodes[wan.LOADER]["inputs"]["unet_name"] = "causal.safetensors"
    nodes["ar"] = {"class_type": "SamplerARVideo", "inputs": {"num_frame_per_block": 1}}
    nodes["sigmas"] = {"class_type": "ManualSigmas", "inputs": {"sigmas": "1, 0"}}
    inputs = nodes[wan.SAMPLER]["inputs"] | {
        "add_noise": True,
        "noise_seed": 0,
        "sampler": ["ar", 0],
        "sigmas": ["sigmas", 0],
    }
    nodes[wan.SAMPLER] = {"class_type": "SamplerCustom", "inputs": inputs}
    rows = wan.sample(comfyui, nodes).ran
    assert [row["calls"] for row in rows if row["kernel"] == f"sla on {BACKEND}"] == [3]


@pytest.mark.parametrize("has_branch", [False, True])
def test_a_lora_trains_after_sla_with_gradient_checkpointing(comfyui, has_branch):
    needs(comfyui, "0.30.0")
    declared = comfyui.ask("/object_info/TrainLoraNode")["TrainLoraNode"]["input"]["required"]
    defaults = {name: spec[1]["default"] for name, spec in declared.items() if "default" in spec[1]}
    store(
        comfyui,
        f"to_train_{has_branch}.safetensors",
        (weights_with_branches if has_branch else wan.random_weights)(wan.Size(128, 8, 2)),
    )

    def trained(depth):
        nodes = {
            key: x
            for key, x in workflow(1, sparsity=0.9, strict=False).items()
            if key not in (wan.SAMPLER, "times", "save", "timer")
        }
        nodes[wan.LOADER] = {
            "class_type": "AttentionPatchLoader",
            "inputs": {"unet_name": f"to_train_{has_branch}.safetensors", "weight_dtype": "default"},
        }
        inputs = {"model": [wan.SHIFT, 0], "latents": [wan.LATENT, 0], "positive": [wan.POSITIVE, 0], "steps": 1}
        inputs |= {"optimizer": "SGD", "lora_dtype": "fp32", "gradient_checkpointing": depth > 0}
        inputs["checkpoint_depth"] = max(depth, 1)
        nodes["train"] = {"class_type": "TrainLoraNode", "inputs": defaults | inputs}
        nodes["sums"] = {"class_type": "SumOfLora", "inputs": {"lora": ["train", 0]}}
        return comfyui.run(insert(nodes, wan.SHIFT, "Seeded", run=uuid.uuid4().hex))["sums"]["sums"]

    # At depth 1 the whole model runs again, and at depth 2 each block.
    assert [trained(1), trained(2)] == [pytest.approx(trained(0), rel=1e-4 + ROUNDING, abs=0)] * 2
