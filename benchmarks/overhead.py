"""The host's time for a repeated call from the node, beside the same call of `attention()`. It needs no ComfyUI.

The calls are so small that the card keeps up with the host, and the clock stops before the card is waited for.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from attention_patch import attention, last_run
from attention_patch.kernels import dispatch
from attention_patch.kernels.call.spec import Inputs
from attention_patch.kernels.planner.machine import BACKEND_VARIABLE
from attention_patch.nodes.hook.hooked_pass import HookedPass
from attention_patch.nodes.hook.override import Override
from attention_patch.nodes.models.layouts import Layout
from attention_patch.nodes.models.locator import Locator
from attention_patch.runtime.model_pass import current
from attention_patch.runtime.settings import Settings

BUDGET_MICROSECONDS = 30
HEADS, HEAD_DIM, VIDEO, TEXT, BLOCKS = 2, 128, 896, 128, 30
SPARSITY = 0.8
MODES = ("dense", "sage2", "sla")
CALLS_IN_A_ROUND = 60
"""Few enough that their launches never fill the card's queue, which would make the host wait."""

Call = Callable[[], object]


class Container(NamedTuple):
    """As ComfyUI's, but it can be used again."""

    tensor: Tensor

    def peek(self) -> Tensor:
        return self.tensor

    def take(self) -> Tensor:
        return self.tensor


def declined(*_: Any, **__: Any) -> Tensor:
    raise SystemExit("The node handed a call back to the host, so it is not timed.")


def calls_for(override: Override, device: torch.device) -> dict[str, Call]:
    """Each is given the same memory, with heads after tokens, as most models have it."""
    flat = [torch.randn(1, TEXT + VIDEO, HEADS * HEAD_DIM, device=device, dtype=torch.bfloat16) for _ in range(3)]
    q, k, v = (x.unflatten(2, (HEADS, HEAD_DIM)) for x in flat)
    mode = override.settings.mode
    keep = ((0, TEXT),) if mode == "sla" else ()
    options = {"sigmas": torch.tensor([0.5], device=device), "block_index": 3}
    keywords: dict[str, Any] = {"heads": HEADS, "transformer_options": options, "_inside_attn_wrapper": True}
    return {
        "library": functools.partial(
            attention, q, k, v, mode=mode, layout="NHD", sparsity=SPARSITY, keep=keep, strict=True
        ),
        "node": functools.partial(override.__call__, declined, *flat, **keywords),
        "containers": functools.partial(override.container_function, *map(Container, flat), **keywords),
    }


def microseconds(call: Call, device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS_IN_A_ROUND):
        call()
    return (time.perf_counter() - started) * 1e6 / CALLS_IN_A_ROUND


def measure(mode: str, device: torch.device, rounds: int) -> float:
    """Prints a row, and returns the most that the node adds."""
    sigmas = SimpleNamespace(percent_to_sigma=lambda percent: 1 - percent)
    settings = Settings(mode, SPARSITY, strict=True, max_error=0, dense_blocks=((0, 0),))
    override = Override(settings, sigmas, device)
    locator = Locator(Layout(VIDEO, before=TEXT), BLOCKS, TEXT)
    current.model_pass = HookedPass(override, override.run.step(0.5), {}, locator)
    calls = calls_for(override, device)
    # The first round compiles, and is left out.
    times = [[microseconds(call, device) for call in calls.values()] for _ in range(1 + rounds)][1:]
    run = last_run()
    if run is None or list(override.run.stats.calls) != [(run.kernel, None)]:
        raise SystemExit(f"{mode} is not timed: the library ran {run}, and the node {list(override.run.stats.calls)}")
    library = statistics.median(row[0] for row in times)
    node, containers = (statistics.median(row[column] - row[0] for row in times) for column in (1, 2))
    print(f"{run.kernel:22}{library:9.1f}{node:+9.1f}{containers:+12.1f}", flush=True)
    return max(node, containers)


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Each kernel runs once, and from then on gives that result."""
    run = dispatch.Kernel.run
    results: dict[dispatch.Kernel, dispatch.Result] = {}

    def run_once(kernel: dispatch.Kernel, inputs: Inputs) -> dispatch.Result:
        if kernel not in results:
            results[kernel] = run(kernel, inputs)
        return results[kernel]

    with (
        mock.patch.dict(os.environ, {BACKEND_VARIABLE: "reference"}),
        mock.patch.object(dispatch.Kernel, "run", run_once),
        mock.patch.object(dispatch, "prepare", dispatch.attempt),
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help=f"of {CALLS_IN_A_ROUND} calls each")
    parser.add_argument("--no-kernels", action="store_true", help="on the CPU, with no kernel and no CUDA event")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not arguments.no_kernels and not torch.cuda.is_available():
        raise SystemExit("The benchmark needs a GPU, and torch found none. --no-kernels needs none.")
    device = torch.device("cpu" if arguments.no_kernels else "cuda")
    name = "No kernels" if arguments.no_kernels else torch.cuda.get_device_name()
    print(f"{name}, torch {torch.__version__}. Microseconds of the host's time for a call, with max_error off.")
    print(f"{'':22}{'library':>9}{'node':>9}{'containers':>12}")
    with torch.inference_mode(), without_kernels() if arguments.no_kernels else contextlib.nullcontext():
        most = max(measure(mode, device, arguments.rounds) for mode in MODES)
    print(f"The node adds up to {most:.1f}, against a budget of {BUDGET_MICROSECONDS}.")


if __name__ == "__main__":
    main()
