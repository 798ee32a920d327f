"""Error against fp64 on real activations: those of DINOv2 on a photograph, or of V-JEPA 2 on a clip.

`record` needs transformers and no GPU. `measure` includes the peers that can be imported.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from attention_patch.cli.bench.cases import recorded_case
from attention_patch.cli.bench.contenders import MODES, contenders, ours

from . import recordings
from .head_errors import head_errors, print_errors


@torch.no_grad()
def measure(recording: Path, sparsity: float) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    case = recorded_case(recording)
    modes = [name for name in MODES if name != "auto"]
    found = [x for x in contenders(case, device, modes, sparsity, peers=True) if x.kind != "torch"]
    found.append(ours("sla, drop and regroup", mode="sla", sparsity=sparsity, skipped="drop", strict=True))
    print(f"{case.title}. Sparsity {sparsity}.")
    print_errors(head_errors(found, case.make(device)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recorder = commands.add_parser("record")
    recorder.add_argument("source", type=Path, help="a photograph or a clip")
    recorder.add_argument("recording", type=Path, help="the safetensors file to write")
    recorder.add_argument("--heads", type=int, nargs="+", help="the heads to keep of each recorded layer")
    measurer = commands.add_parser("measure")
    measurer.add_argument("recording", type=Path, help="a safetensors file")
    measurer.add_argument("--sparsity", type=float, default=0.9, help="of the sparse kernels")
    arguments = parser.parse_args()
    if arguments.command == "record":
        recordings.record(arguments.source, arguments.recording, arguments.heads)
    else:
        measure(arguments.recording, arguments.sparsity)


if __name__ == "__main__":
    main()
