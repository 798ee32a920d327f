"""The linear branch through ComfyUI's own save, merge and LoRA nodes, against sums that are worked out here."""

import shutil

import pytest
import torch
from host import PROJ_L, ROUNDING, insert, needs, status, store, weights_with_branches, witness
from model_graphs import (
    SIZE,
    assert_same_branch,
    branch_of,
    node,
    ours,
    sampling,
    save,
    stock,
    stored,
    weights_of,
)
from support import MAX_ERROR

from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.testing import fp64
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("loader files")
AS_TRAINED = {"mode": "sla", "sparsity": 0.9}
FIRST = weights_with_branches(SIZE)
SECOND = FIRST | {key: x.flip(0) * 2 for key, x in branch_of(FIRST).items()}
PLAIN = {key: x for key, x in FIRST.items() if "proj_l" not in key}
ZEROS = {key: torch.zeros_like(x) for key, x in branch_of(FIRST).items()}
A, B, P = "branch_a.safetensors", "branch_b.safetensors", "no_branch.safetensors"
BRANCHES = {A: branch_of(FIRST), B: branch_of(SECOND), P: ZEROS}
DOWN, UP, WHOLE = (torch.randn(rows, 128, generator=torch.Generator().manual_seed(rows)) / 8 for rows in (4, 5, 128))
UP, BIAS = UP[:4].T.contiguous(), UP[4].clone()
LAYER = "diffusion_model.blocks.1.self_attn.attn_op.local_attn.proj_l"
LOW_RANK = {"lora_down.weight": DOWN, "lora_up.weight": UP, "alpha": torch.tensor(2.0), "diff_b": BIAS}


@pytest.fixture(scope="module", autouse=True)
def files(comfyui):
    for name, weights in ((A, FIRST), (B, SECOND), (P, PLAIN)):
        store(comfyui, name, weights)


def load(name):
    """People load a plain model with ComfyUI's loader."""
    return stock(name) if name == P else ours(name)


def blend(first, second, first_share, second_share):
    return {key: BRANCHES[first][key] * first_share + BRANCHES[second][key] * second_share for key in ZEROS}


def lora_file(comfyui, tensors=LOW_RANK, layer=LAYER):
    return stored(comfyui, {f"{layer}.{name}": x for name, x in tensors.items()}, "loras")


def lora(model, name, strength=0.5, class_type="LoraLoaderModelOnly"):
    return node(class_type, model=model, lora_name=name, strength_model=strength)


def changed(base, weight, bias):
    """The branches of this file, with these added to block 1's."""
    added = {PROJ_L.format(1, "weight"): weight, PROJ_L.format(1, "bias"): bias}
    return {key: x + added.get(key, 0) for key, x in BRANCHES[base].items()}


def with_low_rank(base):
    """At strength 0.5, and an alpha of half the rank."""
    return changed(base, 0.25 * UP @ DOWN, 0.5 * BIAS)


def assert_samples_with(comfyui, nodes, branches):
    calls = witness(comfyui, nodes)[::2]
    assert len(calls) == SIZE.layers
    for block, (q, k, v, out, _) in enumerate(calls):
        weight, bias = (branches[PROJ_L.format(block, kind)] for kind in ("weight", "bias"))
        assert fp64.error(out, fp64.sparse_linear_attention(q, k, v, weight, bias, 0.1, (128, 64))) <= MAX_ERROR


def test_a_saved_model_loads_again_and_gives_the_same_video(comfyui):
    path = save(comfyui, node("ModelSave", model=ours(A)))
    before, after = (wan.sample(comfyui, sampling(ours(name), **AS_TRAINED)).latent for name in (A, path.name))
    assert torch.equal(before, after)
    assert_same_branch(weights_of(comfyui, ours(path.name)), FIRST)


def test_a_saved_checkpoint_loads_again(comfyui):
    saver = node("CheckpointSave", model=ours(A), clip=["parts", 0], vae=["parts", 1])
    path = save(comfyui, saver, "checkpoints", parts=node("TinyClipAndVae"))
    shutil.copy(path, comfyui.base / "models" / "diffusion_models")
    assert_same_branch(weights_of(comfyui, ours(path.name)), FIRST)


@pytest.mark.parametrize(("first", "second"), [(A, B), (A, P), (P, B)])
@pytest.mark.parametrize(
    ("class_type", "inputs", "shares"),
    [
        ("ModelMergeSimple", {"ratio": 0.25}, (0.25, 0.75)),
        ("ModelMergeSubtract", {"multiplier": 2.0}, (2, -2)),
        ("ModelMergeAdd", {}, (1, 1)),
    ],
)
def test_a_merge_blends_the_branches(comfyui, first, second, class_type, inputs, shares):
    merged = node(class_type, model1=load(first), model2=load(second), **inputs)
    assert_same_branch(weights_of(comfyui, merged), blend(first, second, *shares))


@pytest.mark.parametrize(("first", "second", "ratio"), [(A, P, 0.0), (P, A, 1.0), (P, P, 0.5)])
def test_a_merge_with_nothing_of_the_trained_model_is_plain(comfyui, first, second, ratio):
    merged = node("ModelMergeSimple", model1=load(first), model2=load(second), ratio=ratio)
    assert weights_of(comfyui, merged).keys() == PLAIN.keys()


def test_each_block_is_merged_at_its_own_ratio(comfyui):
    inputs = comfyui.ask("/object_info/ModelMergeWAN2_1")["ModelMergeWAN2_1"]["input"]["required"]
    ratios = dict.fromkeys(inputs, 1.0) | {"blocks.0.": 0.0, "blocks.1.": 0.25}
    merged = node("ModelMergeWAN2_1", **ratios | {"model1": ours(A), "model2": ours(B)})
    share = {key: ratios[key[: len("blocks.0.")]] for key in ZEROS}
    expected = {key: FIRST[key] * share[key] + SECOND[key] * (1 - share[key]) for key in ZEROS}
    assert_same_branch(weights_of(comfyui, merged), expected)


@pytest.mark.parametrize("base", [A, P])
@pytest.mark.parametrize(
    "layer",
    [
        LAYER,
        "lora_unet_blocks_1_self_attn_attn_op_local_attn_proj_l",
        "transformer.blocks.1.attn1.attn_impl.proj_l",
        "blocks.1.self_attn.proj_l",
    ],
)
def test_a_lora_changes_the_branch(comfyui, base, layer):
    assert_same_branch(weights_of(comfyui, lora(load(base), lora_file(comfyui, layer=layer))), with_low_rank(base))


@pytest.mark.parametrize("base", [A, P])
def test_a_lora_that_holds_the_layer_whole(comfyui, base):
    weight, bias = (BRANCHES[base][PROJ_L.format(1, kind)] for kind in ("weight", "bias"))
    model = lora(load(base), lora_file(comfyui, {"weight": WHOLE, "bias": BIAS}), 0.25)
    assert_same_branch(weights_of(comfyui, model), changed(base, (WHOLE - weight) / 4, (BIAS - bias) / 4))


def test_the_rest_of_such_a_lora_applies_too(comfyui):
    bias = "blocks.0.self_attn.q.bias"
    name = stored(comfyui, {f"{LAYER}.diff": WHOLE, "diffusion_model.blocks.0.self_attn.q.diff_b": BIAS}, "loras")
    weights = weights_of(comfyui, lora(stock(P), name))
    assert_same_branch(weights, changed(P, WHOLE / 2, 0))
    torch.testing.assert_close(weights[bias].float(), PLAIN[bias] + BIAS / 2, rtol=0.01, atol=1e-4)


def test_a_lora_in_bypass_mode(comfyui):
    needs(comfyui, "0.30.0")
    model = lora(ours(A), lora_file(comfyui), class_type="LoraLoaderBypassModelOnly")
    assert_same_branch(weights_of(comfyui, model), with_low_rank(A))


def test_a_lora_leaves_the_model_that_it_was_given_alone(comfyui):
    for base, expected in ((A, FIRST), (P, PLAIN)):
        weights_of(comfyui, lora(load(base), lora_file(comfyui)))
        assert_same_branch(weights_of(comfyui, load(base)), expected)


def test_an_extracted_lora_gives_a_plain_model_the_branch(comfyui):
    difference = node("ModelMergeSubtract", model1=ours(A), model2=stock(P), multiplier=1.0)
    path = save(comfyui, node("LoraSave", model_diff=difference, rank=2, lora_type="standard", bias_diff=True), "loras")
    assert_same_branch(weights_of(comfyui, lora(stock(P), path.name, 1.0)), FIRST)


def test_a_merge_with_a_lora_samples_with_their_branch(comfyui):
    merged = node("ModelMergeSimple", model1=lora(stock(P), lora_file(comfyui)), model2=ours(B), ratio=0.5)
    expected = {key: (x + SECOND[key]) / 2 for key, x in with_low_rank(P).items()}
    assert_samples_with(comfyui, sampling(merged, **AS_TRAINED), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU can stand for two cards")
def test_a_lora_after_the_patch_samples_with_its_branch_on_two_cards(comfyui):
    needs(comfyui, "0.30.0")
    nodes = sampling(ours(P), **AS_TRAINED)
    insert(nodes, wan.SHIFT, "LoraLoaderModelOnly", lora_name=lora_file(comfyui), strength_model=0.5)
    nodes[wan.SAMPLER]["inputs"]["cfg"] = 2.0
    one_card = wan.sample(comfyui, nodes).latent
    assert status(comfyui, "warnings") == []
    two_cards = wan.sample(comfyui, insert(nodes, "LoraLoaderModelOnly", "SecondCard")).latent
    assert fp64.error(two_cards, one_card.double()) < 1e-3


def test_a_branch_from_a_lora_needs_the_patch_too(comfyui):
    name = lora_file(comfyui)
    with pytest.raises(RunError, match=f"{name} was trained with SLA.*add an Attention Patch"):
        comfyui.run(sampling(lora(ours(P), name)))


def test_a_lost_branch_stops_only_a_workflow_that_has_our_nodes(comfyui):
    pickled = store(comfyui, "lost_branch.pth", FIRST).name
    for name in (A, pickled):
        with pytest.raises(RunError, match=f"{name} has a linear branch, which UNETLoader drops"):
            comfyui.run(sampling(stock(name), mode="sla"))
    models = stock(A), stock(pickled), lora(stock(A), lora_file(comfyui))
    first, *others = (wan.sample(comfyui, sampling(model)).latent for model in models)
    assert max(fp64.error(other, first.double()) for other in others) <= ROUNDING


@pytest.mark.parametrize(
    ("tensors", "layer"),
    [
        ({"lora_down.weight": DOWN[:, :64].clone(), "lora_up.weight": UP}, LAYER),
        ({"lora_down.weight": DOWN}, LAYER),
        ({"weight": DOWN}, LAYER),
        ({"diff": WHOLE * torch.nan}, LAYER),
        (LOW_RANK, LAYER.replace(".1.", ".30.")),
        (LOW_RANK, LAYER.replace("self_attn", "cross_attn")),
    ],
    ids=["misshapen", "half a pair", "misshapen and whole", "not finite", "no such block", "not self-attention"],
)
def test_a_lora_whose_branch_does_not_fit_is_warned_of(comfyui, tensors, layer):
    name = lora_file(comfyui, tensors, layer)
    comfyui.run(sampling(lora(stock(P), name), mode="dense"))
    (warning,) = status(comfyui, "warnings")
    assert warning.startswith(f"{name} has a linear branch that was left out: {layer} ")


def test_nodes_that_drop_a_branch_are_warned_of(comfyui):
    name = lora_file(comfyui)
    nodes = sampling(stock(A), mode="dense")
    nodes["hook"] = node("CreateHookLora", lora_name=name, strength_model=1.0, strength_clip=0.0)
    properties = {"cond_NEW": [wan.POSITIVE, 0], "strength": 1.0, "set_cond_area": "default", "hooks": ["hook", 0]}
    nodes["hooked"] = node("ConditioningSetProperties", **properties)
    nodes[wan.SAMPLER]["inputs"]["positive"] = ["hooked", 0]
    comfyui.run(nodes)
    assert [warning.partition(":")[0] for warning in status(comfyui, "warnings")] == [
        f"{A} has a linear branch, which UNETLoader drops",
        f"{name} has a linear branch, which CreateHookLora drops",
    ]


def row(name, on=True, strength=1):
    return {"on": on, "lora": f"wan\\{name}_sla.safetensors", "strength": strength}


SEVERAL_LORAS = {
    "objects": {"lora_1": row("off", False), "lora_2": row("on"), "lora_3": row("zero", strength=0), "header": {}},
    "a list": {
        "loras": {
            "__value__": [{"name": f"{x}_sla.safetensors", "strength": 1, "active": x == "on"} for x in ("on", "")]
        }
    },
    "strengths": {"lora_01": "zero_sla.pt", "strength_01": 0, "lora_02": "on_sla.safetensors", "strength_02": 0.5},
    "switches": {"switch_1": "On", "lora_name_1": "on_sla.safetensors", "model_weight_1": 1, "clip_weight_1": 0}
    | {"switch_2": "Off", "lora_name_2": "off_sla.pt", "model_weight_2": 1},
    "a count": {"input_mode": "simple", "lora_count": 1, "lora_name_2": "unused_sla.pt", "lora_wt_2": 1}
    | {"lora_name_1": "on_sla.safetensors", "lora_wt_1": 1, "model_str_1": 0},
    "numbers within": {"toggle": True, "mode": "advanced", "num_loras": 2}
    | {"lora_1_name": "zero_sla.pt", "lora_1_strength": 1, "lora_1_model_strength": 0}
    | {"lora_2_name": "on_sla.safetensors", "lora_2_strength": 0, "lora_2_model_strength": 1},
}


@pytest.mark.parametrize("form", SEVERAL_LORAS)
def test_of_several_loras_those_that_are_on_are_warned_of(comfyui, form):
    """The node with the rows feeds a stack that is off as a whole, and that feeds the node on the model's way."""
    nodes = sampling(node("RowsOfLoras", model=stock(P), lora_stack=["off", 1]), mode="dense")
    nodes["off"] = node("RowsOfLoras", toggle=False, lora_1_name="off_sla.pt", optional_lora_stack=["rows", 1])
    comfyui.run(nodes | {"rows": node("RowsOfLoras", **SEVERAL_LORAS[form])})
    (warning,) = status(comfyui, "warnings")
    assert warning.startswith("By its name, on_sla.safetensors was distilled")
