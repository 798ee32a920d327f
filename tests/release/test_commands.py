"""The commands of the releases: their flags, their environment variables and the keys of their JSON."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from release_surface import arguments_of, lost_keys, promised

from attention_patch import __version__
from attention_patch.cli.main import main
from tools.checkout import ROOT

COMMANDS = promised("commands")
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")


def start(command):
    if command == "attention-patch":
        return main([])
    return runpy.run_module(command, run_name="__main__")


def printed_json(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("command", COMMANDS["arguments"])
def test_flags_and_defaults(command):
    before, now = COMMANDS["arguments"][command], arguments_of(lambda: start(command))
    for name, facts in before.items():
        assert set(facts["choices"]) <= set(now[name]["choices"]), name
        assert now[name] | {"choices": facts["choices"]} == facts, name
    # A new subcommand may require what it likes.
    subcommands = {name.rpartition(" ")[0] for name in before} | {""}
    added = [name for name in now.keys() - before.keys() if name.rpartition(" ")[0] in subcommands]
    assert not [name for name in added if now[name]["required"]]


def test_the_command_is_installed_under_its_name():
    assert 'attention-patch = "attention_patch.cli.main:main"' in (ROOT / "pyproject.toml").read_text("utf-8")


def test_the_version_is_the_same_everywhere(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"attention-patch {__version__}\n"
    assert f'\nversion = "{__version__}"\n' in (ROOT / "pyproject.toml").read_text("utf-8")
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_the_benchmark_without_flags_gets_as_far_as_the_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["prompt"])
    with pytest.raises(SystemExit, match="torch found none"):
        start("benchmarks.prompt")


@pytest.mark.parametrize("flag", ["--suite", "--modes"])
def test_the_names_that_bench_takes(flag, capsys):
    # The bad number of rounds is only noticed after every name has been accepted.
    assert main(["bench", flag, *COMMANDS["bench"][flag], "--rounds", "1"]) == 2
    assert "--rounds" in capsys.readouterr().err
    assert main(["bench", flag, "unheard", "--rounds", "1"]) == 2
    assert "unheard" in capsys.readouterr().err


def test_the_keys_of_bench(monkeypatch, capsys):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    flags = ["--shape", "1,1,256,64", "--modes", "sage2", "--rounds", "2", "--round-ms", "0.01"]
    report = printed_json(capsys, "bench", *flags, "--no-peers", "--no-kernel-times")
    assert report["format_version"] == 1
    assert not lost_keys("bench", report)


def test_the_keys_of_doctor(capsys):
    report = printed_json(capsys, "doctor")
    assert report["format_version"] == 1
    assert not lost_keys("doctor", report)
    for self_test in report["cards"][0]["self_tests"]:
        assert self_test.keys() >= {"backend", "pv", "result", "error", "reason"}


def test_the_keys_of_a_failure(tmp_path, monkeypatch, capsys):
    assert main(["run", str(tmp_path / "none.json"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out).keys() >= {"format_version", "error"}
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "unheard")
    assert main(["doctor", "--json"]) == 2
    assert "ATTENTION_PATCH_BACKEND" in json.loads(capsys.readouterr().out)["error"]


@pytest.mark.parametrize("backend", ["wgmma", "mma", "mma75", "triton", "reference"])
def test_the_variables_of_the_library(backend, tmp_path, monkeypatch, capsys):
    # With a card, doctor would compile every kernel into this empty cache.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", backend)
    monkeypatch.setenv("ATTENTION_PATCH_CACHE", str(tmp_path))
    report = printed_json(capsys, "doctor")
    assert (report["forced_backend"], report["cache"]) == (backend, str(tmp_path))


def test_the_variable_that_names_a_comfyui(tmp_path):
    # From a copy, because the command first makes a virtual environment beside itself.
    shutil.copytree(ROOT / "tools", tmp_path / "tools", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copy(ROOT / "__init__.py", tmp_path)
    variables = os.environ | {"COMFYUI_DIR": str(tmp_path / "elsewhere")}
    command = [sys.executable, "-m", "tools.demo"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "elsewhere is not a ComfyUI" in done.stderr
