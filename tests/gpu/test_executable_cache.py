"""A repeated call reuses its executable, and a large one takes a few heads at a time. Neither changes the result."""

import weakref

import pytest
import torch
from support import CARD, GPU_KERNELS, MAX_ERROR, normal, poison_free_memory

from attention_patch import attention, last_run
from attention_patch.kernels import dispatch
from attention_patch.kernels.backends.cuda import head_groups, scratch
from attention_patch.kernels.call import validate
from attention_patch.kernels.testing import fp64

pytestmark = pytest.mark.gpu
CUDA_BACKENDS = ("wgmma", "mma")
SETTINGS = [{"mode": "auto"}, {"mode": "dense"}, {"mode": "dense", "causal": True, "scale": 0.2}]
SETTINGS += [{"mode": "sla", "regroup": regroup, "strict": True} for regroup in (False, True)]
SETTINGS += [{"mode": "sage2", "strict": True}, {"mode": "int8", "causal": True, "strict": True}]
SETTINGS += [{"mode": "sla", "sparsity": 0, "strict": True}]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("stored_as", ["HND", "NHD"])
def test_a_repeated_call_gives_what_a_first_does(monkeypatch, options, layout, stored_as):
    def inputs():
        tensors = normal(2, 3, 700, 700, 64, device="cuda")
        tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) if stored_as == "NHD" else x for x in tensors]
        return [x.transpose(1, 2) if layout == "NHD" else x for x in tensors]

    first, second = inputs(), inputs()
    # A list is not one of the plain options, so this call is checked in full.
    expected, run = attention(*second, layout=layout, block_size=[128, 128], **options), last_run()
    if options.get("strict"):
        assert run.backend in CUDA_BACKENDS and run.reason is None
        assert run.mode == options["mode"] or options.get("sparsity") == 0
    dispatch.forget_kernels()
    attention(*first, layout=layout, **options)
    gone = weakref.ref(first[1].untyped_storage())
    del first
    attention(*normal(1, 1, 5, 5, 8), mode="int8", block_size=[128, 128])
    monkeypatch.setattr(validate, "_check", None)
    monkeypatch.setattr(dispatch, "plan", None)
    poison_free_memory()
    out = attention(*second, layout=layout, **options)
    assert torch.equal(out, expected) and out.stride() == expected.stride()
    assert (last_run(), last_run().exact_share, last_run().error) == (run, run.exact_share, run.error)
    assert gone() is None


def test_what_changes_between_calls_is_seen(monkeypatch):
    q, k, v = normal(1, 2, 300, 300, 64, device="cuda")
    exact, options = fp64.attention(q, k, v), {"mode": "sage2", "strict": True}
    attention(q, k, v, **options)
    attention(q, k, v, mode="dense")
    misaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q)
    assert fp64.error(attention(misaligned, k, v, mode="dense"), exact) < 0.005
    assert attention(q.clone().requires_grad_(), k, v, mode="dense").requires_grad
    attention(q, k, v, scale=1, **options)
    with pytest.raises(TypeError, match="scale"):
        attention(q, k, v, scale=True, **options)

    backend = last_run().backend
    for pv in CARD.architecture.kernels[backend]:
        dispatch.disable_kernel(q.device, backend, pv, "a test")
    assert fp64.error(attention(q, k, v, **options), exact) < MAX_ERROR and last_run().backend != backend
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    assert fp64.error(attention(q, k, v, **options), exact) < MAX_ERROR and last_run().backend == "reference"


def test_exact_attention_follows_autocast_after_a_call_without_it():
    inputs = normal(1, 2, 300, 300, 64, torch.float32, "cuda")
    exact = fp64.attention(*inputs)
    assert fp64.error(attention(*inputs, mode="dense"), exact) < 1e-4
    with torch.autocast("cuda", torch.bfloat16):
        out = attention(*inputs, mode="dense")
    assert out.dtype == torch.float32 and 1e-4 < fp64.error(out, exact) < 0.01


def test_a_repeated_call_that_runs_out_of_memory_falls_back_only_for_that_call(monkeypatch):
    def fail(*_):
        raise torch.cuda.OutOfMemoryError

    inputs = normal(1, 8, 16384, 16384, 64, device="cuda")
    out = attention(*inputs, mode="sla")
    with monkeypatch.context() as patch:
        patch.setattr(scratch.Scratch, "allocate", fail)
        assert attention(*inputs, mode="sla").isfinite().all() and "out of memory" in last_run().reason
    assert torch.equal(attention(*inputs, mode="sla"), out) and last_run().mode == "sla"


@pytest.mark.parametrize("kernel", [kernel.param() for kernel in GPU_KERNELS if kernel.backend in CUDA_BACKENDS])
@pytest.mark.parametrize("key_heads", [11, 22])
@pytest.mark.parametrize(("kind", "head_dim"), [("sparse", 64), ("masked", 64), ("masked", 44)])
def test_a_few_heads_at_a_time(monkeypatch, kernel, key_heads, kind, head_dim):
    inputs = kernel.normal(2, 22, 700, 700, head_dim, key_heads=key_heads)
    options = {"mode": "sla", "sparsity": 0.6, "regroup": True, "keep": [(0, 19)]}
    if kind == "masked":
        blocks, mask = torch.rand(22, 6, 6) < 0.7, torch.rand(2, 1 if key_heads == 11 else 22, 1, 700) < 0.7
        options = {"block_mask": blocks.cuda(), "mask": mask.cuda()}
    whole = kernel(*inputs, return_lse=True, **options)
    monkeypatch.setattr(head_groups, "LARGE_BYTES", 0)
    assert all(map(torch.equal, kernel(*inputs, return_lse=True, **options), whole))


@pytest.mark.parametrize("kernel", [kernel.param() for kernel in GPU_KERNELS if kernel.backend in CUDA_BACKENDS])
@pytest.mark.parametrize("max_error", [None, 0.2])
def test_a_few_heads_at_a_time_measure_and_reuse_as_the_whole_does(monkeypatch, kernel, max_error):
    q, k, v = kernel.normal(2, 6, 700, 700, 64, key_heads=3)
    q[:, 1::2] /= 20
    whole = kernel.regrouped(q, k, v, max_error=max_error).result
    monkeypatch.setattr(head_groups, "LARGE_BYTES", 0)
    spec, inputs = validate.validate(q, k, v, validate.Options("sla", strict=True, max_error=max_error))
    for order in (None, whole.order):
        with kernel.alone():
            result = dispatch.run(spec, inputs._replace(order=order))
        assert result.run == whole.run
        assert torch.equal(result.out, whole.out) and torch.equal(result.order, whole.order)
        torch.testing.assert_close(result.measurement.heads, whole.measurement.heads, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        *(({"mode": mode}, 0.3) for mode in ("sage2", "sage2++", "int8")),
        ({"mode": "sla", "regroup": False}, 0.3),
        ({"mode": "sla"}, 0.35),
        ({"mode": "sla", "max_error": 0.1}, 0.35),
    ],
    ids=str,
)
@pytest.mark.hopper
@pytest.mark.xdist_group("one at a time")
def test_memory_at_720p(options, share):
    q, k, v = (torch.randn(1, 75600, 40, 128, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    torch.cuda.reset_peak_memory_stats()
    out = attention(q, k, v, layout="NHD", strict=True, **options)
    assert (last_run().mode, last_run().backend) == (options["mode"], "wgmma")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= share * out.nbytes
