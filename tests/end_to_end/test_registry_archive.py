"""The archive that `comfy node publish` would upload, unpacked into a real ComfyUI as its Manager would."""

import subprocess
import zipfile

import pytest
from host import BACKEND, SHARED_SIZE, WORKFLOWS

from attention_patch import __version__
from attention_patch.cli.install import FOLDER_NAME, FOLDERS, install
from attention_patch.kernels.testing import fp64
from attention_patch.standin.finder import real_location
from tools.checkout import ROOT
from tools.comfyui import wan
from tools.comfyui.server import ComfyUI

pytestmark = [
    pytest.mark.xdist_group("registry"),
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the archive is made of the files that git tracks"),
]
# pyproject.toml names README.md, so `pip install` of the unpacked folder needs it.
TOP_FILES = {
    "README.md",
    "CHANGELOG.md",
    "pyproject.toml",
    "requirements.txt",
    "__init__.py",
    "__main__.py",
    "prestartup_script.py",
}
NODES = {f"AttentionPatch{kind}" for kind in ("", "Loader", "Report", "Compare", "Raylight")}
VIDEO = wan.Video(128, 128, 9, steps=1)


def tracked(*options):
    command = ["git", "ls-files", "-z", "--cached", *options]
    return set(subprocess.check_output(command, cwd=ROOT, encoding="utf-8").split("\0")[:-1])


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """comfy-cli zips the tracked files that .comfyignore does not match."""
    path = tmp_path_factory.mktemp("registry") / "node.zip"
    with zipfile.ZipFile(path, "w") as written:
        for name in tracked() - tracked("--ignored", "--exclude-from=.comfyignore"):
            written.write(ROOT / name, name)
    with zipfile.ZipFile(path) as archive:
        yield archive


@pytest.fixture(scope="module")
def comfyui(archive, tmp_path_factory):
    wan.install_test_model(base := tmp_path_factory.mktemp("comfyui"), SHARED_SIZE)
    archive.extractall(base / "custom_nodes" / FOLDER_NAME)
    with ComfyUI(base, BACKEND, flags=[] if real_location("sageattention") else ["--use-sage-attention"]) as server:
        yield server


def test_it_holds_the_whole_pack_and_nothing_else(archive):
    names = set(archive.namelist())
    assert names == TOP_FILES | {name for name in tracked() if name.split("/")[0] in FOLDERS}
    assert not {name.split("/")[0] for name in names} & {"tests", "tools", "benchmarks", "docs", ".ci"}
    cuda_sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "kernels").rglob("*.cu*") if path.is_file()}
    assert {name for name in names if name.endswith((".cu", ".cuh"))} == cuda_sources != set()


def test_install_makes_the_same_copy_and_lists_it_as_the_manager_does(archive, tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    listed = set((install(tmp_path) / ".tracking").read_text("utf-8").splitlines())
    assert listed & tracked() == set(archive.namelist())


def test_the_registry_can_read_its_name_and_version_without_running_it(archive):
    settings = pytest.importorskip("tomllib").loads(archive.read("pyproject.toml").decode())
    assert settings["project"]["name"] == FOLDER_NAME
    assert settings["project"]["version"] == __version__


def test_comfyui_serves_its_nodes_scripts_help_pages_and_templates(comfyui):
    assert set(comfyui.ask("/object_info")) >= NODES
    for node in NODES:
        assert comfyui.fetch(f"/extensions/{FOLDER_NAME}/docs/{node}.md").startswith(b"# ")
    scripts = {name.replace("web", f"/extensions/{FOLDER_NAME}", 1) for name in tracked("web/*.js")}
    assert scripts and scripts <= set(comfyui.ask("/extensions"))
    assert sorted(comfyui.ask("/workflow_templates")[FOLDER_NAME]) == WORKFLOWS
    for file in (f"{name}.{suffix}" for name in WORKFLOWS for suffix in ("json", "jpg")):
        served = comfyui.fetch(f"/api/workflow_templates/{FOLDER_NAME}/{file}")
        assert served == (ROOT / "workflows" / file).read_bytes()


def test_its_patch_samples(comfyui):
    exact, patched = (wan.sample(comfyui, wan.workflow(VIDEO, mode=mode)) for mode in ("dense", "sage2"))
    assert f"sage2 on {BACKEND}" in patched.kernels
    assert fp64.error(patched.latent, exact.latent.double()) < 0.02


@pytest.mark.skipif(real_location("sageattention") is not None, reason="the real package is installed")
def test_it_stands_in_for_sageattention(comfyui):
    """ComfyUI would not have started with --use-sage-attention otherwise."""
    comfyui.run(wan.workflow(VIDEO))
    assert "stands in for sageattention" in comfyui.log.read_text(errors="replace")
