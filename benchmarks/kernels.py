"""Times whole `attention()` calls, interleaved with cuDNN, after checking each output against fp64."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attention_patch import attention
from attention_patch.kernels.cuda import regroup
from attention_patch.kernels.regroup import SUMMARY_PROBES, Grouping, query_probes
from tools import fp64

from .peers import peers

MAX_ERROR = 0.042
MAX_SUMMARIZE_ERROR = 0.05
SETTINGS: dict[str, dict[str, Any]] = {
    "sage2": {"mode": "sage2"},
    "sage2++": {"mode": "sage2++"},
    "int8": {"mode": "int8"},
    "sla 0.9 drop": {"mode": "sla", "sparsity": 0.9, "skipped": "drop", "regroup": False},
    "sla 0.9 summarize": {"mode": "sla", "sparsity": 0.9, "skipped": "summarize", "regroup": False},
    "sla 0.9 defaults": {"mode": "sla", "sparsity": 0.9, "skipped": "summarize", "regroup": True},
}
Shape = tuple[int, int, int, int, int]
"""batch, heads, queries, keys, head_dim"""
SUITES: dict[str, list[Shape]] = {
    "headline": [(1, 12, 32760, 32760, 128), (1, 40, 75600, 75600, 128)],
    "models": [
        (1, 56, 15847, 15847, 128),
        (1, 32, 14080, 14080, 128),
        (2, 30, 17776, 17776, 64),
        (2, 24, 8192, 8192, 128),
    ],
    "crossover": [
        *((1, 12, 32760, keys, 128) for keys in (512, 1024, 2048)),
        *((1, heads, n, n, dim) for dim in (64, 128) for heads in (8, 24) for n in (2048, 4096, 8192)),
        *((8, 28, n, n, dim) for dim in (64, 128) for n in (1024, 2048)),
        (1, 24, 512, 32760, 128),
        (1, 2, 1024, 131072, 128),
    ],
}


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v)


def milliseconds(call: Callable[[], object], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def interleave(calls: dict[str, Callable[[], object]], rounds: int, round_ms: float) -> dict[str, list[float]]:
    repeats = {name: max(2, int(round_ms / milliseconds(call, 1))) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # The card's clock follows its power draw with a lag, so one kernel's heat would slow the next.
            milliseconds(call, repeats[name])
            times[name].append(milliseconds(call, repeats[name]))
    return times


def with_its_orders(call: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The output and, if the call regrouped, its two orders and the queries that its summaries were fitted to."""
    orders: list[Tensor] = []

    def spy(described: Any, *arguments: Any, group: Callable[..., Grouping] = regroup.group) -> Grouping:
        grouping = group(described, *arguments)
        orders[:] = grouping.query_order, grouping.key_order, query_probes(described)[:, :, :SUMMARY_PROBES]
        return grouping

    with mock.patch.object(regroup, "group", spy):
        return call(), orders


def sampled_error(out: Tensor, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], orders: list[Tensor]) -> float:
    """Over the first and last block of queries, in the first and last head."""
    last_block = (q.shape[2] - 1) // fp64.BLOCK * fp64.BLOCK
    rows, heads = [*range(fp64.BLOCK), *range(last_block, q.shape[2])], [0, -1]
    out, q, k, v = (x[-1:, heads] for x in (out, q, k, v))
    probes = None
    if orders:
        queries, keys, probes = (order[-1:, heads] for order in orders)
        out, q, k, v = map(fp64.rows_in_order, (out, q, k, v), (queries, queries, keys, keys))
    sample = q[:, :, rows], k, v
    if options.get("mode") == "sla":
        exact = fp64.sparse_attention(*sample, options["sparsity"], options["skipped"], probes=probes)
    else:
        exact = fp64.attention(*sample)
    return fp64.error(out[:, :, rows], exact)


def measure(shape: Shape, settings: dict[str, dict[str, Any]], rounds: int, round_ms: float) -> None:
    batch, heads, queries, keys, head_dim = shape
    q, k, v = (
        torch.randn(batch, tokens, heads, head_dim, device="cuda", dtype=torch.bfloat16).transpose(1, 2)
        for tokens in (queries, keys, keys)
    )
    calls: dict[str, Callable[[], Any]] = {"cuDNN": functools.partial(cudnn, q, k, v)}
    calls |= {name: functools.partial(peer, q, k, v) for name, peer in peers().items()}
    for name, options in settings.items():
        calls[name] = functools.partial(attention, q, k, v, strict=True, **options)

    errors, memory = {}, {}
    for name, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        out = call()
        memory[name] = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / q.nbytes
        out, orders = with_its_orders(call)
        errors[name] = sampled_error(out, q, k, v, options := SETTINGS.get(name, {}), orders)
        del out
        if not errors[name] <= (MAX_SUMMARIZE_ERROR if options.get("skipped") == "summarize" else MAX_ERROR):
            raise SystemExit(f"{name} is wrong at {shape}, so it is not timed: its error is {errors[name]}")

    times = interleave(calls, rounds, round_ms)
    print(f"\nbatch {batch}, {heads} heads, {queries} queries, {keys} keys, head_dim {head_dim}")
    print(f"  {'':20}{'ms':>9}{'spread':>8}{'x cuDNN':>9}{'error':>8}{'memory':>8}")
    for name, samples in times.items():
        median = statistics.median(samples)
        spread, speed = (max(samples) - min(samples)) / median, statistics.median(times["cuDNN"]) / median
        print(f"  {name:20}{median:9.3f}{spread:8.1%}{speed:9.2f}{errors[name]:8.4f}{memory[name]:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, nargs="+", default=["headline"])
    parser.add_argument("--modes", choices=SETTINGS, nargs="+", default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--round-ms", type=float, default=150, help="how long each kernel runs in a round")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("The benchmark needs a GPU, and torch found none.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Unit-normal bf16 inputs, stored as NHD.")
    print("Error is relative, against fp64. Memory is the peak beyond the output, in sizes of Q.")
    for suite in arguments.suite:
        for shape in SUITES[suite]:
            measure(shape, {name: SETTINGS[name] for name in arguments.modes}, arguments.rounds, arguments.round_ms)


if __name__ == "__main__":
    main()
