"""What the tests that post workflows to a real ComfyUI share."""

import contextlib
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

import torch
from support import HAS_HOPPER

from attention_patch.cli.install import install
from tools import wan
from tools.server import ComfyUI

BACKEND = "wgmma" if HAS_HOPPER else "reference"


class Witnessed(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    mask: torch.Tensor | None


@contextlib.contextmanager
def serve(base, size, backend=BACKEND, **options):
    wan.furnish(base, size)
    install(base)
    (base / "output").mkdir()
    shutil.copy(Path(__file__).with_name("nodes_for_tests.py"), base / "custom_nodes")
    with ComfyUI(base, backend, **options) as server:
        yield server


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
    return comfyui.get("/attention_patch/status")[what][node]
