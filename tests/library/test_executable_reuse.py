"""Every way into the library shares one cache, so a repeated call plans and builds nothing."""

import weakref

import pytest
import torch
from support import MAX_ERROR, normal

from attention_patch import SageSparseLinearAttention, SparseLinearAttention, attention, attention_varlen, last_run
from attention_patch.kernels import custom_ops, dispatch
from attention_patch.kernels.backends import BACKENDS
from attention_patch.kernels.backends.eager.units import UnitExecutable
from attention_patch.kernels.call import validate
from attention_patch.kernels.cards import PV
from attention_patch.kernels.testing import fp64

STARTS = torch.tensor([0, 100, 300])


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch, seeded_and_unforced):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")


@pytest.fixture
def steps(monkeypatch):
    """Each time that a call is planned or built."""
    taken = []

    def count(owner, name):
        function = getattr(owner, name)

        def counted(*arguments):
            taken.append(name)
            return function(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(dispatch, "plan")
    for name in ("reference", "blockwise"):
        count(type(BACKENDS[name]), "build")
    return taken


def inputs():
    return normal(1, 2, 300, 300, 64)


def packed(tensors):
    return [x[0].transpose(0, 1) for x in tensors]


ENTRIES = {
    "dense": (lambda *qkv: attention(*qkv, mode="dense"), "dense on reference"),
    "sla": (lambda *qkv: attention(*qkv, mode="sla", keep=[(0, 5)]), "sla on reference"),
    "masked": (lambda *qkv: attention(*qkv, mode="int8", mask=torch.rand(300) < 0.5), "int8 on reference"),
    "varlen": (lambda *qkv: attention_varlen(*packed(qkv), STARTS, STARTS), "sage2 on reference"),
    "operator": (lambda *qkv: custom_ops.attention(*qkv, validate.Options(), None, None), "sage2 on reference"),
    "module": (lambda *qkv: SparseLinearAttention(64, 0.5)(*qkv), "sla on blockwise"),
    "quantised module": (lambda *qkv: SageSparseLinearAttention(64, 0.5)(*qkv), "sla on reference"),
}


@pytest.mark.parametrize("name", ENTRIES)
def test_a_repeated_call_plans_and_builds_nothing_until_the_one_cache_is_emptied(steps, name):
    entry, kernel = ENTRIES[name]
    for expected in (1, 2):
        for _ in range(2):
            entry(*inputs())
            assert last_run().kernel == kernel and steps == ["plan", "build"] * expected
        dispatch.forget_kernels()


def test_the_operators_use_what_the_functions_built(steps):
    tensors, options = inputs(), validate.Options("int8", strict=True)
    out = attention(*tensors, mode="int8", strict=True)
    assert torch.equal(out, custom_ops.attention(*tensors, options, None, None)[0])
    tensors = (*packed(tensors), STARTS, STARTS)
    out = attention_varlen(*tensors, mode="int8", strict=True)
    assert torch.equal(out, custom_ops.attention_varlen(tensors, options)[0][0].transpose(0, 1))
    assert steps == ["plan", "build"] * 2


def test_modules_share_an_executable_but_not_their_weights(steps):
    tensors, (first, second) = inputs(), (SageSparseLinearAttention(64, 0.5) for _ in range(2))
    torch.nn.init.ones_(second.proj_l.bias)
    torch.testing.assert_close(second(*tensors), first(*tensors) + 1)
    assert steps == ["plan", "build"] and last_run().backend == "reference"


@pytest.mark.parametrize("mode", ["dense", "sage2", "sla"])
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_a_repeated_call_skips_the_checks_and_gives_what_a_first_does(monkeypatch, mode, layout):
    options = {"mode": mode, "layout": layout, "strict": True}
    first, second = ([x.transpose(1, 2) if layout == "NHD" else x for x in inputs()] for _ in range(2))
    # A list is not one of the plain options, so this call is checked in full.
    expected, run = attention(*second, block_size=[128, 128], **options), last_run()
    dispatch.forget_kernels()
    attention(*first, **options)
    gone = weakref.ref(first[1].untyped_storage())
    del first
    monkeypatch.setattr(validate, "_check", None)
    out = attention(*second, **options)
    assert torch.equal(out, expected) and out.stride() == expected.stride()
    assert (last_run(), last_run().exact_share) == (run, run.exact_share) and gone() is None
    assert run.kernel == f"{mode} on reference"


def test_what_changes_between_calls_is_seen(monkeypatch):
    q, k, v = inputs()
    attention(q, k, v, mode="sage2", scale=1)
    with pytest.raises(TypeError, match="scale"):
        attention(q, k, v, mode="sage2", scale=True)
    attention(q, k, v)
    assert last_run().kernel == "sage2 on reference"
    assert attention(q.clone().requires_grad_(), k, v).requires_grad and "gradients" in last_run().reason
    dispatch.disable_kernel(q.device, "reference", PV.FP8, "a test")
    assert fp64.error(attention(q, k, v), fp64.attention(q, k, v)) < MAX_ERROR
    assert last_run().kernel == "sage2++ on reference" and "a test" in last_run().reason
    monkeypatch.delenv("ATTENTION_PATCH_BACKEND")
    attention(q, k, v)
    assert last_run().kernel == "dense on sdpa"


def test_a_repeated_call_that_runs_out_of_memory_falls_back_only_that_once(monkeypatch):
    def fail(*_):
        raise torch.cuda.OutOfMemoryError

    tensors = inputs()
    out = attention(*tensors, mode="sla")
    with monkeypatch.context() as patch:
        patch.setattr(UnitExecutable, "prepare", fail)
        assert fp64.error(attention(*tensors, mode="sla"), fp64.attention(*tensors)) < 0.005
        assert "out of memory" in last_run().reason
    assert torch.equal(attention(*tensors, mode="sla"), out) and last_run().mode == "sla"
