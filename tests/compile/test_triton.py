"""The Triton back end without a GPU: compiled for every architecture, and run in Triton's interpreter."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import MAX_INT8_ERROR, normal

from attention_patch.kernels import selftest
from attention_patch.kernels.backends.base import Plan
from attention_patch.kernels.backends.eager.regroup import summary_probes
from attention_patch.kernels.backends.triton.backend import TritonBackend, TritonTrainingBackend
from attention_patch.kernels.call.blocks import BlockLayout
from attention_patch.kernels.call.linear_branch import LinearBranch
from attention_patch.kernels.call.validate import Options, validate, validate_trained, validate_varlen
from attention_patch.kernels.cards import ARCHITECTURES, PV, Card
from attention_patch.kernels.testing import fp64
from tools.checkout import ROOT

triton = pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def run_on(backend, pv, spec, inputs):
    """Past the planner, which would refuse the CPU."""
    plan = Plan(spec.mode, backend.name, pv, layout=BlockLayout.requested(spec))
    out, _, name = backend.build(spec, plan).prepare(inputs).attend()[:3]
    assert name == "triton"
    return out


def infer(call):
    return run_on(TritonBackend(), PV.FP16, *call)


def calls(dtype, head_dim):
    """Between them, these take every branch of the kernels. Each comes with its exact result."""
    q, k, v = normal(1, 2, 200, 600, head_dim, dtype, key_heads=1)
    yield validate(q, k, v, Options()), fp64.attention(q, k, v)
    yield (
        validate(q, k, v, Options("sla", sparsity=0.6, regroup=False)),
        fp64.sparse_attention(q, k, v, 0.6, "summarize"),
    )
    blocks = {"block_size": (64, 64), "keep": [(70, 80)]}
    options = Options("sla", regroup=False, **blocks)
    yield validate(q, k, v, options), fp64.sparse_attention(q, k, v, 0.8, "summarize", **blocks)
    mask, blocks = torch.arange(600) % 3 > 0, torch.arange(10) != 1
    bias = (mask & blocks.repeat_interleave(64)[:600]).expand(200, -1).tril().log()
    options = Options(causal=True, block_size=(128, 64), return_lse=True)
    yield validate(q, k, v, options, mask, blocks), fp64.attention(q, k, v, bias=bias)
    bias = torch.block_diag(torch.ones(30, 400), torch.ones(170, 200)).log()
    starts = torch.tensor([0, 30, 200]), torch.tensor([0, 400, 600])
    packed = (x[0].transpose(0, 1) for x in (q, k, v))
    yield validate_varlen(*packed, *starts, Options()), fp64.attention(q, k, v, bias=bias)


def regrouped_error(queries):
    """Whole blocks with fitted summaries, in the order that the call found."""
    q, k, v = normal(1, 2, queries, 600, 40, torch.float16, key_heads=1)
    spec, inputs = validate(q, k, v, Options("sla", sparsity=0.6))
    layout = BlockLayout.requested(spec)
    call = TritonBackend().build(spec, Plan("sla", "triton", PV.FP16, layout=layout)).prepare(inputs)
    output, (query_order, key_order, *_) = call.attend(), call.grouping
    assert output.heads is None
    q, k, v, out = map(fp64.rows_in_order, (q, k, v, output.out), (query_order, key_order, key_order, query_order))
    probes = summary_probes(spec, layout, inputs)
    return fp64.error(out, fp64.sparse_attention(q, k, v, 0.6, "summarize", probes=probes))


def train(dtype, head_dim, block_size, feature_map):
    """The errors of the training kernels' output and gradients."""
    tensors = [*normal(1, 2, 200, 300, head_dim, dtype, key_heads=1), torch.randn(head_dim, head_dim) / 4]
    q, k, v, weight, bias = inputs = [x.requires_grad_() for x in (*tensors, torch.randn(head_dim) / 8)]
    options = Options(sparsity=0.4, block_size=block_size, unquantised=dtype)
    call = validate_trained(q, k, v, LinearBranch(weight, bias, feature_map), options)
    out = run_on(TritonTrainingBackend(), None, *call)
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
        assert all(fp64.error(infer(call), exact) <= MAX_INT8_ERROR for call, exact in calls(torch.float16, 40))
        assert all(regrouped_error(queries) <= MAX_INT8_ERROR for queries in (200, 600))
        assert all(error < 0.003 for kind in TRAINED for error in train(torch.float16, 32, *kind))
        features = selftest.Features("drop", (128, 64), feature_map="softmax")
        case = selftest.SelfTestCase(torch.device("cpu"), TritonTrainingBackend.name, None, torch.float16, 32, features)
        # bf16 rounds eight times as coarsely, and must pass with room too.
        assert 8 * case.error() < selftest.MAX_TRAINING_ERROR / 2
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
            infer(call)
    monkeypatch.setattr("attention_patch.kernels.backends.triton.autograd.card_of", lambda _: Card("card", sm))
    for kind in TRAINED[:2]:
        train(torch.bfloat16, 128, *kind)
    inference, linear = {"sum_tiles", "quantise_keys", "attend"}, {"sum_keys", "add_means"}
    training = {"list_steps", "fwd", "bwd_dq", "bwd_dkdv", *linear, *(f"{x}_backward" for x in linear)}
    assert {kernel.name for kernel in compiled} == inference | training
    for kernel in compiled:
        assert kernel.metadata.shared <= ARCHITECTURES[sm].shared_kilobytes * 1024, kernel.name
        assert kernel.name != "attend" or any(int8 in kernel.asm["ptx"] for int8 in ("s32.s8.s8", "kind::i8"))
