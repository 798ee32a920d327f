"""What `doctor` says of ComfyUI, the nodes and `sageattention`."""

import json
import runpy
import subprocess
import sys
import types

import pytest

from attention_patch import __version__
from attention_patch.cli import doctor, installation
from attention_patch.cli.install import install
from attention_patch.cli.main import main
from attention_patch.runtime.report import command_line, nan_trace


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch, no_sageattention):
    monkeypatch.delenv("COMFYUI_DIR", raising=False)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "home" / "python"))
    monkeypatch.setattr(installation, "PACK", tmp_path / "home" / "python" / "attention_patch")
    monkeypatch.setattr(installation, "startup_file", lambda: tmp_path / "start.pth")
    card = {"device": 0, "name": 0, "family": 0, "modes": {}, "self_tests": [], "timings": {"exact": [], "problem": ""}}
    monkeypatch.setattr(doctor, "_card", lambda *_: card)
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "portable" / "ComfyUI").mkdir(parents=True)
    (folder / "custom_nodes").mkdir()
    (folder / "comfyui_version.py").write_text('__version__ = "0.30.0"\n')
    return folder


@pytest.fixture
def ask(capsys):
    def both_forms(*words):
        assert main(["doctor", *map(str, words), "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        assert main(["doctor", *map(str, words)]) == 0
        return facts["comfyui"], facts["sageattention"], capsys.readouterr().out

    return both_forms


def test_without_comfyui(ask):
    comfyui, sage, text = ask()
    assert comfyui == {"folder": None, "version": None, "nodes_installed": False, "nodes": []}
    assert sage["in_python"] is sage["in_comfyui"] is None
    assert "ComfyUI: not found" in text and "install --as-sageattention" in text


@pytest.mark.parametrize("way", ["flag", "variable", "inside", "its python"])
def test_the_ways_to_find_comfyui(ask, folder, way, monkeypatch):
    if way == "variable":
        monkeypatch.setenv("COMFYUI_DIR", str(folder))
    elif way == "inside":
        (folder / "output").mkdir()
        monkeypatch.chdir(folder / "output")
    elif way == "its python":
        monkeypatch.setattr(sys, "prefix", str(folder.parent / "python_embeded"))
    comfyui, sage, text = ask(*["--comfyui", folder] * (way == "flag"))
    assert (comfyui["folder"], comfyui["version"], sage["in_comfyui"]) == (str(folder), "0.30.0", None)
    assert "Nodes: not installed" in text


def test_the_line_that_the_node_gives_runs_that_copy_without_pip(folder):
    assert nan_trace.CAUSES["attention"].endswith(command_line.command_line("doctor"))
    clone = install(folder).rename(folder / "custom_nodes" / "it's $mine & more.v2")
    line = runpy.run_path(str(clone / "runtime" / "report" / "command_line.py"))["command_line"]
    assert subprocess.check_output(line("--version"), shell=True, text=True) == f"attention-patch {__version__}\n"


def test_the_line_on_windows(monkeypatch):
    flags = types.SimpleNamespace(no_user_site=1)
    portable = types.SimpleNamespace(platform="win32", executable=r"D:\AI\python_embeded\python.exe", flags=flags)
    monkeypatch.setattr(command_line, "sys", portable)
    monkeypatch.setattr(command_line, "PACK", r"D:\R&D\my pack")
    assert command_line.command_line("doctor") == r'D:\AI\python_embeded\python.exe -s "D:\R&D\my pack" doctor'


def test_a_named_folder_must_be_a_comfyui(tmp_path, capsys):
    assert main(["doctor", "--comfyui", str(tmp_path / "missing")]) == 2
    assert "missing is not a folder" in capsys.readouterr().out


def test_whose_sageattention(ask, folder, tmp_path, monkeypatch):
    def providers():
        _, sage, text = ask("--comfyui", folder)
        return sage["in_comfyui"], sage["in_python"], text

    clone = install(folder).rename(folder / "custom_nodes" / "any name")
    install(folder).rename(folder / "custom_nodes" / "old.disabled")
    assert ask("--comfyui", folder)[0]["nodes"] == [str(clone)]
    assert providers()[:2] == ("attention_patch", None)
    (tmp_path / "start.pth").touch()
    assert providers()[:2] == ("attention_patch", "attention_patch")
    monkeypatch.setenv("ATTENTION_PATCH_SAGEATTENTION", "0")
    assert providers()[:2] == (None, None) and "ATTENTION_PATCH_SAGEATTENTION is off" in providers()[2]
    (real := tmp_path / "sageattention.py").write_text("raise ImportError('doctor must not import it')")
    monkeypatch.syspath_prepend(tmp_path)
    assert providers()[:2] == ("sageattention", "sageattention") and str(real) in providers()[2]
