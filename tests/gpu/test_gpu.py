"""What only real kernels can show: large offsets, memory, streams, graphs and threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sparse_inputs import smooth
from support import GPU_KERNELS, MAX_ERROR, MAX_SUMMARY_ERROR, Kernel, normal

from attention_patch import KernelError, attention, last_run
from attention_patch.kernels.backends.cuda.jit import driver, nvrtc, programs
from attention_patch.kernels.cards import PV
from attention_patch.kernels.testing import fp64, fp64_units
from tools.checkout import ROOT

pytestmark = pytest.mark.gpu
CARD_UNIT_KERNELS = [kernel.param() for kernel in GPU_KERNELS if kernel.gathers_units]
every_kind = pytest.mark.parametrize("skipped", [None, "drop", "summarize"])


@pytest.fixture(params=[kernel.param() for kernel in GPU_KERNELS])
def kernel(request):
    return request.param


def run(kernel, inputs, skipped=None):
    """Without poisoning free memory, which allocates."""
    options = {"mode": "sla", "skipped": skipped} if skipped else {}
    return kernel.call(attention, *inputs, regroup=False, **options)


def assert_right(kernel, out, inputs, skipped=None):
    exact = fp64.sparse_attention(*inputs, 0.8, skipped) if skipped else fp64.attention(*inputs)
    assert fp64.error(out, exact) <= (MAX_SUMMARY_ERROR if skipped == "summarize" else kernel.max_error)


def on_device(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@every_kind
def test_many_query_blocks_on_each_multiprocessor(kernel, skipped):
    inputs = kernel.normal(2, 6, 4680, 1400, 128)
    out = run(kernel, inputs, skipped)
    assert_right(kernel, out, inputs, skipped)
    assert all(torch.equal(out, run(kernel, inputs, skipped)) for _ in range(10))


def test_more_heads_than_a_grid_axis_holds(kernel):
    inputs = [on_device(300, 220, 3, 64) for _ in range(3)]
    assert_right(kernel, run(kernel, inputs), inputs)


def test_more_key_tiles_than_eight_routes_fit(kernel):
    q, k, v = (on_device(1, 1, tokens, 64) for tokens in (1000, 900_000, 900_000))
    out = kernel(q, k, v, "sla", sparsity=0.98, skipped="drop")
    assert fp64.error(out[:, :, 896:], fp64.sparse_attention(q[:, :, 896:], k, v, 0.98, "drop")) <= kernel.max_error


def assert_right_on_units(kernel, inputs, blocks, *bounds, **options):
    result, choices = kernel.regrouped(*inputs, **options)
    exact, _ = fp64_units.attention(*inputs, choices, blocks=blocks)
    positions = torch.cat([choices.query_order[..., 128 * block : 128 * (block + 1)] for block in blocks], 2)
    kernel.assert_close_on_units(fp64.rows_in_order(result.out, positions), exact, *bounds)
    return result.out


@pytest.mark.parametrize("kernel", CARD_UNIT_KERNELS)
def test_units_with_many_query_blocks_on_each_multiprocessor(kernel):
    inputs = kernel.normal(2, kernel.size(6, 1), 4680, 4680, 128)
    out = assert_right_on_units(kernel, inputs, [0, 17, 36], 0.046, sparsity=0.9)
    for _ in range(kernel.size(10, 1)):
        assert torch.equal(out, kernel.regrouped(*inputs, sparsity=0.9).result.out)


@pytest.mark.parametrize("kernel", CARD_UNIT_KERNELS)
def test_units_of_the_longest_sequence(kernel):
    keys = kernel.size(kernel.limits.max_sparse_tiles * 128, 70_000)
    # Tokens on a line. The mean of so many random values would be lost in their rounding.
    places = torch.rand(1, 1, keys, 1, device=kernel.device) * 2 - 1
    direction, phases = torch.randn(2, 64).to(places)
    line = places[:, :, :200] * direction, places * direction / 4, (3 * places + 2 * phases).sin()
    inputs = kernel.place(x + torch.randn_like(x) / 4 for x in line)
    assert_right_on_units(kernel, inputs, [0, 1], 0.0023, 0.0066, sparsity=0.98)


@pytest.mark.parametrize("kernel", CARD_UNIT_KERNELS)
@pytest.mark.usefixtures("large_card")
@pytest.mark.xdist_group("one at a time")
def test_units_in_views_whose_offsets_pass_32_bits(kernel):
    fused = torch.empty(1, 2100, 1 << 21, dtype=torch.bfloat16, device="cuda")
    inputs = fused[..., -768:].normal_().unflatten(2, (3, 2, 128)).permute(2, 0, 3, 1, 4)
    assert_right_on_units(kernel, inputs, range(17), 0.028)


@every_kind
@pytest.mark.usefixtures("large_card")
@pytest.mark.xdist_group("one at a time")
def test_views_whose_offsets_pass_32_bits(kernel, skipped):
    fused = torch.empty(1, 2100, 1 << 21, dtype=torch.bfloat16, device="cuda")
    assert fused.numel() > 1 << 32
    inputs = fused[..., -768:].normal_().unflatten(2, (3, 2, 128)).permute(2, 0, 3, 1, 4)
    assert_right(kernel, run(kernel, inputs, skipped), inputs, skipped)


@pytest.mark.usefixtures("large_card")
@pytest.mark.xdist_group("one at a time")
def test_an_output_and_scratch_space_that_pass_32_bits(kernel):
    x = on_device(4100 * 2, 8, 512, 128)
    assert x.numel() > 1 << 32
    inputs = on_device(1, 8, 512, 128).expand_as(x), x, x
    assert_right(kernel, run(kernel, inputs)[-1:], [x[-1:] for x in inputs])


@pytest.fixture
def large_card():
    if torch.cuda.get_device_properties(0).total_memory < 40 << 30:
        pytest.skip("needs 40 GB")
    yield
    torch.cuda.empty_cache()


@pytest.mark.hopper
@pytest.mark.parametrize("pv", [PV.FP8, PV.FP8_HALF, PV.INT8])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_views_are_not_copied_and_scratch_space_is_small(pv, head_dim):
    inputs = on_device(1, 32760, 3, 12, head_dim).permute(2, 0, 3, 1, 4)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    out = run(Kernel("wgmma", pv), inputs)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 1.1 * out.nbytes


@every_kind
def test_a_captured_graph_follows_its_inputs(kernel, skipped):
    """Capture fails on any wait for the device, and misses any launch on another stream."""
    inputs = kernel.normal(1, 2, 900, 2000, 128)
    run(kernel, inputs, skipped)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run(kernel, inputs, skipped)
    for x in inputs:
        x.normal_()
    graph.replay()
    assert torch.equal(out, run(kernel, inputs, skipped))
    assert_right(kernel, out, inputs, skipped)


SLA_SETTINGS = [{}, {"max_error": 0.1}, {"keep": [(0, 19)]}, {"skipped": "drop"}]


def default_sla(kernel, settings):
    """Its inputs, and a call that also fails on a fallback."""
    if "max_error" in settings and not kernel.gathers_units:
        pytest.skip("this kernel has no max_error")
    inputs = kernel.normal(1, 2, 1300, 1300, 128)
    mask = torch.arange(1300, device=kernel.device) < 1200 if "keep" in settings else None
    return inputs, lambda: kernel.call(attention, *inputs, mode="sla", mask=mask, **settings)


@pytest.mark.parametrize("settings", SLA_SETTINGS, ids=str)
def test_regrouping_and_measuring_never_wait_for_the_device(kernel, settings):
    _, call = default_sla(kernel, settings)
    expected = call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)
    assert (last_run().error is not None) == (kernel.gathers_units and "skipped" not in settings)


@pytest.mark.parametrize("settings", SLA_SETTINGS, ids=str)
def test_a_captured_graph_regroups_and_measures_its_new_inputs(kernel, settings):
    inputs, call = default_sla(kernel, settings)
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()
    captured = last_run()
    # With max_error the first replay ends on the dense kernel, and the second must not.
    graph.replay()
    for x, easy in zip(inputs, smooth(2, 1300, 128), strict=True):
        x.copy_(easy)
    graph.replay()
    assert torch.equal(out, call())
    assert (captured.error, captured.exact_share) == (last_run().error, last_run().exact_share)


def test_masks_can_be_captured(kernel):
    inputs = kernel.normal(1, 2, 300, 500, 64)
    masks = {"mask": on_device(500), "block_mask": on_device(3, 4) > -1, "causal": True}
    expected = kernel(*inputs, **masks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernel.call(attention, *inputs, **masks)
    graph.replay()
    assert torch.equal(out, expected)


def test_runs_in_order_on_the_callers_stream(kernel):
    inputs = kernel.normal(1, 2, 900, 2000, 128)
    expected, late = run(kernel, inputs), [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = run(kernel, [target.copy_(x) for target, x in zip(late, inputs, strict=True)])
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_new_threads_have_no_context_yet(kernel):
    def attend(_):
        return attention(*inputs, mode=kernel.mode, strict=True), last_run().backend

    inputs = kernel.normal(1, 2, 300, 500, 64)
    programs.module.cache_clear()
    with kernel.alone(), ThreadPoolExecutor(4) as pool:
        for out, backend in pool.map(attend, range(8)):
            assert backend == kernel.backend
            assert_right(kernel, out, inputs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_card_that_is_not_the_current_one(kernel):
    inputs = [x.to("cuda:1") for x in kernel.normal(1, 2, 300, 500, 64)]
    assert_right(kernel, run(kernel, inputs), inputs)
    assert torch.cuda.current_device() == 0


@every_kind
def test_new_lengths_and_new_processes_compile_nothing(kernel, skipped, monkeypatch):
    run(kernel, kernel.normal(2, 2, 300, 700, 128), skipped)
    programs.module.cache_clear()
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: pytest.fail("compiled again"))
    if kernel.backend == "triton":
        monkeypatch.setattr("triton.runtime.jit.JITFunction._do_compile", lambda *_: pytest.fail("compiled again"))
    for shape in [(2, 3, 77, 1029), (1, 5, 5000, 333), (1, 1, 16, 2048)]:
        inputs = kernel.normal(*shape, 128)
        assert_right(kernel, run(kernel, inputs, skipped), inputs, skipped)


WITH_NOTHING_BUT_TORCH = """
import sys; sys.modules["triton"] = None
import torch, tools.checkout; tools.checkout.import_as_attention_patch()
from attention_patch import attention, last_run
attention(*torch.randn(3, 1, 2, 300, 64, device="cuda").half(), mode="sage2", strict=True)
print(last_run().backend, last_run().reason)
"""


def test_runs_with_no_compiler_no_triton_and_no_writable_cache(tmp_path):
    (in_the_way := tmp_path / "cache").touch()
    bare = os.environ | {"PATH": "", "CUDA_HOME": "", "ATTENTION_PATCH_CACHE": str(in_the_way)}
    printed = subprocess.check_output([sys.executable, "-c", WITH_NOTHING_BUT_TORCH], env=bare, cwd=ROOT, text=True)
    assert printed.strip() in ("wgmma None", "mma None")


def test_the_driver_refuses_a_file_that_is_no_cubin():
    with driver.on_device(0), pytest.raises(KernelError, match="cuModuleLoadData"):
        driver.Module(b"nothing", {})


@pytest.mark.hopper
@pytest.mark.parametrize(("tokens", "runs"), [(16384, "sage2 on wgmma"), (384, "dense on cudnn")])
def test_auto_picks_by_size(tokens, runs):
    q, k, v = normal(1, 8, tokens, tokens, 128, device="cuda")
    out = attention(q, k, v)
    assert last_run().kernel == runs
    assert fp64.error(out[:, :, -64:], fp64.attention(q[:, :, -64:], k, v)) <= MAX_ERROR
