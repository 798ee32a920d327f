"""Times SLA's two modules against cuDNN, and on a short call against FlashAttention-2, after a check against fp64."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from attention_patch import SageSparseLinearAttention, SparseLinearAttention, last_run
from attention_patch.cli.bench.cases import PRESETS, SUITES, Case
from attention_patch.cli.bench.contenders import Attend, contenders
from attention_patch.kernels.testing import fp64
from attention_patch.kernels.testing.timing import interleave

DEVICE = torch.device("cuda")
TOPK = 0.1
MAX_ERROR, MAX_TRAINING_ERROR = 0.042, 0.012
SHORT = Case("short", batch=2, heads=4, queries=4096, head_dim=128, keys=4096, layout="HND")
SHORT_CALLS = 200


def exact_kernel(case: Case, name: str = "cuDNN") -> Attend:
    return next(x.attend for x in contenders(case, DEVICE, [], 1 - TOPK, peers=False) if x.name == name)


def prepared(module: SparseLinearAttention, case: Case) -> list[Tensor]:
    torch.nn.init.normal_(module.to(DEVICE).proj_l.weight, std=0.25)
    return case.make(DEVICE)


def formula(module: SparseLinearAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    blocks = module.BLKQ, module.BLKK
    return fp64.sparse_linear_attention(q, k, v, module.proj_l.weight, module.proj_l.bias, TOPK, blocks)


def checked_kernel(title: str, error: float, bound: float) -> str:
    run = last_run()
    if run is None or run.reason or not error <= bound:
        raise SystemExit(f"{title} is not timed: its error is {error}, and it ran as {run}")
    return run.kernel


def report(title: str, error: float, bound: float, dense: Callable[[], object], ours: Callable[[], object]) -> None:
    kernel = checked_kernel(title, error, bound)
    times = interleave({"cuDNN": dense, "ours": ours}, rounds=5, round_ms=100)
    theirs, own = (statistics.median(samples) for samples in times.values())
    print(f"{title:70}{theirs:9.2f}{own:9.2f}{theirs / own:9.2f}{error:8.4f}  {kernel}", flush=True)


def training(case: Case, block_size: tuple[int, int]) -> None:
    module = SparseLinearAttention(case.head_dim, TOPK, "softmax", *block_size)
    inputs = [x.requires_grad_() for x in prepared(module, case)]

    def step(attend: Callable[..., Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
        out = attend(*inputs)
        return out.detach(), *torch.autograd.grad(out, [*inputs, *module.parameters()], gradient, allow_unused=True)

    # With a gradient in the last head's first rows alone, fp64 needs only those rows.
    gradient, probe = torch.randn_like(inputs[0]), torch.zeros_like(inputs[0])
    probe[:, -1, :1024] = gradient[:, -1, :1024]
    q, k, v = (x.detach()[:, -1:].double().requires_grad_() for x in inputs)
    exact = formula(module, q[:, :, :1024], k, v)
    wanted = exact.detach(), *torch.autograd.grad(exact, (q, k, v), probe[:, -1:, :1024].double())
    pairs = zip(step(module, probe)[:4], wanted, strict=True)
    error = float(torch.tensor([fp64.error(x[:, -1:, : y.shape[2]], y) for x, y in pairs]).max())
    title = f"forward and backward, {case.heads} heads, {case.queries} tokens, blocks of {block_size}"
    steps = (functools.partial(step, attend, gradient) for attend in (exact_kernel(case), module))
    report(title, error, MAX_TRAINING_ERROR, *steps)


@torch.no_grad()
def inference(case: Case) -> None:
    module = SageSparseLinearAttention(case.head_dim, TOPK)
    q, k, v = prepared(module, case)
    rows = slice((case.queries - 256) // 128 * 128, case.queries)
    error = fp64.error(module(q, k, v)[:, -1:, rows], formula(module, q[:, -1:, rows], k[:, -1:], v[:, -1:]))
    title = f"quantised forward, {case.heads} heads, {case.queries} tokens, blocks of (128, 64)"
    report(title, error, MAX_ERROR, *(functools.partial(f, q, k, v) for f in (exact_kernel(case), module)))


def wall_milliseconds(call: Callable[[], object], waits_for_each: bool) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(SHORT_CALLS):
        call()
        if waits_for_each:
            torch.cuda.synchronize()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1000 / SHORT_CALLS


@torch.no_grad()
def short_calls() -> None:
    """By the wall clock, because the host takes longer over such a call than the card."""
    inputs = SHORT.make(DEVICE)
    calls: dict[str, Callable[..., Tensor]] = {"FlashAttention-2": exact_kernel(SHORT, "FlashAttention-2")}
    for kind, bound in ((SparseLinearAttention, MAX_TRAINING_ERROR), (SageSparseLinearAttention, MAX_ERROR)):
        calls[kind.__name__] = module = kind(SHORT.head_dim, TOPK)
        prepared(module, SHORT)
        checked_kernel(kind.__name__, fp64.error(module(*inputs), formula(module, *inputs)), bound)
    times: dict[str, list[list[float]]] = {name: [] for name in calls}
    for _ in range(5):
        for name, attend in calls.items():
            call = functools.partial(attend, *inputs)
            times[name].append([wall_milliseconds(call, waits_for_each) for waits_for_each in (False, True)])
    print(f"\n{SHORT.title + ', ms by the wall clock':70}{'in a row':>9}{'one at a time':>18}")
    for name, rounds in times.items():
        in_a_row, one_at_a_time = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:70}{in_a_row:9.3f}{one_at_a_time:18.3f}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("The benchmark needs a GPU, and torch found none.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Unit-normal bf16, NHD, topk {TOPK}.")
    print(f"{'':70}{'cuDNN ms':>9}{'ms':>9}{'x cuDNN':>9}{'error':>8}")
    for block_size in ((64, 64), (128, 64)):
        training(PRESETS["wan-480p"], block_size)
    for case in SUITES["headline"]:
        inference(case)
    short_calls()


if __name__ == "__main__":
    main()
