"""A Wan model with random weights, and the pack's own workflow adapted to sample it."""

from __future__ import annotations

import json
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from ..checkout import ROOT
from .server import ComfyUI

MODEL_FILE = "random_wan.safetensors"
NO_BOUND = "max_error is off: the weights are random, so with a bound sla might skip less."
LOADER, PATCH, SHIFT, POSITIVE, NEGATIVE, LATENT, SAMPLER = "1", "2", "3", "5", "6", "7", "8"


@dataclass(frozen=True)
class Size:
    dim: int
    ffn: int
    layers: int


@dataclass(frozen=True)
class Video:
    width: int
    height: int
    frames: int
    steps: int

    @property
    def tokens(self) -> int:
        return self.width // 16 * (self.height // 16) * ((self.frames - 1) // 4 + 1)


@dataclass(frozen=True)
class Sample:
    latent: Tensor
    step_ends: list[float]
    ran: list[dict[str, Any]]
    """The patch node's rows from the status route."""
    start: float
    """Of the first step."""

    @property
    def kernels(self) -> set[str]:
        return {row["kernel"] for row in self.ran}

    @property
    def seconds_per_step(self) -> float:
        """Over every step, because the first is sla's slowest. An earlier run should have compiled the kernels."""
        return (self.step_ends[-1] - self.start) / len(self.step_ends)


def random_weights(size: Size) -> dict[str, Tensor]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator, dim = torch.Generator(device).manual_seed(0), size.dim
    weights: dict[str, Tensor] = {}

    def normal(name: str, shape: tuple[int, ...], inputs: int) -> None:
        weights[name] = (torch.randn(shape, generator=generator, device=device) * inputs**-0.5).half().cpu()

    def linear(name: str, outputs: int, *inputs: int) -> None:
        normal(f"{name}.weight", (outputs, *inputs), torch.Size(inputs).numel())
        weights[f"{name}.bias"] = torch.zeros(outputs).half()

    linear("patch_embedding", dim, 16, 1, 2, 2)
    for name, inputs in (("text_embedding", 4096), ("time_embedding", 256)):
        linear(f"{name}.0", dim, inputs)
        linear(f"{name}.2", dim, dim)
    linear("time_projection.1", 6 * dim, dim)
    for block in (f"blocks.{index}" for index in range(size.layers)):
        for attention in (f"{block}.self_attn", f"{block}.cross_attn"):
            for name in "qkvo":
                linear(f"{attention}.{name}", dim, dim)
            weights |= {f"{attention}.norm_{name}.weight": torch.ones(dim).half() for name in "qk"}
        weights |= {f"{block}.norm3.weight": torch.ones(dim).half(), f"{block}.norm3.bias": torch.zeros(dim).half()}
        linear(f"{block}.ffn.0", size.ffn, dim)
        linear(f"{block}.ffn.2", dim, size.ffn)
        normal(f"{block}.modulation", (1, 6, dim), dim)
    linear("head.head", 64, dim)
    normal("head.modulation", (1, 2, dim), dim)
    return weights


def install_test_model(base: Path, size: Size | None = None) -> None:
    """Puts the stand-in nodes, and a model of this size, into a ComfyUI's base folder."""
    (models := base / "models" / "diffusion_models").mkdir(parents=True, exist_ok=True)
    if size:
        save_file(random_weights(size), models / MODEL_FILE)
    (base / "custom_nodes").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("stand_in_nodes.py"), base / "custom_nodes")


def workflow(video: Video, **patch: Any) -> dict[str, Any]:
    """The shipped workflow without CFG, ending at the latent.

    Its patch has a new node's defaults for what `patch` leaves out, but no `max_error`, under which random weights
    might skip less. With no `patch` inputs, there is no such node.
    """
    shipped = json.loads((ROOT / "workflows" / "api" / "wan21_text_to_video.json").read_text("utf-8"))
    nodes = {node: shipped[node] for node in (LOADER, PATCH, SHIFT, LATENT, SAMPLER)}
    nodes[LOADER]["inputs"]["unet_name"] = MODEL_FILE
    nodes[PATCH]["inputs"] |= {"max_error": 0.0} | patch
    if not patch:
        nodes[SHIFT]["inputs"]["model"] = nodes.pop(PATCH)["inputs"]["model"]
    nodes[LATENT]["inputs"] |= {"width": video.width, "height": video.height, "length": video.frames}
    nodes[SAMPLER]["inputs"] |= {"model": ["timer", 0], "steps": video.steps, "cfg": 1.0, "sampler_name": "euler"}
    return nodes | {
        POSITIVE: {"class_type": "RandomConditioning", "inputs": {"seed": 1}},
        NEGATIVE: {"class_type": "RandomConditioning", "inputs": {"seed": 2}},
        "timer": {"class_type": "TimeSteps", "inputs": {"model": [SHIFT, 0], "run": uuid.uuid4().hex}},
        "times": {"class_type": "StepEnds", "inputs": {"samples": [SAMPLER, 0]}},
        "save": {"class_type": "SaveLatent", "inputs": {"samples": [SAMPLER, 0], "filename_prefix": "wan"}},
    }


def saved_latent(comfyui: ComfyUI, outputs: dict[str, Any]) -> Tensor:
    return load((comfyui.base / "output" / outputs["save"]["latents"][0]["filename"]).read_bytes())["latent_tensor"]


def sample(comfyui: ComfyUI, nodes: dict[str, Any]) -> Sample:
    outputs = comfyui.run(nodes)
    ran = comfyui.ask("/attention_patch/status")["nodes"][PATCH] if PATCH in nodes else []
    return Sample(saved_latent(comfyui, outputs), outputs["times"]["seconds"], ran, *outputs["times"]["start"])
