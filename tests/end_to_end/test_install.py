"""The pack outside its checkout: from a wheel, from a git URL, and copied or cloned into a ComfyUI."""

import os
import subprocess
import sys

import pytest
import torch
from host import BACKEND, ON_SERVER
from support import copy_checkout

from attention_patch.cli.install import FOLDER_NAME, TOP_FILES
from tools.checkout import ROOT
from tools.comfyui import wan
from tools.comfyui.server import ComfyUI

VIDEO = wan.Video(64, 64, 5, steps=1)
USE_THE_LIBRARY = """
import sys, torch, attention_patch
from attention_patch.kernels.backends.cuda import config, variants
from attention_patch.kernels.backends.cuda.jit import programs
assert programs.cubin(next(variants.all_variants(90, "wgmma", config.PV.FP8)))
attention_patch.attention(*torch.randn(3, 1, 2, 50, 64), mode="sage2", strict=True)
print(attention_patch.__file__, attention_patch.last_run().kernel, "comfy" in sys.modules)
"""


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(verb, *arguments):
    return run(sys.executable, "-m", "pip", verb, "--no-deps", "--no-build-isolation", "--no-index", *arguments)


def from_wheel(source, site):
    pip("wheel", "--wheel-dir", source / "dist", source)
    pip("install", "--target", site, *(source / "dist").glob("comfyui_attention_patch-*-py3-none-any.whl"))


def from_git(source, site):
    run("git", "init", source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test", cwd=source)
    pip("install", "--target", site, f"git+{source.as_uri()}")


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("route", [from_wheel, from_git])
def test_an_installed_copy_gives_the_library_and_the_nodes(route, tmp_path):
    site, base = tmp_path / "site", tmp_path / "base"
    route(copy_checkout(tmp_path / "source"), site)
    for name in ("kernels", "nodes", "web", "workflows"):
        assert files_under(site / "attention_patch" / name) == files_under(ROOT / name)
    paths = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths, "ATTENTION_PATCH_BACKEND": "reference"}}
    printed = run(sys.executable, "-c", USE_THE_LIBRARY, **outside)
    assert printed.strip() == f"{site / 'attention_patch' / '__init__.py'} sage2 on reference False"

    wan.install_test_model(base, wan.Size(dim=128, ffn=8, layers=1))
    run(site / "bin" / "attention-patch", "install", base, **outside)
    assert files_under(base / "custom_nodes" / FOLDER_NAME / "workflows") == files_under(ROOT / "workflows")
    assert {path.name for path in (base / "custom_nodes" / FOLDER_NAME).iterdir()} >= {".tracking", *TOP_FILES}
    if route is from_wheel:
        as_a_user = {name: value for name, value in os.environ.items() if name != "COMFYUI_DIR"}
        report = run(sys.executable, base / "custom_nodes" / FOLDER_NAME, "doctor", cwd=base, env=as_a_user)
        assert f"Nodes: installed in {base / 'custom_nodes' / FOLDER_NAME}" in report
        # Both routes install the same files.
        assert_samples_without_a_forced_back_end(base)


def assert_samples_without_a_forced_back_end(base):
    with ComfyUI(base) as comfyui:
        patched = wan.sample(comfyui, wan.workflow(VIDEO, mode="sage2"))
        plain = wan.sample(comfyui, wan.workflow(VIDEO))
    assert patched.ran and all(row["reason"] for row in patched.ran)
    if not torch.cuda.is_available():
        assert patched.kernels == {"ComfyUI's attention"} and torch.equal(patched.latent, plain.latent)


@ON_SERVER["crowded"]
def test_two_clones_under_awkward_names_give_the_nodes_and_their_scripts_or_a_warning(crowded):
    assert wan.sample(crowded, wan.workflow(VIDEO, mode="int8", strict=True)).kernels == {f"int8 on {BACKEND}"}
    assert b"".join(crowded.stream("/extensions/attention-patch%2Ca.clone/status.js"))
    log = crowded.log.read_text("utf-8")
    assert log.count("rename its folder") == 1 and "rename its folder 'My attention-patch v1.2'" in log
