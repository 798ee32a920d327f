"""`attention-patch run` against a real ComfyUI."""

import json
import sys

import pytest
from host import BACKEND, insert
from safetensors.torch import load_file

from attention_patch.cli.main import main
from attention_patch.cli.run.client import Client
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("run")
VIDEO = wan.Video(128, 128, 17, steps=2)


@pytest.fixture
def run(comfyui, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *flags):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "my flow.json").write_bytes(content)
        code = main(["run", "my flow.json", "--server", comfyui.url, *flags])
        return code, *capsys.readouterr()

    return run


def patched():
    return wan.workflow(VIDEO, mode="auto")


def test_it_shows_progress_saves_the_outputs_and_prints_the_report(run, tmp_path):
    nodes = patched()
    code, out, err = run(nodes, "--mode", "SLA", "--sparsity", "0.5")
    assert code == 0 and "KSampler [" + "#" * 30 + "] 2/2" in err
    assert f"sla on {BACKEND} x 1" in out and "sparsity 0.600, measured error 0." in out
    (saved,) = (tmp_path / "output").iterdir()
    assert saved.name in out and load_file(saved)["latent_tensor"].shape == (1, 16, 5, 16, 16)
    code, out, _ = run(nodes, "--mode", "sla", "--sparsity", "0.5")
    assert code == 0 and "cache" in out and len(list((tmp_path / "output").iterdir())) == 2


def test_set_by_id_title_and_class_with_json(run, tmp_path):
    nodes = patched()
    nodes[wan.LATENT]["_meta"] = {"title": "Size v1.0"}
    nodes["r"] = {"class_type": "AttentionPatchReport", "inputs": {"model": ["timer", 0], "samples": [wan.SAMPLER, 0]}}
    changes = ["8.steps=3", "Size v1.0.width=64", "AttentionPatch.mode=int8", "2.strict=True", "2.dense_blocks=0"]
    changes += ["save.filename_prefix=a=b/1"]
    code, out, _ = run({"prompt": nodes}, "--json", "--output", "deep/er", *(f"--set={change}" for change in changes))
    result = json.loads(out)
    assert code == 0 and [(row["kernel"], row["calls"]) for row in result["reports"]["r"]["kernels"]] == [
        (f"int8 on {BACKEND}", 6)
    ]
    assert result["reports"]["r"]["settings"]["strict"] is True
    assert load_file(tmp_path / result["files"][0])["latent_tensor"].shape[-1] == 8


def test_a_comparison_with_its_chart(run):
    nodes = wan.workflow(wan.Video(128, 128, 5, steps=1))
    nodes[wan.SAMPLER]["class_type"] = "AttentionPatchCompare"
    del nodes["save"], nodes["times"]
    code, out, _ = run(nodes)
    assert code == 0 and ".png" in out and "speed-up" in out and "Recommended: " in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_windows_saves_them(run, encoding):
    nodes = patched()
    nodes["save"]["inputs"]["filename_prefix"] = "vidéo"
    code, out, _ = run(json.dumps(nodes, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert code == 0 and "vidéo" in out


def test_without_aiohttp_it_only_lacks_the_bar(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    code, out, err = run(patched())
    assert code == 0 and "Saved" in out and "needs aiohttp" in err


def with_second_output(**inputs):
    return patched() | {"bad": {"class_type": "SaveLatent", "inputs": {"filename_prefix": "x", **inputs}}}


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ({"1": {"class_type": "Unheard", "inputs": {}}}, [], "Unheard"),
        (with_second_output(), [], "node bad (SaveLatent): Required input is missing: samples"),
        (patched(), ["--mode", "sage3"], "sage3"),
        (patched(), ["--mode", "sla", "--sparsity", "80"], "sparsity"),
        (patched(), ["--set", "8.step=3"], "has no input 'step'"),
        (patched(), ["--set", "8.steps=many"], "many"),
        (patched(), ["--set", "8.steps=2.5"], "not a whole number"),
        (patched(), ["--set", "2.strict=off"], "neither true nor false"),
        (insert(patched(), wan.SHIFT, "Spoil", where="error"), [], "(KSampler) failed: spoiled"),
    ],
)
def test_what_goes_wrong_is_named(run, content, flags, words):
    code, out, err = run(content, *flags, "--json")
    assert code == 1 and words in err and words in json.loads(out)["error"]


def test_ctrl_c_stops_the_run_on_the_server(run, comfyui, monkeypatch):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    comfyui.run(patched())
    with monkeypatch.context() as patch:
        patch.setattr(Client, "wait", press_ctrl_c)
        assert run(wan.workflow(wan.Video(128, 128, 17, steps=10_000), mode="auto"))[0] == 130
    comfyui.run(patched())
    assert "10000/10000" not in comfyui.log.read_text(errors="replace")
