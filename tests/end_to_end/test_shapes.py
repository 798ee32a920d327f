"""The demo's model: ComfyUI runs what was trained, and its samples show the shapes."""

import pytest
import torch
from host import BACKEND
from PIL import Image

from attention_patch.kernels.testing import fp64
from tools.comfyui import wan
from tools.shapes import render, scenes, train
from tools.shapes.model import FILE, SmallWan

pytestmark = pytest.mark.xdist_group("shapes")
CLIP = render.Clip(frames=2, steps=8)


def test_the_file_is_small_and_its_latents_are_pictures():
    pictures = scenes.draw(2, scenes.FRAMES, torch.Generator().manual_seed(0))
    latent = scenes.to_latent(pictures)
    assert FILE.stat().st_size < 8e6 and latent.shape[2:].numel() // 4 == 8192
    torch.testing.assert_close(scenes.to_pictures(latent), pictures)


def test_comfyui_runs_the_model_that_was_trained(comfyui):
    latent = wan.sample(comfyui, render.workflow(render.Clip(frames=1, steps=1))).latent
    noise = torch.randn(latent.shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert fp64.error(latent, (noise - SmallWan.load(FILE)(noise, torch.ones(1))).double()) < 0.02


@pytest.fixture(scope="module")
def dense(comfyui):
    return render.pictures(comfyui, CLIP)


def test_its_samples_show_the_shapes(dense, tmp_path):
    for colour in scenes.COLOURS:
        areas = ((dense[0] - torch.tensor(colour).view(3, 1, 1)).norm(dim=1) < 0.15).sum((1, 2))
        assert ((areas > 150) & (areas < 1800)).all()
    render.contact_sheet({"dense": dense, "darker": 0.9 * dense}, tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").height > 2 * scenes.PIXELS


@pytest.mark.parametrize(
    ("patch", "floor"),
    [
        # The reference reaches 44.3, 29.6 and 26.5 dB. Another rounding moves the first two by about 3.
        pytest.param({"mode": "sage2"}, 41, id="sage2"),
        pytest.param({"mode": "sla", "sparsity": 0.8}, 26.5, id="sla"),
        # At 0.8 it loses the picture, and wrong blocks score no worse than the right ones.
        pytest.param({"mode": "sla", "sparsity": 0.5, "skipped": "drop", "regroup": False}, 24, id="top-k"),
    ],
)
def test_each_mode_keeps_the_picture(comfyui, dense, patch, floor):
    assert render.psnr(render.pictures(comfyui, CLIP, **patch, strict=True), dense) > floor
    ran = comfyui.ask("/attention_patch/status")["nodes"][wan.PATCH]
    assert f"{patch['mode']} on {BACKEND}" in {row["kernel"] for row in ran}


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_a_fine_tune_trains_the_linear_branch_and_loads(comfyui, monkeypatch, device):
    monkeypatch.setattr(scenes, "FRAMES", 1)
    monkeypatch.setattr(train, "FRAMES_PER_STEP", 1)
    student = train.fine_tune(FILE, 2, torch.Generator(device).manual_seed(0))
    assert all(x.any() for name, x in student.state_dict().items() if "proj_l" in name)
    student.save(comfyui.base / "models" / "diffusion_models" / f"{device}.safetensors")
    nodes = render.workflow(render.Clip(frames=1, steps=1), f"{device}.safetensors", mode="sla", sparsity=0.9)
    assert wan.sample(comfyui, nodes).ran[0]["exact_share"] == 1 / 16
