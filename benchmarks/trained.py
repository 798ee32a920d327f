"""Times SLA's two modules against cuDNN, after checking them against fp64."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attention_patch import SageSparseLinearAttention, SparseLinearAttention, last_run
from attention_patch.kernels.testing import fp64
from attention_patch.kernels.testing.timing import interleave

TOPK = 0.1
MAX_ERROR, MAX_TRAINING_ERROR = 0.042, 0.012


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v)


def prepared(module: SparseLinearAttention, heads: int, tokens: int) -> list[Tensor]:
    torch.nn.init.normal_(module.cuda().proj_l.weight, std=0.25)
    return [torch.randn(1, tokens, heads, 128, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for _ in range(3)]


def formula(module: SparseLinearAttention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    blocks = module.BLKQ, module.BLKK
    return fp64.sparse_linear_attention(q, k, v, module.proj_l.weight, module.proj_l.bias, TOPK, blocks)


def report(title: str, error: float, bound: float, dense: Callable[[], object], ours: Callable[[], object]) -> None:
    run = last_run()
    if run is None or run.reason or not error <= bound:
        raise SystemExit(f"{title} is not timed: its error is {error}, and it ran as {run}")
    times = interleave({"cuDNN": dense, "ours": ours}, rounds=5, round_ms=100)
    theirs, own = (statistics.median(samples) for samples in times.values())
    print(f"{title:70}{theirs:9.2f}{own:9.2f}{theirs / own:9.2f}{error:8.4f}  {run.kernel}", flush=True)


def training(heads: int, tokens: int, block_size: tuple[int, int]) -> None:
    module = SparseLinearAttention(128, TOPK, "softmax", *block_size)
    inputs = [x.requires_grad_() for x in prepared(module, heads, tokens)]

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
    title = f"forward and backward, {heads} heads, {tokens} tokens, blocks of {block_size}"
    report(title, error, MAX_TRAINING_ERROR, *(functools.partial(step, f, gradient) for f in (cudnn, module)))


@torch.no_grad()
def inference(heads: int, tokens: int) -> None:
    module = SageSparseLinearAttention(128, TOPK)
    q, k, v = prepared(module, heads, tokens)
    rows = slice((tokens - 256) // 128 * 128, tokens)
    error = fp64.error(module(q, k, v)[:, -1:, rows], formula(module, q[:, -1:, rows], k[:, -1:], v[:, -1:]))
    title = f"quantised forward, {heads} heads, {tokens} tokens, blocks of (128, 64)"
    report(title, error, MAX_ERROR, *(functools.partial(f, q, k, v) for f in (cudnn, module)))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("The benchmark needs a GPU, and torch found none.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Unit-normal bf16, NHD, topk {TOPK}.")
    print(f"{'':70}{'cuDNN ms':>9}{'ms':>9}{'x cuDNN':>9}{'error':>8}")
    for block_size in ((64, 64), (128, 64)):
        training(12, 32760, block_size)
    for heads, tokens in ((12, 32760), (40, 75600)):
        inference(heads, tokens)


if __name__ == "__main__":
    main()
