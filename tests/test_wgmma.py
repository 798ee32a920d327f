"""What only the real kernel can show: agreement with the reference, memory, streams, threads and failures."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MAX_ERROR, MAX_SUMMARIZE_ERROR, Backend

from attention_patch import KernelError, attention, last_run
from attention_patch.kernels.cuda import driver, nvrtc, prepare, variants
from tools import fp64

pytestmark = pytest.mark.hopper
wgmma, reference = Backend("wgmma"), Backend("reference")
every_kernel = pytest.mark.parametrize(
    "options",
    [{"mode": "sage2"}, {"mode": "sage2++"}, {"mode": "sla", "skipped": "drop"}, {"mode": "sla"}],
    ids=["sage2", "sage2++", "drop", "summarize"],
)


def assert_right(out, inputs, options):
    skipped = options.get("skipped", "summarize") if options["mode"] == "sla" else None
    exact = fp64.sparse_attention(*inputs, 0.8, skipped) if skipped else fp64.attention(*inputs)
    assert fp64.error(out, exact) <= (MAX_SUMMARIZE_ERROR if skipped == "summarize" else MAX_ERROR)


def run(inputs, options):
    """Without Backend's poisoning, which allocates."""
    out = attention(*inputs, **options, regroup=False, strict=True)
    assert last_run().backend == "wgmma"
    return out


@pytest.fixture
def unloaded():
    variants._load.cache_clear()
    yield
    variants._load.cache_clear()


@every_kernel
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("spread", [0.2, 1, 4])
def test_rounds_as_the_reference_does(options, head_dim, spread):
    q, k, v = wgmma.normal(1, 2, 700, 3000, head_dim, dtype=torch.float16)
    q *= spread
    assert fp64.error(wgmma(q, k, v, **options), reference(q, k, v, **options).double()) < 0.005


@every_kernel
def test_many_query_blocks_on_each_multiprocessor(options):
    q, k, v = wgmma.normal(2, 12, 4680, 1400, 128)
    out = wgmma(q, k, v, **options)
    assert_right(out, (q, k, v), options)
    assert all(torch.equal(out, wgmma(q, k, v, **options)) for _ in range(10))


def test_more_heads_than_a_grid_axis_holds():
    q, k, v = (torch.randn(300, 220, 3, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    assert fp64.error(wgmma(q, k, v), fp64.attention(q, k, v)) <= MAX_ERROR


def test_more_key_tiles_than_eight_routes_fit():
    q, k, v = (torch.randn(1, 1, n, 64, device="cuda", dtype=torch.bfloat16) for n in (1000, 900_000, 900_000))
    out = wgmma(q, k, v, "sla", sparsity=0.98, skipped="drop")
    assert fp64.error(out[:, :, 896:], fp64.sparse_attention(q[:, :, 896:], k, v, 0.98, "drop")) <= MAX_ERROR


@every_kernel
def test_views_whose_offsets_pass_32_bits(options):
    tokens, row = 2100, 1 << 21
    fused = torch.empty(1, tokens, row, dtype=torch.bfloat16, device="cuda")
    assert fused.numel() > 1 << 32
    q, k, v = fused[..., -768:].normal_().unflatten(2, (3, 2, 128)).permute(2, 0, 3, 1, 4)
    assert torch.equal(wgmma(q, k, v, **options), wgmma(q.contiguous(), k.contiguous(), v.contiguous(), **options))
    assert_right(wgmma(q, k, v, **options), (q, k, v), options)


def test_an_output_and_scratch_space_that_pass_32_bits():
    x = torch.randn(4300, 8, 1024, 128, device="cuda", dtype=torch.bfloat16)
    assert x.numel() > 1 << 32
    q, k, v = x, x.flip(3), x
    assert fp64.error(wgmma(q, k, v)[-1:], fp64.attention(q[-1:], k[-1:], v[-1:])) <= MAX_ERROR


@pytest.mark.parametrize("mode", ["sage2", "sage2++"])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_views_are_not_copied_and_scratch_space_is_small(mode, head_dim):
    q, k, v = torch.randn(1, 32760, 3, 12, head_dim, device="cuda", dtype=torch.bfloat16).permute(2, 0, 3, 1, 4)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    out = run((q, k, v), {"mode": mode})
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 1.1 * out.nbytes


@every_kernel
def test_a_captured_graph_follows_its_inputs(options):
    """Capture fails on any wait for the device, and misses any launch on another stream."""
    inputs = wgmma.normal(1, 2, 900, 2000, 128)
    run(inputs, options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(inputs, options)
    for x in inputs:
        x.normal_()
    graph.replay()
    assert torch.equal(out, run(inputs, options))
    assert_right(out, inputs, options)


def test_runs_in_order_on_the_callers_stream():
    inputs = wgmma.normal(1, 2, 900, 2000, 128)
    expected, late = run(inputs, {"mode": "sage2"}), [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = run([target.copy_(x) for target, x in zip(late, inputs, strict=True)], {"mode": "sage2"})
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_new_threads_have_no_context_yet(unloaded):
    inputs = wgmma.normal(1, 2, 300, 500, 64)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: run(inputs, {"mode": "sage2"}), range(8)))
    assert all(fp64.error(out, fp64.attention(*inputs)) <= MAX_ERROR for out in outputs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_card_that_is_not_the_current_one():
    q, k, v = (x.to("cuda:1") for x in wgmma.normal(1, 2, 300, 500, 64))
    assert fp64.error(wgmma(q, k, v), fp64.attention(q, k, v)) <= MAX_ERROR
    assert torch.cuda.current_device() == 0


@every_kernel
def test_new_lengths_and_new_processes_compile_nothing(options, monkeypatch, unloaded):
    wgmma(*wgmma.normal(1, 1, 300, 700, 128), **options)
    variants._load.cache_clear()
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: pytest.fail("compiled again"))
    for shape in [(2, 3, 77, 1029), (1, 5, 5000, 333)]:
        q, k, v = wgmma.normal(*shape, 128)
        assert_right(wgmma(q, k, v, **options), (q, k, v), options)


def break_the_source(monkeypatch):
    monkeypatch.setattr(variants, "sources", functools.partial(dict, {"prepare.cu": b"not C++"}))


def break_the_launch(monkeypatch):
    monkeypatch.setattr(prepare, "THREADS", 4096)


@pytest.mark.parametrize(("sabotage", "cause"), [(break_the_source, "NVRTC"), (break_the_launch, "cuLaunchKernel")])
def test_a_failure_is_an_error_or_a_recorded_fallback(sabotage, cause, monkeypatch, unloaded):
    q, k, v = wgmma.normal(1, 2, 300, 500, 64)
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "wgmma")
    sabotage(monkeypatch)
    with pytest.raises(KernelError, match=cause):
        attention(q, k, v, mode="sage2", strict=True)
    assert fp64.error(attention(q, k, v, mode="sage2"), fp64.attention(q, k, v)) < 0.004
    assert last_run().mode == "dense" and cause in last_run().reason


def test_the_driver_refuses_a_file_that_is_no_cubin():
    with driver.on_device(0), pytest.raises(KernelError, match="cuModuleLoadData"):
        driver.Module(b"nothing", {})


@pytest.mark.parametrize(
    ("queries", "keys", "kernel"), [(16384, 16384, "sage2 on wgmma"), (384, 384, "dense on cudnn")]
)
def test_auto_picks_by_size(queries, keys, kernel):
    q, k, v = wgmma.normal(1, 8, queries, keys, 128)
    out = attention(q, k, v)
    assert last_run().kernel == kernel
    assert fp64.error(out[:, :, -64:], fp64.attention(q[:, :, -64:], k, v)) <= MAX_ERROR
