"""What the tests that post workflows to a real ComfyUI share."""

import contextlib
import json
import shutil
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from packaging.version import Version
from PIL import Image
from safetensors.torch import save_file
from support import HAS_HOPPER

from attention_patch.cli.install import install
from tools.checkout import ROOT
from tools.comfyui import wan
from tools.comfyui.server import ComfyUI

BACKEND = "wgmma" if HAS_HOPPER else "reference"
ROUNDING = 0.02 * torch.cuda.is_available()
"""On a card, how ComfyUI rounds depends on how it loaded the weights, and a backward pass does not repeat."""
SHARED_SIZE = wan.Size(dim=128, ffn=8, layers=1)
"""Of the Wan in the shared servers."""
ON_SERVER = {name: pytest.mark.xdist_group(name) for name in ("crowded", "pinned", "newest")}
"""Each mark keeps a server's tests on one worker, so that it starts once."""
PROJ_L = "blocks.{}.self_attn.attn_op.local_attn.proj_l.{}"
WORKFLOWS = sorted(path.stem for path in (ROOT / "workflows").glob("*.json"))
NEWER_WORKFLOWS = ("ltx2_text_to_video", "minimax_h3_text_to_video", "wan21_sla_checkpoint")
"""They hold nodes of ComfyUI's own that 0.3.64 lacks."""
MODEL_FOLDERS = {"unet_name": "diffusion_models", "vae_name": "vae", "ckpt_name": "checkpoints"}
MODEL_FOLDERS |= dict.fromkeys(("clip_name", "clip_name1", "clip_name2", "text_encoder"), "text_encoders")


class Witnessed(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    mask: torch.Tensor | None


def prepare(base, size):
    wan.install_test_model(base, size)
    install(base)
    (base / "output").mkdir()
    for pack in Path(__file__).parent.glob("nodes_for_*.py"):
        shutil.copy(pack, base / "custom_nodes")


@contextlib.contextmanager
def serve(base, size, backend=BACKEND, **options):
    prepare(base, size)
    with ComfyUI(base, backend, **options) as server:
        yield server


def needs(comfyui, version):
    """Skips the test where COMFYUI_DIR is an older ComfyUI, which lacks a model or a node that the test uses."""
    if Version(comfyui.ask("/system_stats")["system"]["comfyui_version"]) < Version(version):
        pytest.skip(f"needs ComfyUI {version}")


def store_settings(base, text):
    """As ComfyUI keeps them between its starts."""
    (folder := base / "user" / "default").mkdir(parents=True, exist_ok=True)
    (folder / "comfy.settings.json").write_text(text)


def insert(nodes, after, class_type, name=None, **inputs):
    """Puts a node on the model's way from the node `after`."""
    name = name or class_type
    for node in nodes.values():
        if node["inputs"].get("model") == [after, 0]:
            node["inputs"]["model"] = [name, 0]
    nodes[name] = {"class_type": class_type, "inputs": {"model": [after, 0], **inputs}}
    return nodes


def witness(comfyui, nodes, patch=wan.PATCH):
    """Runs the workflow, and returns every call that reached the patch."""
    file = uuid.uuid4().hex
    comfyui.run(insert(nodes, patch, "Witness", file=file))
    return [Witnessed(*call) for call in torch.load(comfyui.base / "output" / file)]


def status(comfyui, what, node=wan.PATCH):
    return comfyui.ask("/attention_patch/status")[what][node]


def interrupt(comfyui, nodes, once_logged):
    """Whether the run ended as interrupted."""
    # An earlier run may have logged the same words.
    earlier = comfyui.log.stat().st_size
    prompt_id = comfyui.queue(nodes)
    deadline = time.monotonic() + 300
    while not (history := comfyui.ask(f"/history/{prompt_id}")) and time.monotonic() < deadline:
        if once_logged.encode() in comfyui.log.read_bytes()[earlier:]:
            comfyui.fetch("/interrupt", {"prompt_id": prompt_id})
        time.sleep(0.2)
    return "execution_interrupted" in dict(history[prompt_id]["status"]["messages"])


def store(comfyui, name, weights, folder="diffusion_models"):
    path = comfyui.base / "models" / folder / name
    path.parent.mkdir(exist_ok=True)
    save_file(weights, path) if name.endswith(".safetensors") else torch.save(weights, path)
    return path


def weights_with_branches(size):
    generator, weights = torch.Generator().manual_seed(1), wan.random_weights(size)
    for block in range(size.layers):
        for name, shape in (("weight", (128, 128)), ("bias", (128,))):
            weights[PROJ_L.format(block, name)] = torch.randn(shape, generator=generator) / 20
    return weights


def with_lora(comfyui, nodes, after, name="style.safetensors", strength=1):
    """For a Wan of width 256."""
    if not (comfyui.base / "models" / "loras" / name).exists():
        down, up = torch.randn(2, 4, 256, generator=torch.Generator().manual_seed(2)) / 8
        key = "diffusion_model.blocks.0.self_attn.v.lora_{}.weight"
        store(comfyui, name, {key.format("down"): down.clone(), key.format("up"): up.T.contiguous()}, "loras")
    return insert(nodes, after, "LoraLoaderModelOnly", lora_name=name, strength_model=strength)


def ui_form(name):
    return json.loads((ROOT / "workflows" / f"{name}.json").read_text("utf-8"))


def api_form(name):
    return ui_form(f"api/{name}")


def add_empty_models(base, workflows=ROOT / "workflows"):
    """A file for every name in these workflows."""
    for node in (node for path in workflows.glob("api/*.json") for node in json.loads(path.read_bytes()).values()):
        for name in node["inputs"].keys() & MODEL_FOLDERS.keys():
            (folder := base / "models" / MODEL_FOLDERS[name]).mkdir(parents=True, exist_ok=True)
            (folder / node["inputs"][name]).touch()
    (base / "input").mkdir(exist_ok=True)
    Image.new("RGB", (64, 64)).save(base / "input" / "example.png")
