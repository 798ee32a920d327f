"""Nothing that happens to the kernel cache costs more than a compilation."""

import json
import subprocess
import sys

import pytest
import torch

from attention_patch.cli import doctor
from attention_patch.cli.main import main
from attention_patch.kernels.backends.cuda import variants
from attention_patch.kernels.backends.cuda.jit import cache, nvrtc, programs
from attention_patch.kernels.cards import PV, Card
from attention_patch.kernels.planner.machine import Machine

FILL_AND_READ = """
import runpy, sys
cache = runpy.run_path(sys.argv[1])
for key in map(str, range(200)):
    assert cache["read_or_build"](key, lambda: key.encode() * 100_000) == key.encode() * 100_000
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_the_cache_follows_the_variant_and_the_source(folder, monkeypatch):
    compiled = []
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: compiled.append(1) or (bytes(len(compiled)), ""))
    first, second = list(variants.all_variants(90, "wgmma", PV.FP8))[:2]
    assert [len(programs.cubin(variant)) for variant in (first, second, first, second)] == [1, 2, 1, 2]
    edited = programs.sources() | {"ptx/common.cuh": b"// edited"}
    monkeypatch.setattr(programs, "sources", lambda: edited)
    assert len(programs.cubin(first)) == 3
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    assert len(programs.cubin(first)) == 4


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_built_again(folder, damage):
    cache.read_or_build("key", lambda: b"first")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read_or_build("key", lambda: b"second") == b"second"
    assert cache.read_or_build("key", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written(folder, caplog):
    folder.write_text("a file in the way")
    assert cache.read_or_build("key", lambda: b"built") == b"built"
    assert "compiled at every start" in caplog.text


@pytest.mark.parametrize("value", ["~/k", "$HOME/k", "~/k "])
def test_a_folder_that_no_shell_has_expanded(tmp_path, monkeypatch, value):
    for name, text in {"HOME": tmp_path, "USERPROFILE": tmp_path, "ATTENTION_PATCH_CACHE": value}.items():
        monkeypatch.setenv(name, str(text))
    assert cache.folder() == tmp_path / "k"


def test_doctor_tells_of_a_folder_that_cannot_be_used(folder, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert main(["doctor", "--fill-cache"]) == 2 and "needs an NVIDIA card" in capsys.readouterr().out
    folder.rmdir()
    folder.write_text("a file in the way")
    assert main(["doctor"]) == 0 and "cannot be written" in capsys.readouterr().out
    assert main(["doctor", "--fill-cache"]) == 2 and "cannot write" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sm", "backend", "pvs"), [(75, "mma75", [PV.INT8]), (90, "wgmma", [PV.FP8, PV.FP8_HALF, PV.INT8])]
)
def test_after_doctor_has_filled_it_nothing_is_compiled(folder, monkeypatch, capsys, sm, backend, pvs):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(doctor, "_card", lambda *_: {"self_tests": []})
    monkeypatch.setattr(doctor, "known_machine", lambda _: Machine(Card("Pretended", sm, 100), (13, 0), None))
    monkeypatch.setattr(programs, "cache_key", repr)
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: (b"by doctor", ""))
    assert main(["doctor", "--fill-cache", "--json"]) == 0
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: (b"by the prompt", ""))
    needed = {variant for pv in pvs for variant in variants.all_variants(sm, backend, pv)}
    assert set(map(programs.cubin, needed)) == {b"by doctor"}
    assert json.loads(capsys.readouterr().out)["cached_programs"] == len(needed)


def test_processes_that_fill_it_at_once(folder):
    processes = [subprocess.Popen([sys.executable, "-c", FILL_AND_READ, cache.__file__]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [path.suffix for path in folder.iterdir()] == [".kernel"] * 200
