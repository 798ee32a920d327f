"""Error against fp64 on real activations: those of facebook/dinov2-small on one photograph, at 8,101 tokens.

`record` needs transformers and no GPU. `measure` includes the peers that can be imported.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from attention_patch import attention, last_run
from attention_patch.cli.bench.cases import recorded_case
from attention_patch.cli.bench.contenders import MODES, contenders
from attention_patch.kernels.testing import fp64
from tools.checkout import ROOT

LAYERS, HEADS, PIXELS = (1, 4, 7, 10), [0, 2, 4], 1260


def record(photograph: Path, recording: Path) -> None:
    # transformers would mistake the checkout's `kernels` folder for a package of that name.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != ROOT]
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa")
    image = Image.open(photograph).convert("RGB").resize((PIXELS, PIXELS))
    pixels = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
    calls: list[tuple[Tensor, ...]] = []

    class Listener(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.nn.functional.scaled_dot_product_attention:
                calls.append(tuple(x[:, HEADS].bfloat16() for x in args[:3]))
            return func(*args, **kwargs or {})

    with torch.no_grad(), Listener():
        model(pixels)
    save_file({name: torch.cat([calls[n][i] for n in LAYERS], 1) for i, name in enumerate("qkv")}, recording)


def measure(recording: Path) -> None:
    tensors = load_file(recording, "cuda" if torch.cuda.is_available() else "cpu")
    found = contenders(recorded_case(recording), tensors["q"].device, list(MODES)[1:], sparsity=0.9, peers=True)
    kernels = {contender.name: contender.attend for contender in found if contender.kind != "torch"}
    kernels["sla, drop and regroup"] = functools.partial(
        attention, mode="sla", sparsity=0.9, skipped="drop", strict=True
    )

    errors: dict[str, list[float]] = {name: [] for name in kernels}
    for q, k, v in zip(*(tensors[name].split(1, 1) for name in "qkv"), strict=True):
        exact = fp64.attention(q, k, v)
        for name, kernel in kernels.items():
            errors[name].append(fp64.error(kernel(q, k, v), exact))
    print(f"{'':30}{'mean':>8}  each head, from early to late layers")
    for name, heads in errors.items():
        print(f"{name:30}{statistics.mean(heads):8.4f} ", *(f"{error:.4f}" for error in heads))
    if run := last_run():
        print(f"\nAt sparsity 0.9, sla computed {run.exact_share:.1%} of the pairs of blocks exactly.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recorder, measurer = commands.add_parser("record"), commands.add_parser("measure")
    recorder.add_argument("photograph", type=Path)
    for command in (recorder, measurer):
        command.add_argument("recording", type=Path, help="a safetensors file")
    arguments = parser.parse_args()
    if arguments.command == "record":
        record(arguments.photograph, arguments.recording)
    else:
        measure(arguments.recording)


if __name__ == "__main__":
    main()
