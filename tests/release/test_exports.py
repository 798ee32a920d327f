"""The names that the releases exported, their signatures, and the modules that they pickled."""

import dataclasses
import importlib
import inspect

import pytest
import torch
from release_surface import RECORDED, parameters, promised

import attention_patch
from attention_patch.kernels.testing import fp64
from attention_patch.runtime.settings import Settings

EXPORTS = promised("exports")
NEW_DEFAULTS = {"apply": {"*, max_error=None": f"*, max_error={Settings.max_error}"}}
"""Each has its upgrade step in the changelog."""


def assert_takes_the_same_calls(function, before):
    now = parameters(function)
    assert [parameter for parameter in now if parameter in before] == before
    by_position = [parameter for parameter in before if not parameter.startswith("*")]
    assert now[: len(by_position)] == by_position
    added = [parameter for parameter in now if parameter not in before]
    assert all("=" in parameter or parameter.removeprefix("*, ").startswith("*") for parameter in added)


def test_every_name_is_exported():
    assert set(EXPORTS["names"]) <= set(attention_patch.__all__) <= set(dir(attention_patch))
    assert issubclass(attention_patch.KernelError, RuntimeError)


def test_comfyui_finds_the_nodes_and_the_scripts():
    assert inspect.iscoroutinefunction(attention_patch.comfy_entrypoint)
    assert attention_patch.WEB_DIRECTORY == "web"


@pytest.mark.parametrize("name", EXPORTS["signatures"])
def test_signatures(name):
    function = attention_patch
    for part in name.split("."):
        function = getattr(function, part)
    changed = NEW_DEFAULTS.get(name, {})
    assert_takes_the_same_calls(function, [changed.get(before, before) for before in EXPORTS["signatures"][name]])


@pytest.mark.parametrize("module", ["sageattention", "sageattention.core"])
def test_the_stand_in_for_sageattention(module, no_sageattention):
    attention_patch.replace_sageattention()
    stand_in = importlib.import_module(module)
    assert set(EXPORTS["sageattention"]) <= set(stand_in.__all__)
    for name in EXPORTS["sageattention"]:
        assert_takes_the_same_calls(getattr(stand_in, name), EXPORTS["signatures"][name])


@pytest.mark.parametrize("mode", ["auto", "dense", "sage2", "sage2++", "int8", "sla"])
def test_each_mode_and_the_fields_of_its_run(mode, monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    attention_patch.attention(*torch.randn(3, 1, 1, 512, 64), mode=mode, sparsity=0.5, strict=True)
    run, ran = attention_patch.last_run(), "sage2" if mode == "auto" else mode
    fields = {"requested": mode, "mode": ran, "backend": "reference", "reason": None}
    fields["exact_share"] = 0.5 if mode == "sla" else 1.0
    assert list(dataclasses.asdict(run).items())[: len(fields)] == list(fields.items())
    assert run.kernel == f"{ran} on reference"


@pytest.mark.parametrize(
    ("name", "feature_map", "block_size", "backend", "max_error"),
    [
        ("SparseLinearAttention", "elu", (64, 64), "", 1e-5),
        ("SageSparseLinearAttention", "softmax", (128, 64), "", 1e-5),
        ("SageSparseLinearAttention", "softmax", (128, 64), "reference", 0.042),
    ],
)
def test_a_pickled_module_computes_what_it_did(name, feature_map, block_size, backend, max_error, monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", backend)
    module = torch.load(RECORDED / f"{name}.pt", weights_only=False)
    weight, bias = torch.arange(32 * 32).view(32, 32).sin(), torch.arange(32).cos() / 50
    assert type(module) is getattr(attention_patch, name)
    torch.testing.assert_close(dict(module.state_dict()), {"proj_l.weight": weight, "proj_l.bias": bias})
    q, k, v = torch.randn(3, 1, 2, 500, 32).bfloat16().float()
    out, kept = module(q, k, v, return_sparsity=True)
    exact = fp64.sparse_linear_attention(q, k, v, weight, bias, 0.25, block_size, feature_map)
    assert fp64.error(out.detach(), exact) <= max_error
    assert kept == 0.25
