"""Wan 2.1's transformer at a size that trains in minutes, with the same parameter names."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention

FILE = Path(__file__).with_name("moving_shapes.safetensors")
"""The demo's model, which takes no prompt."""
TEXTURES_FILE = FILE.with_name("textures.safetensors")
"""The second model, which takes one, and so can run with CFG."""
WIDTH, HEAD_DIM, HIDDEN, BLOCKS, TEXT_WIDTH = 256, 128, 512, 4, 8
ROTATED_PAIRS = (22, 21, 21)
"""Of a head's channels, for time, height and width."""
EPSILON = 1e-6


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return layer_norm(x, [WIDTH], eps=EPSILON) * (1 + scale) + shift


def _frequencies(count: int, device: torch.device) -> Tensor:
    return 10000 ** -(torch.arange(count, device=device) / count)


class SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(WIDTH, EPSILON) for _ in range(2))
        self.attn_op = nn.ModuleDict()
        """Where an SLA checkpoint has its `local_attn`."""
        # A bias that q and k share in their fast-turning channels starts attention off as local, which saves steps.
        fast = torch.cat([torch.arange(pairs) < 7 for pairs in ROTATED_PAIRS]).repeat_interleave(2)
        self.q.bias.data, self.k.bias.data = (fast.float().repeat(WIDTH // HEAD_DIM) for _ in range(2))

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        def rotated(y: Tensor) -> Tensor:
            even, odd = y.unflatten(2, (-1, HEAD_DIM // 2, 2)).unbind(4)
            cos, sin = angles.cos(), angles.sin()
            return torch.stack([even * cos - odd * sin, even * sin + odd * cos], 4).flatten(3)

        v = self.v(x).unflatten(2, (-1, HEAD_DIM))
        q, k = rotated(self.norm_q(self.q(x).float())), rotated(self.norm_k(self.k(x).float()))
        attend: Callable[..., Tensor] = self.attn_op["local_attn"] if self.attn_op else scaled_dot_product_attention
        return self.o(attend(*(y.to(v.dtype).transpose(1, 2) for y in (q, k, v))).transpose(1, 2).flatten(2))


class CrossAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(WIDTH, EPSILON) for _ in range(2))

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        q, k, v = self.norm_q(self.q(x).float()), self.norm_k(self.k(text).float()), self.v(text)
        heads = (y.to(v.dtype).unflatten(2, (-1, HEAD_DIM)).transpose(1, 2) for y in (q, k, v))
        return self.o(scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, takes_prompt: bool) -> None:
        super().__init__()
        self.self_attn = SelfAttention()
        if takes_prompt:
            self.cross_attn, self.norm3 = CrossAttention(), nn.LayerNorm(WIDTH, EPSILON)
        self.ffn = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU("tanh"), nn.Linear(HIDDEN, WIDTH))
        self.modulation = nn.Parameter(torch.tensor([0, 0, 0.3] * 2).view(1, 6, 1).repeat(1, 1, WIDTH))

    def forward(self, x: Tensor, time: Tensor, angles: Tensor, text: Tensor | None) -> Tensor:
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.modulation + time).split(1, 1)
        x = x + gate * self.self_attn(_modulated(x, shift, scale), angles)
        if text is not None:
            x = x + self.cross_attn(self.norm3(x), text)
        return x + ffn_gate * self.ffn(_modulated(x, ffn_shift, ffn_scale))


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(WIDTH, 64)
        self.modulation = nn.Parameter(torch.zeros(1, 2, WIDTH))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.head(_modulated(x, *(self.modulation + time[:, None]).split(1, 1)))


class SmallWan(nn.Module):
    def __init__(self, takes_prompt: bool = False) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv3d(16, WIDTH, (1, 2, 2), (1, 2, 2))
        self.time_embedding = nn.Sequential(nn.Linear(256, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))
        self.blocks = nn.ModuleList(Block(takes_prompt) for _ in range(BLOCKS))
        self.head = Head()
        if takes_prompt:
            self.text_embedding = nn.Sequential(nn.Linear(TEXT_WIDTH, WIDTH), nn.GELU("tanh"), nn.Linear(WIDTH, WIDTH))

    def forward(self, latent: Tensor, sigma: Tensor, prompt: Tensor | None = None) -> Tensor:
        """The velocity: noise minus picture."""
        patches = latent.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).permute(0, 2, 3, 5, 1, 4, 6).flatten(4)
        grid, device = patches.shape[1:4], latent.device
        # The convolution as a product, whose backward pass is far faster.
        x = patches.flatten(1, 3) @ self.patch_embedding.weight.flatten(1).T + self.patch_embedding.bias
        phases = 1000 * sigma[:, None] * _frequencies(128, device)
        time = self.time_embedding(torch.cat([phases.cos(), phases.sin()], 1))
        places = torch.cartesian_prod(*(torch.arange(size, device=device) for size in grid)).split(1, 1)
        angles = torch.cat([at * _frequencies(n, device) for at, n in zip(places, ROTATED_PAIRS, strict=True)], 1)
        modulation = self.time_projection(time).unflatten(1, (6, WIDTH))
        text = None if prompt is None else self.text_embedding(prompt)
        for block in self.blocks:
            x = block(x, modulation, angles[:, None], text)
        return self.head(x, time).view(-1, *grid, 2, 2, 16).permute(0, 6, 1, 2, 4, 3, 5).reshape(latent.shape)

    def save(self, path: Path) -> None:
        """As a checkpoint that ComfyUI loads. Without a prompt, its cross-attention is all zeros."""
        shapes: dict[str, tuple[int, ...]] = {
            "text_embedding.0": (WIDTH, TEXT_WIDTH),
            "text_embedding.2": (WIDTH, WIDTH),
        }
        weights: dict[str, Tensor] = {}
        for block in (f"blocks.{index}" for index in range(BLOCKS)):
            shapes |= {f"{block}.cross_attn.{name}": (WIDTH, WIDTH) for name in "qkvo"} | {f"{block}.norm3": (WIDTH,)}
            weights |= {f"{block}.cross_attn.norm_{name}.weight": torch.ones(WIDTH) for name in "qk"}
        for name, shape in shapes.items():
            weights |= {f"{name}.weight": torch.zeros(shape), f"{name}.bias": torch.zeros(WIDTH)}
        weights |= self.state_dict()
        metadata = {"config": json.dumps({"transformer": {"text_dim": TEXT_WIDTH}})}
        save_file({name: x.half().cpu().contiguous() for name, x in weights.items()}, path, metadata)

    @classmethod
    def load(cls, path: Path) -> SmallWan:
        weights = load_file(path)
        model = cls(takes_prompt=bool(weights["text_embedding.0.weight"].any()))
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
        return model
