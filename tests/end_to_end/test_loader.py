"""The loader node in a real ComfyUI: every layout of an SLA checkpoint runs the formula that it was trained with."""

import re

import pytest
import torch
from host import BACKEND, PROJ_L, insert, serve, status, store, weights_with_branches, with_lora, witness
from safetensors.torch import save_file
from support import MAX_ERROR

from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.testing import fp64
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("loader")
SIZE, VIDEO = wan.Size(dim=256, ffn=136, layers=2), wan.Video(256, 256, 13, steps=2)
PLAIN = "plain_for_the_loader.safetensors"
DIFFUSERS = {
    r"self_attn\.([qkv])\.": r"attn1.to_\1.",
    r"cross_attn\.([qkv])\.": r"attn2.to_\1.",
    r"attn\.o\.": "attn.to_out.0.",
    "self_attn": "attn1",
    "cross_attn": "attn2",
    "norm3": "norm2",
    r"ffn\.0": "ffn.net.0.proj",
    r"ffn\.2": "ffn.net.2",
    r"(head\.)?modulation": "scale_shift_table",
    r"head\.head": "proj_out",
    r"(text|time)_embedding\.0": r"condition_embedder.\1_embedder.linear_1",
    r"(text|time)_embedding\.2": r"condition_embedder.\1_embedder.linear_2",
    r"time_projection\.1": "condition_embedder.time_proj",
}
FASTVIDEO = DIFFUSERS | {
    r"attn_op\.local_attn": "attn_impl",
    r"attn1\.(to_|norm_)": r"\1",
    r"to_out\.0": "to_out",
    "norm2": "self_attn_residual_norm.norm",
    r"time_embedder\.": "time_embedder.mlp.",
    r"net\.0\.proj|linear_1": "fc_in",
    r"net\.2|linear_2": "fc_out",
    "time_proj": "time_modulation.linear",
}


@pytest.fixture(scope="module")
def comfyui(request, tmp_path_factory):
    if torch.cuda.is_available():
        # This offloads every weight between its uses.
        with serve(tmp_path_factory.mktemp("comfyui"), None, flags=["--novram"]) as server:
            yield server
    else:
        yield request.getfixturevalue("comfyui")


@pytest.fixture(scope="module", autouse=True)
def plain_model(comfyui):
    store(comfyui, PLAIN, wan.random_weights(SIZE))


def trained_weights():
    return weights_with_branches(SIZE)


def as_published(weights):
    return weights | {"patch_embedding.weight": weights["patch_embedding.weight"].flatten(1)}


def renamed(weights, names):
    for pattern, name in names.items():
        weights = {re.sub(pattern, name, key): x for key, x in weights.items()}
    return weights


def in_int8(weights):
    """With a scale of its own for each block, so that one put in the wrong place shows."""
    for key in [key for key, x in weights.items() if key.startswith("blocks") and x.ndim == 2 and "proj_l" not in key]:
        matrix = weights.pop(key).float()
        blocks = [list(rows.split(128, 1)) for rows in matrix.split(128)]
        scales = torch.tensor([[x.abs().max() / 127 * (1 + torch.rand(())) for x in row] for row in blocks])
        rows = [
            torch.cat([x / scale for x, scale in zip(row, its, strict=True)], 1)
            for row, its in zip(blocks, scales, strict=True)
        ]
        weights |= {
            key.replace("weight", "int8_weight"): torch.cat(rows).round().char(),
            key.replace("weight", "scale"): scales,
        }
    return weights


def workflow(name, video=VIDEO, weight_dtype="default", **patch):
    nodes = wan.workflow(video, **patch)
    nodes[wan.LOADER] = {
        "class_type": "AttentionPatchLoader",
        "inputs": {"unet_name": name, "weight_dtype": weight_dtype},
    }
    return nodes


def with_stock_loader(**patch):
    nodes = wan.workflow(VIDEO, **patch)
    nodes[wan.LOADER]["inputs"]["unet_name"] = PLAIN
    return nodes


def trained(name="trained.safetensors", **options):
    return workflow(name, **{"mode": "sla", "sparsity": 0.9} | options)


@pytest.fixture(scope="module")
def expected(comfyui):
    store(comfyui, "trained.safetensors", trained_weights())
    # On Hopper, torch picks another kernel for a process's first attention call.
    wan.sample(comfyui, with_stock_loader())
    return wan.sample(comfyui, trained()).latent


def assert_runs_as_trained(calls, topk=0.1, bound=MAX_ERROR, training=((128, 64), "softmax")):
    weights = trained_weights()
    assert len(calls) == 2 * SIZE.layers * VIDEO.steps
    for number, (q, k, v, out, _) in enumerate(calls):
        branch = [weights[PROJ_L.format(number // 2 % SIZE.layers, name)] for name in ("weight", "bias")]
        exact = (
            fp64.attention(q, k, v) if number % 2 else fp64.sparse_linear_attention(q, k, v, *branch, topk, *training)
        )
        assert fp64.error(out, exact) <= bound


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize("video", [VIDEO, wan.Video(256, 256, 5, steps=2)], ids=["", "as many tokens as the text"])
@pytest.mark.parametrize("weight_dtype", ["default", "fp8_e4m3fn"])
def test_every_step_runs_the_trained_formula(comfyui, video, weight_dtype):
    assert_runs_as_trained(witness(comfyui, trained(video=video, weight_dtype=weight_dtype, strict=True)))
    assert status(comfyui, "nodes")[0]["kernel"] == f"sla on {BACKEND}"
    assert [text for text in status(comfyui, "warnings") if "runs in front" not in text] == []
    assert status(comfyui, "warnings", wan.LOADER) == []


def test_a_model_runs_on_the_blocks_that_it_was_trained_with_also_after_saving(comfyui):
    models = comfyui.base / "models" / "diffusion_models"
    metadata = {"sla_block_size": "64x64", "sla_feature_map": "elu"}
    save_file(trained_weights(), models / "own.safetensors", metadata)
    nodes = trained("own.safetensors", strict=True)
    assert_runs_as_trained(witness(comfyui, nodes), training=((64, 64), "elu"))
    assert "The linear branch ran on blocks of 64x64." in status(comfyui, "reports")["report"]["lines"]

    nodes[wan.LOADER]["inputs"]["block_size"] = "64x128"
    saver = {"class_type": "ModelSave", "inputs": {"model": [wan.LOADER, 0], "filename_prefix": "own"}}
    assert "64x128" in comfyui.run({wan.LOADER: nodes[wan.LOADER], "save": saver})[wan.LOADER]["attention_loader"][0]
    (saved,) = (comfyui.base / "output").glob("own_*")
    saved.rename(models / saved.name)
    assert_runs_as_trained(witness(comfyui, trained(saved.name, strict=True)), training=((64, 128), "elu"))

    save_file(trained_weights(), models / "odd.safetensors", {"sla_block_size": "32x32"})
    with pytest.raises(RunError, match=r"odd\.safetensors: its sla_block_size must be one of 128x64"):
        comfyui.run(trained("odd.safetensors"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the bound is for fp32 on the CPU")
@pytest.mark.usefixtures("expected")
def test_the_formula_holds_without_any_kernel(comfyui):
    comfyui.fetch("/tests/card", {"name": "CPU"})
    try:
        assert_runs_as_trained(witness(comfyui, trained()), bound=1e-4)
    finally:
        comfyui.fetch("/tests/card", {})
    assert status(comfyui, "nodes")[0]["kernel"] == "sla on blockwise"


LAYOUTS = {
    "published.pth": as_published,
    "training.pth": lambda x: {
        "state_dict": renamed(as_published(x), {"^": "net."}) | {"net_ema.blocks.0.a": torch.ones(1)}
    },
    "prefixed.safetensors": lambda x: renamed(as_published(x), {"^": "net."}),
    "repacked.safetensors": lambda x: renamed(x, {"^": "model.diffusion_model."}),
    "diffusers.safetensors": lambda x: renamed(x, DIFFUSERS),
    "fastvideo.safetensors": lambda x: renamed(x, FASTVIDEO),
    "only-proj_l-renamed.safetensors": lambda x: renamed(x, {r"self_attn\.attn_op\.local_attn": "attn1.attn_impl"}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_video(comfyui, expected, name):
    store(comfyui, name, LAYOUTS[name](trained_weights()))
    assert torch.equal(wan.sample(comfyui, trained(name)).latent, expected)


def test_the_int8_variant(comfyui, expected):
    store(comfyui, "quant.pth", in_int8(as_published(trained_weights())))
    assert 0 < fp64.error(wan.sample(comfyui, trained("quant.pth")).latent, expected.double()) < 0.03
    assert_runs_as_trained(witness(comfyui, trained("quant.pth")))


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize("weight_dtype", ["default", "fp8_e5m2"])
def test_a_plain_model_loads_as_in_the_stock_loader(comfyui, weight_dtype):
    ours, stock = workflow(PLAIN, weight_dtype=weight_dtype), with_stock_loader()
    stock[wan.LOADER]["inputs"]["weight_dtype"] = weight_dtype
    assert torch.equal(wan.sample(comfyui, ours).latent, wan.sample(comfyui, stock).latent)
    inputs = [
        comfyui.ask(f"/object_info/{node}")[node]["input"]["required"]
        for node in ("AttentionPatchLoader", "UNETLoader")
    ]
    assert {name: spec[1]["options"] for name, spec in inputs[0].items()} == {
        name: spec[0] for name, spec in inputs[1].items()
    }


def test_a_lora_before_or_after_the_patch(comfyui, expected):
    before, after = (
        wan.sample(comfyui, with_lora(comfyui, trained(), node)).latent for node in (wan.LOADER, wan.PATCH)
    )
    assert torch.equal(before, after) and not torch.equal(before, expected)
    assert_runs_as_trained(witness(comfyui, with_lora(comfyui, trained(), wan.LOADER)))


def test_after_the_model_is_unloaded(comfyui, expected):
    comfyui.fetch("/free", {"unload_models": True})
    assert torch.equal(wan.sample(comfyui, trained()).latent, expected)


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize("after", [wan.LOADER, wan.SHIFT], ids=["before the patch", "after it"])
def test_torch_compile(comfyui, after):
    # Without a card, inductor would need a C++ compiler.
    backend = "inductor" if torch.cuda.is_available() else "cudagraphs"
    assert_runs_as_trained(witness(comfyui, insert(trained(), after, "TorchCompileModel", backend=backend)))


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ({"mode": "dense"}, "set mode to sla"),
        ({"skipped": "drop"}, "set skipped to auto"),
        ({"dense_blocks": "0"}, "dense_blocks"),
    ],
)
def test_running_it_otherwise_is_warned_of(comfyui, patch, words):
    comfyui.run(trained(**patch))
    (warning,) = status(comfyui, "warnings")
    assert "trained.safetensors" in warning and words in warning and warning in comfyui.log.read_text(errors="replace")


@pytest.mark.usefixtures("expected")
def test_the_slider_still_applies_with_a_warning(comfyui):
    assert_runs_as_trained(witness(comfyui, trained(sparsity=0.5)), topk=0.5)
    assert "0.9, not 0.5" in status(comfyui, "warnings")[0]


@pytest.mark.usefixtures("expected")
def test_topk_015_is_as_published(comfyui):
    comfyui.run(trained(video=wan.Video(128, 128, 9, steps=1), sparsity=0.85))
    assert status(comfyui, "warnings") == []


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize(
    ("patch", "remedy"),
    [({}, "add an Attention Patch"), ({"mode": "auto"}, "mode to sla"), ({"mode": "int8"}, "to sla")],
)
def test_without_sla_the_run_stops(comfyui, patch, remedy):
    with pytest.raises(RunError, match=f"trained.safetensors was trained with SLA.*{remedy}"):
        comfyui.run(workflow("trained.safetensors", **patch))


@pytest.mark.parametrize(
    ("name", "strength", "patch", "unmet"),
    [
        (
            "turbo_4step_sla_bf16.safetensors",
            1,
            {"sparse_start": 0.2},
            "set skipped drop, regroup off, sparse_start 0.",
        ),
        ("turbo_4step_sla_bf16.safetensors", 1, {"skipped": "drop", "regroup": False, "sparse_start": 0}, None),
        ("turbo_4step_sla_bf16.safetensors", 0, {}, None),
        ("island.safetensors", 1, {}, None),
    ],
)
def test_a_distilled_lora_with_the_wrong_settings(comfyui, name, strength, patch, unmet):
    comfyui.run(with_lora(comfyui, with_stock_loader(mode="sla", **patch), wan.SHIFT, name, strength))
    assert [name in text and unmet in text for text in status(comfyui, "warnings")] == [True] * bool(unmet)


DAMAGE = {
    "no-weight": (PROJ_L.format(1, "weight"), None, "is missing"),
    "no-bias": (PROJ_L.format(0, "bias"), None, "is missing"),
    "misshapen": (PROJ_L.format(1, "weight"), torch.zeros(64, 128), r"has shape \(64, 128\)"),
    "nan": (PROJ_L.format(1, "bias"), torch.full((128,), torch.nan), "must hold finite"),
    "misplaced": ("blocks.0.cross_attn.proj_l.weight", torch.zeros(128, 128), "is not in"),
    "no-scale": ("blocks.1.ffn.0.scale", None, "is missing"),
    "no-norm": ("blocks.1.self_attn.norm_k.weight", None, "is missing"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_weight_is_named_with_its_file(comfyui, name):
    key, value, problem = DAMAGE[name]
    weights = in_int8(as_published(trained_weights())) | {key: value}
    store(comfyui, f"{name}.pth", {key: x for key, x in weights.items() if x is not None})
    with pytest.raises(RunError, match=rf"{name}\.pth: {key} {problem}"):
        comfyui.run(trained(f"{name}.pth"))
