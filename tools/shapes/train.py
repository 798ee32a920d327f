"""Trains a small model by flow matching or, with --sla, fine-tunes the demo's to SLA through our own backward pass."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention_patch import SparseLinearAttention

from . import scenes, textures
from .model import FILE, HEAD_DIM, TEXT_WIDTH, SelfAttention, SmallWan

FRAMES_PER_STEP = 64
SHORT_CLIP = 2
"""Frames. Short clips teach the shapes at a fraction of the cost, and let a CPU run the demo."""
TEXTURE_CLIPS = ((96, 2, 32), (12, 4, 64), (1, scenes.FRAMES, scenes.PIXELS))
"""Videos of each prompt, frames and pixels. The smallest let a CPU sample the second model in a second."""


def noisy_batch(frames: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    return with_noise(scenes.draw(FRAMES_PER_STEP // frames, frames, generator), generator)


def with_noise(pictures: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Noisy latents, their sigmas, and their velocities."""
    clean = scenes.to_latent(pictures)
    noise = torch.randn(clean.shape, generator=generator, device=clean.device)
    # A shape covers thousands of values, so it only fades out of sight at a sigma very near 1.
    sigma = (1.6 + 1.7 * torch.randn(len(clean), generator=generator, device=clean.device)).sigmoid()
    return clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1)), sigma, noise - clean


def optimise(model: nn.Module, loss_at: Callable[[int], Tensor], steps: int, rate: float) -> None:
    def is_hidden_matrix(name: str, x: Tensor) -> bool:
        return name.startswith("blocks") and x.ndim == 2 and "proj_l" not in name

    groups = [
        [x for name, x in model.named_parameters() if is_hidden_matrix(name, x) == kind] for kind in (True, False)
    ]
    optimisers = [
        torch.optim.Muon(groups[0], rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups[1], rate / 2, (0.9, 0.98), weight_decay=0, fused=True),
    ]
    ramps = [
        torch.optim.lr_scheduler.LambdaLR(x, lambda n: min((n + 1) / 30, 1, 1.6 * (1 - n / steps))) for x in optimisers
    ]
    started, losses = time.monotonic(), []
    for step in range(steps):
        loss = loss_at(step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        for optimiser, ramp in zip(optimisers, ramps, strict=True):
            optimiser.step()
            ramp.step()
        model.zero_grad()
        losses.append(loss.detach())
        if (step + 1) % max(1, steps // 10) == 0:
            print(
                f"step {step + 1}: loss {torch.stack(losses).mean():.5f}, {time.monotonic() - started:.0f} s",
                flush=True,
            )
            losses.clear()


def predict(model: SmallWan, latent: Tensor, sigma: Tensor, prompt: Tensor | None = None) -> Tensor:
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with torch.autocast(latent.device.type, torch.bfloat16), sdpa_kernel(backends, set_priority=True):
        return model(latent, sigma, prompt).float()


def train(steps: int, generator: torch.Generator) -> SmallWan:
    model = SmallWan().to(generator.device)
    for block in model.blocks if generator.device.type == "cuda" else ():
        block.compile(dynamic=False)

    def loss_at(step: int) -> Tensor:
        latent, sigma, velocity = noisy_batch(scenes.FRAMES if step > steps / 2 and step % 4 else SHORT_CLIP, generator)
        return (predict(model, latent, sigma) - velocity).square().mean()

    optimise(model, loss_at, steps, rate=3e-3)
    return model


def train_textures(steps: int, generator: torch.Generator) -> SmallWan:
    device = generator.device
    model = SmallWan(takes_prompt=True).to(device)
    prompts = torch.cat([textures.conditioning(seed, TEXT_WIDTH) for seed in textures.PROMPTS.values()]).to(device)
    no_prompt = textures.conditioning(textures.NO_PROMPT, TEXT_WIDTH).to(device)

    def loss_at(step: int) -> Tensor:
        clip = TEXTURE_CLIPS[step % (3 if step > steps / 2 else 2)]
        pictures = torch.cat([textures.draw(prompt, *clip, generator) for prompt in textures.PROMPTS])
        latent, sigma, velocity = with_noise(pictures, generator)
        is_dropped = torch.rand(len(latent), 1, 1, generator=generator, device=device) < 0.15
        prompt = no_prompt.where(is_dropped, prompts.repeat_interleave(clip[0], 0))
        return (predict(model, latent, sigma, prompt) - velocity).square().mean()

    optimise(model, loss_at, steps, rate=3e-3)
    return model


def fine_tune(teacher_file: Path, steps: int, generator: torch.Generator) -> SmallWan:
    """Teaches SLA, with the blocks and top-k of published checkpoints, to predict what the dense model does."""
    teacher, student = (SmallWan.load(teacher_file) for _ in range(2))
    for attention in [module for module in student.modules() if isinstance(module, SelfAttention)]:
        attention.attn_op["local_attn"] = SparseLinearAttention(HEAD_DIM, 0.1, BLKQ=128, BLKK=64)
    teacher.requires_grad_(False).to(generator.device)

    def loss_at(_: int) -> Tensor:
        latent, sigma, _velocity = noisy_batch(scenes.FRAMES, generator)
        return (predict(student, latent, sigma) - predict(teacher, latent, sigma)).square().mean()

    optimise(student.to(generator.device), loss_at, steps, rate=5e-4)
    return student


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.shapes.train", description=__doc__)
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    parser.add_argument("--sla", nargs="?", const=FILE, type=Path, metavar="DENSE", help="by default, the demo's model")
    parser.add_argument("--textures", action="store_true", help="train the second model, and not the demo's")
    parser.add_argument("--steps", type=int, help="by default 6000, 500 with --sla, or 1000 with --textures")
    arguments = parser.parse_args()
    if not arguments.output.parent.is_dir():
        parser.error(f"{arguments.output.parent} is not a folder")
    torch.manual_seed(0)
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    if arguments.sla:
        fine_tune(arguments.sla, arguments.steps or 500, generator).save(arguments.output)
    elif arguments.textures:
        train_textures(arguments.steps or 1000, generator).save(arguments.output)
    else:
        train(arguments.steps or 6000, generator).save(arguments.output)


if __name__ == "__main__":
    main()
