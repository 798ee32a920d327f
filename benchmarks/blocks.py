"""One transformer block of H3, LTX-2 and Wan 14B at full width, with and without the patch: what a step gains.

The blocks are ComfyUI's own, with random weights in bf16. Every sparse call sorts its tokens anew.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention_patch.kernels.testing import timing
from attention_patch.nodes.hook.hooked_pass import HookedPass
from attention_patch.nodes.hook.override import Override
from attention_patch.nodes.models.layouts import Layout
from attention_patch.nodes.models.locator import Locator
from attention_patch.runtime.model_pass import current
from attention_patch.runtime.settings import Settings
from tools.comfyui.pinned import find_comfyui
from tools.comfyui.wan import NO_BOUND

from .device import ROUND_MS, ROUNDS, describe, find_device

HEAD_DIM = 128
DTYPE = torch.bfloat16
PATCHES = {
    "sage2": Settings("sage2"),
    "sla 0.8": Settings("sla", 0.8, max_error=0),
    "sla 0.9": Settings("sla", 0.9, max_error=0),
}
MAX_DIFFERENCE = 0.1
"""From stock, relative to what the block adds to its input. Without self-attention it would be over 0.3."""
TINY_HEADS, TINY_TOKENS = 1, 2048


class Block(NamedTuple):
    x: Tensor
    layout: Layout
    forward: Callable[..., Tensor]
    """Takes `transformer_options`, and leaves `x` as it was."""


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE)


def rotations(tokens: int, heads: int, pairs: int) -> Tensor:
    """RoPE's table, with random angles."""
    angles = torch.rand(1, tokens, heads, pairs) * 2 * torch.pi
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))


def with_random_weights(block: Module) -> Module:
    for name, weight in block.requires_grad_(False).named_parameters():
        if weight.ndim == 1:
            weight.fill_(name.endswith("weight"))
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    return block


def h3(heads: int, tokens: int, layers: dict[str, Any]) -> Block:
    from comfy.ldm.minimax.model import DiTBlock

    width, time_width, text_and_audio = 96 * heads, 48 * heads, 862
    block = with_random_weights(DiTBlock(width, heads, HEAD_DIM, 256 * heads, time_width, 1e-5, 1e-5, **layers))
    x = normal(tokens, width)
    segments = [(0, text_and_audio, 1), (text_and_audio, tokens, 0)]
    inputs = normal(1, time_width), segments, rotations(tokens, 1, 48).to(DTYPE)
    layout = Layout(tokens - text_and_audio, before=text_and_audio)
    return Block(x, layout, lambda **options: block(x.clone(), *inputs, **options))


def ltx(heads: int, tokens: int, layers: dict[str, Any]) -> Block:
    from comfy.ldm.lightricks.av_model import BasicAVTransformerBlock

    width, audio_width, text, audio_tokens = HEAD_DIM * heads, 64 * heads, 1024, 126
    sizes = width, audio_width, heads, heads, HEAD_DIM, 64, width, audio_width
    block = with_random_weights(BasicAVTransformerBlock(*sizes, **layers))
    x, audio = normal(1, tokens, width), normal(1, audio_tokens, audio_width)
    inputs: dict[str, Any] = {}
    for stream, (_, length, channels) in (("v", x.shape), ("a", audio.shape)):
        inputs |= {
            f"{stream}_context": normal(1, text, channels),
            f"{stream}_timestep": normal(1, 1, 6 * channels),
            f"{stream}_cross_scale_shift_timestep": normal(1, 1, 4 * channels),
            f"{stream}_cross_gate_timestep": normal(1, 1, channels),
            f"{stream}_pe": (rotations(length, heads, channels // heads // 2).to(DTYPE), True),
            f"{stream}_cross_pe": (rotations(length, heads, 32).to(DTYPE), True),
        }
    layout = Layout(tokens, other_lengths=frozenset([text, audio_tokens]))
    return Block(x, layout, lambda **options: block((x.clone(), audio.clone()), **inputs, **options)[0])


def wan(heads: int, tokens: int, layers: dict[str, Any]) -> Block:
    from comfy.ldm.wan.model import WanAttentionBlock

    width, text = HEAD_DIM * heads, 512
    sizes = width, width * 27 // 10, heads
    block = WanAttentionBlock("t2v_cross_attn", *sizes, cross_attn_norm=True, operation_settings=layers)
    x = normal(1, tokens, width)
    inputs = normal(1, 6, width), rotations(tokens, 1, HEAD_DIM // 2), normal(1, text, width)
    layout = Layout(tokens, other_lengths=frozenset([text]))
    return Block(x, layout, functools.partial(with_random_weights(block), x, *inputs))


MODELS = {"MiniMax H3": (h3, 56, 15_847), "LTX-2": (ltx, 32, 14_080), "Wan 14B": (wan, 40, 32_760)}
"""With their heads and tokens."""


def comfyui_layers(device: torch.device) -> dict[str, Any]:
    """Imports ComfyUI, and returns the arguments with which it makes a model's layers."""
    sys.path.insert(0, str(find_comfyui()))
    from comfy.cli_args import args

    args.cpu = device.type == "cpu"
    args.use_pytorch_cross_attention = True
    import comfy.ops

    # ComfyUI prefers FlashAttention-2, which is slower on an H100 and would flatter the patch.
    if device.type == "cuda":
        comfy.ops.scaled_dot_product_attention = cudnn
    return {"operations": comfy.ops.disable_weight_init, "dtype": DTYPE, "device": device}


def cudnn(*arguments: Any, **keywords: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(*arguments, **keywords)


def patched(block: Block, override: Override) -> Tensor:
    current.model_pass = HookedPass(override, override.run.step(), {}, Locator(block.layout, blocks=1))
    return block.forward(transformer_options={override.slot: override})


def measure(block: Block, device: torch.device) -> str:
    calls = {"stock": functools.partial(block.forward, transformer_options={})}
    stock = calls["stock"]().float()
    for name, settings in PATCHES.items():
        override = Override(settings, SimpleNamespace(percent_to_sigma=float), device)
        calls[name] = functools.partial(patched, block, override)
        difference = float((calls[name]() - stock).norm() / (stock - block.x).norm())
        if not difference <= MAX_DIFFERENCE:
            raise SystemExit(f"{name} is wrong: the block's output differs from stock's by {difference:.3f}")
        if not any(kernel.startswith(f"{settings.mode} on ") for kernel, _ in override.run.stats.calls):
            raise SystemExit(f"{name} did not run on its kernel: {list(override.run.stats.calls)}")
    rounds = timing.interleave(dict(calls), ROUNDS if device.type == "cuda" else 1, ROUND_MS)
    stock_ms, *others = map(statistics.median, rounds.values())
    return f"{stock_ms:9.2f}" + "".join(f"{ms:9.2f}{stock_ms / ms:6.2f}x" for ms in others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="one head and few tokens, to try it without a card")
    arguments = parser.parse_args()
    device = find_device()
    layers = comfyui_layers(device)
    print("{card}, torch {torch}. Milliseconds for one block, and its speed against stock.".format(**describe(device)))
    print(NO_BOUND)
    stock = "cuDNN" if device.type == "cuda" else "torch"
    print(f"{'':12}{'heads':>6}{'tokens':>8}{stock:>9}" + "".join(f"{name:>16}" for name in PATCHES))
    torch.manual_seed(0)
    with torch.inference_mode():
        for name, (make, *size) in MODELS.items():
            heads, tokens = (TINY_HEADS, TINY_TOKENS) if arguments.tiny else size
            with device:
                block = make(heads, tokens, layers)
            print(f"{name:12}{heads:6}{tokens:8,}{measure(block, device)}", flush=True)


if __name__ == "__main__":
    main()
