"""Records the queries, keys and values of real models, for the benchmarks of error. Needs transformers and no GPU.

A photograph goes through facebook/dinov2-small at 8,101 tokens. A clip goes through facebook/vjepa2-vitl-fpc64-256
as 64 frames of 256 x 512, which are 16,384 tokens.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import save_file
from torch import Tensor

from tools.checkout import ROOT

PHOTO_MODEL = "facebook/dinov2-small"
PHOTO_LAYERS = (1, 4, 7, 10)
PHOTO_HEADS = (0, 2, 4)
PHOTO_PIXELS = 1260

CLIP_MODEL = "facebook/vjepa2-vitl-fpc64-256"
CLIP_LAYERS = (1, 4, 7, 10, 13, 16, 19, 22)
CLIP_HEADS = (0,)
CLIP_FRAMES, CLIP_HEIGHT, CLIP_WIDTH = 64, 256, 512
CLIP_SUFFIXES = (".mp4", ".mkv", ".mov", ".webm", ".avi")

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])


def record(source: Path, recording: Path, heads: Sequence[int] | None = None) -> None:
    # transformers would mistake the checkout's `kernels` folder for a package of that name.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != ROOT]
    if source.suffix.lower() in CLIP_SUFFIXES:
        calls = _attention_calls(lambda: _run_on_clip(source), heads or CLIP_HEADS)
        layers: Sequence[int] = CLIP_LAYERS
    else:
        calls = _attention_calls(lambda: _run_on_photograph(source), heads or PHOTO_HEADS)
        layers = PHOTO_LAYERS
    save_file({name: torch.cat([calls[n][i] for n in layers], 1) for i, name in enumerate("qkv")}, recording)


def _attention_calls(run_model: Callable[[], None], heads: Sequence[int]) -> list[list[Tensor]]:
    calls = []

    class Listener(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.nn.functional.scaled_dot_product_attention:
                calls.append([x[:, list(heads)].bfloat16() for x in args[:3]])
            return func(*args, **kwargs or {})

    with torch.no_grad(), Listener():
        run_model()
    return calls


def _normalised(pixels: numpy.typing.NDArray[numpy.uint8]) -> Tensor:
    """From bytes with channels last to what both models take."""
    return ((torch.tensor(pixels) / 255 - IMAGENET_MEAN) / IMAGENET_STD).movedim(-1, -3)[None]


def _run_on_photograph(path: Path) -> None:
    from PIL import Image
    from transformers import AutoModel

    image = Image.open(path).convert("RGB").resize((PHOTO_PIXELS, PHOTO_PIXELS))
    model = AutoModel.from_pretrained(PHOTO_MODEL, attn_implementation="sdpa")
    model(_normalised(numpy.array(image)))


def _run_on_clip(path: Path) -> None:
    import av
    from transformers import AutoModel

    with av.open(path) as clip:
        decoded = itertools.islice(clip.decode(video=0), CLIP_FRAMES)
        frames = [frame.to_ndarray(width=CLIP_WIDTH, height=CLIP_HEIGHT, format="rgb24") for frame in decoded]
    if len(frames) < CLIP_FRAMES:
        raise SystemExit(f"{path} has {len(frames)} frames, and the recording needs {CLIP_FRAMES}.")
    # In fp32, because a processor without bf16 instructions takes far longer in that type.
    model = AutoModel.from_pretrained(CLIP_MODEL, attn_implementation="sdpa", dtype=torch.float32)
    model.get_vision_features(_normalised(numpy.stack(frames)))
