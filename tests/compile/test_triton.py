"""The Triton back end without a GPU: compiled for every architecture, and run in Triton's interpreter."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import MAX_INT8_ERROR, normal

from attention_patch.kernels import trainable
from attention_patch.kernels.cards import ARCHITECTURES, Card
from attention_patch.kernels.describe import describe, describe_trained, describe_varlen
from attention_patch.kernels.linear import LinearBranch
from attention_patch.kernels.testing import fp64
from attention_patch.kernels.triton import launch
from tools.checkout import ROOT

triton = pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def calls(dtype, head_dim):
    """Between them, these take every branch of the kernels. Each comes with its exact result."""
    q, k, v = normal(1, 2, 200, 600, head_dim, dtype, key_heads=1)
    yield describe(q, k, v), fp64.attention(q, k, v)
    yield describe(q, k, v, mode="sla", sparsity=0.6), fp64.sparse_attention(q, k, v, 0.6, "summarize")
    blocks = {"block_size": (64, 64), "keep": [(70, 80)]}
    yield describe(q, k, v, mode="sla", **blocks), fp64.sparse_attention(q, k, v, 0.8, "summarize", **blocks)
    mask, blocks = torch.arange(600) % 3 > 0, torch.arange(10) != 1
    bias = (mask & blocks.repeat_interleave(64)[:600]).expand(200, -1).tril().log()
    masks = {"causal": True, "mask": mask, "block_mask": blocks, "block_size": (128, 64)}
    yield describe(q, k, v, return_lse=True, **masks), fp64.attention(q, k, v, bias=bias)
    bias = torch.block_diag(torch.ones(30, 400), torch.ones(170, 200)).log()
    starts = torch.tensor([0, 30, 200]), torch.tensor([0, 400, 600])
    yield describe_varlen(*(x[0].transpose(0, 1) for x in (q, k, v)), *starts), fp64.attention(q, k, v, bias=bias)


def train(dtype, head_dim, block_size, feature_map):
    """The errors of the training kernels' output and gradients."""
    tensors = [*normal(1, 2, 200, 300, head_dim, dtype, key_heads=1), torch.randn(head_dim, head_dim) / 4]
    q, k, v, weight, bias = inputs = [x.requires_grad_() for x in (*tensors, torch.randn(head_dim) / 8)]
    out = trainable.on_triton(
        describe_trained(q, k, v, LinearBranch(weight, bias, feature_map), 0.4, block_size), dtype
    )
    exact, gradient = fp64.sparse_linear_attention(*inputs, 0.6, block_size, feature_map), torch.randn_like(out)
    got, wanted = ((x, *torch.autograd.grad(x, inputs, gradient.to(x))) for x in (out, exact))
    return [fp64.error(x.detach(), y.detach().double()) for x, y in zip(got, wanted, strict=True)]


TRAINED = [((64, 64), "softmax"), ((128, 64), "elu"), ((64, 128), "relu")]


def release(module):
    return tuple(map(int, module.__version__.split(".")[:2]))


@pytest.mark.skipif(
    release(triton) < (3, 7) and release(numpy) >= (2, 4), reason="this interpreter crashes on this numpy"
)
def test_in_the_interpreter():
    if INTERPRETED:
        # The interpreter gets bf16 products wrong.
        assert all(
            fp64.error(launch.attend(call)[0], exact) <= MAX_INT8_ERROR for call, exact in calls(torch.float16, 40)
        )
        assert all(error < 0.003 for kind in TRAINED for error in train(torch.float16, 32, *kind))
    else:
        # Triton reads the variable once, when it is imported.
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_in_the_interpreter"]
        assert (
            subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=ROOT, check=False).returncode == 0
        )


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_compiles_for_every_architecture(sm, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    # Triton keeps what it compiles by device, so each architecture poses as one of its own.
    absent_card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
        get_current_device=lambda: sm,
        get_current_stream=lambda _: 0,
    )
    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", absent_card)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for dtype, head_dim in ((torch.bfloat16, 128), (torch.float16, 64)):
        for call, _ in calls(dtype, head_dim):
            launch.attend(call)
    monkeypatch.setattr("attention_patch.kernels.triton.training.card_of", lambda _: Card("card", sm))
    for kind in TRAINED[:2]:
        train(torch.bfloat16, 128, *kind)
    inference, linear = {"sum_tiles", "quantise_keys", "attend"}, {"sum_keys", "add_means"}
    training = {
        "list_steps",
        "forward",
        "query_gradients",
        "key_gradients",
        *linear,
        *(f"{x}_backward" for x in linear),
    }
    assert {kernel.name for kernel in compiled} == inference | training
    for kernel in compiled:
        assert kernel.metadata.shared <= ARCHITECTURES[sm].shared_kilobytes * 1024, kernel.name
        assert kernel.name != "attend" or any(int8 in kernel.asm["ptx"] for int8 in ("s32.s8.s8", "kind::i8"))
