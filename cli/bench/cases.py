"""The shapes that can be timed, and their inputs."""

from __future__ import annotations

import random
import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    heads: int
    queries: int
    head_dim: int
    keys: int
    dtype: str = "bf16"
    layout: str = "NHD"
    causal: bool = False
    lengths: tuple[int, ...] = ()
    """Of sequences that lie end to end, if they differ."""
    inputs: str = "normal"
    """Or `uniform`, or the path of a recording."""

    @property
    def title(self) -> str:
        tokens = f"{self.queries}" if self.queries == self.keys else f"{self.queries} x {self.keys}"
        shape = f"{self.batch}, {self.heads}, {tokens}, {self.head_dim}"
        if self.lengths:
            shape = f"{len(self.lengths)} sequences of {min(self.lengths)} to {max(self.lengths)}, {self.heads} heads"
        return f"{self.name}: {shape}; {self.dtype}, {self.layout}, {Path(self.inputs).name}{', causal' * self.causal}"

    @property
    def operations(self) -> float:
        """Of exact attention, which is what a sparse kernel is credited with too."""
        scores: float = sum(n * n for n in self.lengths) or self.batch * self.queries * self.keys
        if self.causal:
            pairs = [(n, n) for n in self.lengths] or [(self.queries, self.keys)] * self.batch
            scores = sum(min(q, k) * (q - (min(q, k) - 1) / 2) for q, k in pairs)
        return 4 * scores * self.heads * self.head_dim

    def make(self, device: torch.device) -> list[Tensor]:
        """q, k and v as (batch, heads, tokens, head_dim) views, the same each time."""
        generator, dtype = torch.Generator(device).manual_seed(0), DTYPES[self.dtype]
        recorded = None if self.inputs in ("normal", "uniform") else _read_recording(Path(self.inputs))
        tensors = []
        for index, tokens in enumerate((self.queries, self.keys, self.keys)):
            middle = (tokens, self.heads) if self.layout == "NHD" else (self.heads, tokens)
            x = torch.empty(self.batch, *middle, self.head_dim, dtype=dtype, device=device)
            if not recorded:
                x.normal_(generator=generator) if self.inputs == "normal" else x.uniform_(-1, 1, generator=generator)
            tensors.append(x.transpose(1, 2) if self.layout == "NHD" else x)
            if recorded:
                tensors[-1].copy_(recorded[index])
        return tensors


def _case(name: str, batch: int, heads: int, tokens: int, head_dim: int, keys: int | None = None) -> Case:
    return Case(name, batch, heads, tokens, head_dim, keys or tokens)


def _mixed_lengths(name: str, heads: int) -> Case:
    pick = random.Random(0)
    lengths = (256, 8192, *(pick.randint(256, 8192) for _ in range(30)))
    return replace(_case(name, 1, heads, sum(lengths), 128), lengths=lengths)


PRESETS = {
    case.name: case
    for case in (
        _case("wan-720p", 1, 40, 75600, 128),
        _case("wan-480p", 1, 12, 32760, 128),
        _case("h3", 1, 56, 15847, 128),
        _case("ltx-2", 1, 32, 14080, 128),
        _case("cogvideox", 2, 30, 17776, 64),
        _case("8k", 2, 24, 8192, 128),
        _case("4k", 2, 4, 4096, 128),
        _case("batch-1024", 8, 28, 1024, 128),
        _case("batch-384", 8, 28, 384, 128),
        _case("wan-cross", 1, 40, 75600, 128, keys=512),
        replace(_case("causal", 1, 12, 32760, 128), causal=True),
        _mixed_lengths("varlen", 16),
        _case("long", 1, 12, 327600, 128),
        replace(_case("a100-report", 2, 24, 8192, 128), dtype="fp16", layout="HND"),
        replace(_case("l20-report", 8, 28, 384, 128), dtype="fp16", layout="HND"),
    )
}
SUITES = {
    "headline": [PRESETS[name] for name in ("wan-480p", "wan-720p")],
    "models": [PRESETS[name] for name in ("h3", "ltx-2", "cogvideox", "8k")],
    "small": [PRESETS[name] for name in ("4k", "wan-cross")],
    "batch": [PRESETS[name] for name in ("batch-1024", "batch-384")],
    "reports": [PRESETS[name] for name in ("a100-report", "l20-report")],
    "crossover": [
        *(_case("crossover", 1, 12, 32760, 128, keys) for keys in (512, 1024, 2048)),
        *(_case("crossover", 1, heads, n, dim) for dim in (64, 128) for heads in (8, 24) for n in (2048, 4096, 8192)),
        *(_case("crossover", 8, 28, n, dim) for dim in (64, 128) for n in (1024, 2048)),
        _case("crossover", 1, 24, 512, 128, 32760),
        _case("crossover", 1, 2, 1024, 128, 131072),
    ],
} | {name: [case] for name, case in PRESETS.items()}


def parse_shape(text: str) -> Case:
    plain = unicodedata.normalize("NFKC", text).strip(" ()[]")
    number, comma = r"([1-9]\d*)", r"(?:\s*[,;]\s*|\s+)"
    if not (
        match := re.fullmatch(rf"{number}{comma}{number}{comma}{number}(?:\s*[x:]\s*{number})?{comma}{number}", plain)
    ):
        raise ValueError(f"--shape {text}: write BATCH,HEADS,TOKENS,HEAD_DIM, with QUERIESxKEYS where they differ")
    batch, heads, queries, keys, head_dim = map(int, match.groups(match[3]))
    return _case("custom", batch, heads, queries, head_dim, keys)


def recorded_case(path: Path) -> Case:
    q, k, _ = _read_recording(path)
    batch, heads, queries, head_dim = q.shape
    case = _case("recorded", batch, heads, queries, head_dim, k.shape[2])
    return replace(case, inputs=str(path), dtype="fp16" if q.dtype == torch.float16 else "bf16")


def _read_recording(path: Path) -> list[Tensor]:
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"--inputs {path}: it is neither normal, uniform nor a safetensors file ({error})") from None
    if missing := [name for name in "qkv" if name not in stored or stored[name].ndim != 4]:
        raise ValueError(f"--inputs {path}: it needs a tensor {missing[0]} of (batch, heads, tokens, head_dim)")
    q, k, v = (stored[name] for name in "qkv")
    if k.shape != v.shape or q.shape[:2] != k.shape[:2] or q.shape[3] != k.shape[3]:
        raise ValueError(f"--inputs {path}: q, k and v may differ only in q's tokens")
    return [q, k, v]
