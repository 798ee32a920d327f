"""The pack's patches of a ComfyUI in which names have changed."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from attention_patch.nodes import host_patches


@pytest.fixture
def comfy(monkeypatch):
    host_patches._warn_once.cache_clear()
    package = ModuleType("comfy")
    for name in ("lora", "model_patcher", "sd"):
        setattr(package, name, ModuleType(f"comfy.{name}"))
        monkeypatch.setitem(sys.modules, f"comfy.{name}", getattr(package, name))
    monkeypatch.setitem(sys.modules, "comfy", package)
    monkeypatch.setitem(sys.modules, "nodes", SimpleNamespace(NODE_CLASS_MAPPINGS={}))
    return package


def plus_one(original, *arguments):
    return original(*arguments) + 1


def test_a_missing_name_costs_its_own_feature_and_one_line(comfy, caplog):
    class ModelPatcher:
        def add_patches(self):
            return 0

        def state_dict_for_saving(self):
            return 10

    comfy.model_patcher.ModelPatcher = ModelPatcher
    for _ in range(2):
        host_patches.watch_loras(plus_one)
        host_patches.follow_branches(*[plus_one] * 5)
    assert (ModelPatcher().add_patches(), ModelPatcher().state_dict_for_saving()) == (1, 11)
    names = ("load_lora", "get_key_patches", "save_checkpoint", "LoraSave")
    assert all(name in text for name, text in zip(names, caplog.messages, strict=True))


def test_a_model_without_a_memory_estimate_is_still_loaded(comfy, caplog):
    with host_patches.reserving(model := SimpleNamespace(), 100):
        assert vars(model) == {}
    assert "room for token orders is off" in caplog.text
