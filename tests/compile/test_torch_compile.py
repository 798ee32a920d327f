"""torch.compile keeps the calls whole and gives what eager gives."""

import importlib.util
import sys

import pytest
import torch
from support import KERNELS, MAX_ERROR, UNIT_KERNELS, normal

import attention_patch
from attention_patch import KernelError, attention, attention_varlen, last_run
from attention_patch.kernels.cards import PV
from attention_patch.kernels.testing import fp64
from tools.checkout import ROOT

ONE_OF_EACH = [kernel.param() for kernel in KERNELS if kernel.pv is PV.FP8 or kernel.backend == "triton"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, device):
    # Inductor needs a C++ compiler for the CPU.
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")


@pytest.mark.parametrize("kernel", ONE_OF_EACH)
@pytest.mark.parametrize("mode", ["dense", "sage2", "sla"])
def test_as_eager_at_two_lengths(kernel, mode):
    def block(x, mask):
        q, k, v = (x * 2).unbind(2)
        options = {"mode": mode, "regroup": False, "strict": True}
        out, lse = attention(q, k, v, layout="NHD", mask=mask, return_lse=True, **options)
        return out, lse, -attention(*(y.transpose(1, 2) for y in (q, k, v)), **options)

    fast = compiled(block, kernel.device)
    for tokens in (300, 700):
        x = torch.randn(2, tokens, 3, 2, 64).to(kernel.device, torch.bfloat16) / 2
        mask = torch.arange(tokens, device=x.device) < 250
        with kernel.alone():
            results = fast(x, mask)
            assert last_run().mode == mode and (mode == "dense" or last_run().backend == kernel.backend)
            for result, expected in zip(results, block(x, mask), strict=True):
                assert torch.equal(result, expected) and result.stride() == expected.stride()


@pytest.mark.parametrize("kernel", [kernel.param() for kernel in UNIT_KERNELS if kernel.pv is PV.FP8])
@pytest.mark.parametrize("max_error", [None, 0.1])
def test_the_default_sla_measures_its_error_as_eager_does(kernel, max_error):
    def block(q, k, v):
        return attention(q * 2, k, v, mode="sla", keep=[(0, 19)], max_error=max_error, strict=True)

    inputs = kernel.normal(1, 2, 700, 700, 64)
    with kernel.alone():
        out, run = compiled(block, kernel.device)(*inputs), last_run()
        assert torch.equal(out, block(*inputs))
    assert (run.mode, run.backend) == ("sla", kernel.backend)
    assert (run.error, run.exact_share) == (last_run().error, last_run().exact_share)
    assert (run.exact_share == 1) == bool(max_error)


@pytest.mark.parametrize("kernel", ONE_OF_EACH)
def test_varlen(kernel):
    def block(x, starts):
        return attention_varlen(x, x.flip(0), x, starts, starts, mode="sage2", strict=True, return_lse=True)

    inputs = (
        torch.randn(500, 2, 64).to(kernel.device, torch.bfloat16),
        torch.tensor([0, 200, 500], device=kernel.device),
    )
    with kernel.alone():
        assert all(map(torch.equal, compiled(block, kernel.device)(*inputs), block(*inputs)))
    assert last_run().backend == kernel.backend


def test_two_copies_in_one_process(device, monkeypatch):
    spec = importlib.util.spec_from_file_location("/custom_nodes/My Pack", ROOT / "__init__.py")
    monkeypatch.setitem(sys.modules, spec.name, clone := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(clone)
    if device == "cpu":
        monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")

    def both(q, k, v):
        return clone.attention(q, k, v, mode="int8", strict=True), attention_patch.attention(
            q, k, v, mode="sage2", strict=True
        )

    inputs = normal(1, 2, 300, 400, 64, device=device)
    for out in compiled(both, device)(*inputs):
        assert fp64.error(out, fp64.attention(*inputs)) <= MAX_ERROR
    assert (clone.last_run().mode, last_run().mode) == ("int8", "sage2")


def test_gradients_are_exact_or_a_clear_error():
    inputs = [x.requires_grad_() for x in normal(1, 2, 50, 70, 64, torch.float32)]
    with pytest.raises((KernelError, torch._dynamo.exc.Unsupported), match="no gradients"):
        compiled(attention, "cpu")(*inputs)
    torch.compiler.reset()
    gradients = torch.autograd.grad(torch.compile(attention, backend="aot_eager")(*inputs).square().sum(), inputs)
    expected = torch.autograd.grad(fp64.attention(*inputs).square().sum(), inputs)
    assert max(map(fp64.error, gradients, expected)) < 1e-3
