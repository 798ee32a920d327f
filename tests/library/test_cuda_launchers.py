"""What the CUDA back ends launch, and with which arguments. The recording driver checks every pointer."""

import gc
import types
import weakref
from typing import NamedTuple

import pytest
import torch
from recording_driver import RecordingDriver, pointers

from attention_patch import KernelError, attention, last_run
from attention_patch.cli import doctor
from attention_patch.kernels import dispatch, selftest
from attention_patch.kernels.backends.cuda import head_groups
from attention_patch.kernels.backends.cuda.config import RegroupConfig
from attention_patch.kernels.call.linear_branch import LinearBranch
from attention_patch.kernels.call.validate import Options, validate, validate_trained, validate_varlen
from attention_patch.kernels.cards import PV

CPU = torch.device("cpu")
SAGE2 = Options("sage2")


@pytest.fixture
def driver(monkeypatch):
    """Nothing is computed, so the self-test launches its case and judges nothing."""

    def only_launch(case):
        case.run(case.inputs)
        recorder.self_tested |= recorder.programs
        recorder.launches.clear()

    recorder = RecordingDriver(monkeypatch)
    recorder.self_tested = set()
    monkeypatch.setattr(selftest.SelfTestCase, "error", only_launch)
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "wgmma")
    selftest.passed.clear()
    with recorder:
        yield recorder
    selftest.passed.clear()


class Call(NamedTuple):
    options: Options = SAGE2
    shape: tuple = (2, 4, 2, 500, 1000)
    """Batch, heads, key heads, queries and keys."""
    head_dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    mask: tuple | None = None
    block_mask: tuple | None = None
    cu_seqlens: tuple | None = None
    is_trained: bool = False

    def validated(self, **changes):
        batch, heads, key_heads, queries, keys = self.shape
        shapes = (heads, queries), (key_heads, keys), (key_heads, keys)
        q, k, v = (torch.empty(batch, *shape, self.head_dim, dtype=self.dtype) for shape in shapes)
        options = self.options._replace(strict=True, **changes)
        if self.cu_seqlens:
            packed = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
            return validate_varlen(*packed, *map(torch.tensor, self.cu_seqlens), options)
        if self.is_trained:
            branch = LinearBranch(torch.zeros(self.head_dim, self.head_dim), torch.zeros(self.head_dim), "elu")
            return validate_trained(q, k, v, branch, options)
        mask = torch.zeros(self.mask) if self.mask else None
        block_mask = torch.ones(self.block_mask, dtype=torch.int8) if self.block_mask else None
        return validate(q, k, v, options, mask, block_mask)


def sla(**options):
    return Options("sla", sparsity=0.5, **options)


TOP_K = sla(skipped="drop", regroup=False)
CALLS = {
    "dense": Call(),
    "masked": Call(Options("sage2", return_lse=True), mask=(2, 1, 1, 1000)),
    "causal": Call(Options("sage2", causal=True)),
    "varlen": Call(shape=(1, 4, 2, 500, 1000), cu_seqlens=([0, 10, 10, 500], [0, 300, 700, 1000])),
    "block_mask": Call(Options("sage2", block_size=(128, 64)), block_mask=(4, 4, 1)),
    "top-k": Call(TOP_K),
    "summaries": Call(sla(regroup=False, keep=((0, 19),))),
    "shared order": Call(sla(), (2, 2, 2, 1000, 1000), mask=(1000,)),
    "separate orders": Call(sla(skipped="drop", block_size=(64, 64))),
    "long runs": Call(sla(), (1, 1, 1, 5000, 5000)),
    "long runs in separate orders": Call(sla(), (1, 2, 1, 300, 2100)),
    "trained": Call(TOP_K, is_trained=True),
    "padded head_dim": Call(head_dim=76),
    "padded and trained": Call(TOP_K, head_dim=44, dtype=torch.float16, is_trained=True),
    "fp32": Call(dtype=torch.float32),
}


def packing(tiles, channels, *selection, threads=256):
    """Each kernel's name, CTAs and threads. There is a CTA for each tile, or a warp for each channel."""
    by_channel = channels * 32 // threads
    measure = [("kv_tile_stats", tiles, threads), ("kv_channel_stats", by_channel, threads)]
    return [*measure, *selection, ("quantise_kv", 2 * tiles, threads), ("compute_v_offsets", by_channel, threads)]


def splits(kernel, threads, *ctas):
    return [(kernel, count, threads) for count in ctas]


# On wgmma. Even work gets a persistent CTA on each of the 12 multiprocessors, and uneven work a CTA for each block.
GRIDS = {
    "dense": [*packing(32, 256), ("attention_fwd", 12, 512)],
    "masked": [*packing(32, 256), ("attention_fwd", 12, 512)],
    "causal": [*packing(32, 256), ("attention_fwd", 24, 512)],
    "varlen": [*packing(20, 384), ("attention_fwd", 20, 512)],
    "block_mask": [*packing(64, 256, ("select_masked_blocks", 4, 256), threads=128), ("attention_fwd", 32, 384)],
    "top-k": [*packing(32, 256, ("select_topk_blocks", 8, 256)), ("attention_fwd", 12, 384)],
    "summaries": [
        *packing(36, 256, ("select_topk_blocks", 8, 256)),
        ("quantise_summaries", 8, 256),
        ("attention_fwd", 32, 384),
    ],
    "shared order": [
        ("sketch_shared", 8, 256),
        *splits("split_short_runs", 128, 4, 8, 16),
        ("fit_summaries", 8, 128),
        *packing(36, 256, ("select_topk_blocks", 4, 256)),
        ("quantise_summaries", 8, 256),
        ("attention_fwd", 12, 384),
    ],
    "separate orders": [
        ("sketch_separate", 12, 256),
        *splits("split_short_runs", 128, 12, 24, 48, 96),
        *packing(64, 256, ("select_topk_blocks", 8, 256), threads=128),
        ("attention_fwd", 24, 256),
    ],
    "long runs": [
        ("sketch_shared", 10, 256),
        *splits("split_long_runs", 1024, 1, 2),
        *splits("split_short_runs", 128, 4, 8, 16, 32),
        ("fit_summaries", 10, 128),
        *packing(41, 64, ("select_topk_blocks", 5, 256)),
        ("quantise_summaries", 2, 256),
        ("attention_fwd", 12, 384),
    ],
    "long runs in separate orders": [
        ("sketch_separate", 9, 256),
        *splits("split_long_runs", 1024, 3),
        *splits("split_short_runs", 128, 6, 12, 24, 48),
        ("fit_summaries", 5, 128),
        *packing(18, 64, ("select_topk_blocks", 2, 256)),
        ("quantise_summaries", 2, 256),
        ("attention_fwd", 6, 384),
    ],
    "trained": [
        ("linear_kv_sums", 8, 128),
        *packing(32, 256, ("select_topk_blocks", 8, 256)),
        ("attention_fwd", 12, 384),
    ],
    "padded head_dim": [*packing(32, 512), ("attention_fwd", 12, 512)],
}
GRIDS |= {"padded and trained": GRIDS["trained"], "fp32": GRIDS["dense"]}

ALWAYS = {"q", "k", "v", "out", "tile_stats", "channel_stats", "tiles", "v_rounding_error"}
SUMMARIES = {"block_lists", "k_summaries", "v_summaries", "summary_bias"}
ORDERS = {"block_lists", "query_order", "key_order"}
LINEAR = {"block_lists", "linear.means", "linear.k_sums", "linear.bias"}
POINTERS = {
    "masked": {"key_bias", "lse"},
    "varlen": {"queries.cu_seqlens", "keys.cu_seqlens"},
    "block_mask": {"block_mask", "block_lists"},
    "top-k": {"block_lists"},
    "summaries": SUMMARIES,
    "shared order": SUMMARIES | ORDERS | {"key_weights", "key_bias"},
    "separate orders": ORDERS,
    "long runs": SUMMARIES | ORDERS | {"key_weights"},
    "long runs in separate orders": SUMMARIES | ORDERS | {"key_weights"},
    "trained": LINEAR,
    "padded and trained": LINEAR,
}
every_call = pytest.mark.parametrize("name", CALLS)


def run(spec, inputs, backend="wgmma"):
    out, lse, ran = dispatch.run(spec, inputs)
    assert (ran.backend, ran.reason) == (backend, None)
    assert (out.shape, out.dtype, lse is not None) == (inputs.q.shape, inputs.q.dtype, spec.return_lse)
    return out, lse


def executable_of(spec):
    return dispatch.resolve(spec)._executable


@every_call
def test_kernels_grids_and_arguments(driver, name):
    spec, inputs = CALLS[name].validated()
    run(spec, inputs)
    assert driver.grids == GRIDS[name]
    last = driver.launches[-1]
    assert set(pointers(last.params)) == ALWAYS | POINTERS.get(name, set())
    assert (last.smem_bytes, last.params.tile_bytes) == (last.config.smem_bytes, last.config.tile_bytes)
    assert (last.params.causal, last.params.scale) == (spec.causal, pytest.approx(spec.q.shape[3] ** -0.5))
    assert last.config.tiles.bf16 == (spec.q.dtype != torch.float16)
    levels = [launch.params.level for launch in driver.launches if launch.kernel.startswith("split")]
    assert levels == list(range(len(levels)))


@every_call
def test_mma_prepares_alike_and_has_a_cta_for_each_block(driver, monkeypatch, name):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "mma")
    spec, inputs = CALLS[name].validated()
    run(spec, inputs, "mma")
    assert driver.grids[:-1] == GRIDS[name][:-1]
    (batch, heads, queries, _), block_m = spec.q.shape, driver.launches[-1].config.block_m
    blocks = queries // block_m + spec.sequences.batch if spec.sequences else batch * -(-queries // block_m)
    assert driver.grids[-1] == ("attention_fwd", heads * blocks, 2 * block_m)


@pytest.mark.parametrize("name", ["shared order", "separate orders"])
def test_attention_follows_the_order_that_the_last_split_wrote(driver, name):
    run(*CALLS[name].validated())
    regroup = [launch.params for launch in driver.launches if launch.kernel.startswith("split")][-1]
    params = driver.launches[-1].params
    for operand, order in zip(regroup.operands, (params.query_order, params.key_order), strict=True):
        order_bytes = 4 * regroup.batches * operand.heads * operand.tokens
        assert order.data == operand.orders + (regroup.level + 1) % 2 * order_bytes


def test_one_executable_reads_each_calls_own_views_in_place(driver):
    fused = torch.empty(2, 300, 3, 4, 64, dtype=torch.float16)
    separate = [torch.empty(2, 4, 300, 64, dtype=torch.float16) for _ in range(3)]
    for q, k, v in (fused.permute(2, 0, 3, 1, 4).unbind(), separate):
        out = attention(q, k, v, mode="sage2", strict=True)
        params = driver.launches[-1].params
        for view, x in zip((params.q, params.k, params.v, params.out), (q, k, v, out), strict=True):
            strides = [view.batch_bytes // 2, view.head_bytes // 2, view.token_bytes // 2]
            assert (view.data, *strides) == (x.data_ptr(), *x.stride()[:3])
    assert last_run().backend == "wgmma" and dispatch._resolve.cache_info().misses == 1


LARGE = (1, 22, 11, 500, 1000)
LARGE_CALLS = {
    "masked": Call(Options("sage2", return_lse=True), LARGE, mask=(1000,), block_mask=(22, 4, 8)),
    "regrouped": Call(sla(), LARGE),
    "trained": Call(TOP_K, LARGE, is_trained=True),
    "padded": Call(shape=LARGE, head_dim=44, dtype=torch.float32),
}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_a_large_call_takes_a_few_heads_at_a_time(driver, monkeypatch, name):
    monkeypatch.setattr(head_groups, "LARGE_BYTES", 0)
    call = LARGE_CALLS[name]
    run(*call.validated(frees_keys=True))
    kernels = [launch.kernel for launch in driver.launches]
    assert kernels.count("attention_fwd") == 1
    whole = driver.launches[-1].params
    driver.launches.clear()

    spec, inputs = call.validated()
    run(spec, inputs)
    assert [launch.kernel for launch in driver.launches] == kernels * 6
    assert driver.programs == executable_of(spec).programs
    groups = [launch.params for launch in driver.launches if launch.kernel == "attention_fwd"]
    assert [(params.heads, params.key_heads) for params in groups] == [(4, 2)] * 5 + [(2, 1)]
    for index, params in enumerate(groups):
        assert params.row_chunks == whole.row_chunks
        for field in {"q", "k", "v", "out", "lse"} & set(pointers(whole)):
            view, first_head = getattr(params, field), index * (2 if field in ("k", "v") else 4)
            assert view.token_bytes == getattr(whole, field).token_bytes
            assert view.data == getattr(groups[0], field).data + first_head * getattr(whole, field).head_bytes


@every_call
def test_a_prepared_call_has_let_go_of_k_and_v(driver, name):
    spec, inputs = CALLS[name].validated(frees_keys=True)
    storages = [weakref.ref(x.untyped_storage()) for x in (inputs.k, inputs.v)]
    call = dispatch.prepare(spec, inputs)
    del inputs
    assert [storage() for storage in storages] == [None, None]
    assert driver.grids == GRIDS[name][:-1]
    assert call.attend().run.backend == "wgmma" and driver.grids == GRIDS[name]


def tensors_held_by(root):
    """Through attributes, containers and closures."""
    seen, pending, found = set(), [root], []
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | RecordingDriver):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, types.FunctionType):
            pending += item.__closure__ or ()
        else:
            pending += gc.get_referents(item)
    return found


@every_call
@pytest.mark.parametrize("large_bytes", [0, head_groups.LARGE_BYTES], ids=["by heads", "whole"])
def test_an_executable_holds_no_tensor_and_names_what_it_launches(driver, monkeypatch, name, large_bytes):
    monkeypatch.setattr(head_groups, "LARGE_BYTES", large_bytes)
    spec, inputs = CALLS[name].validated()
    run(spec, inputs)
    assert executable_of(spec).programs == driver.programs
    assert not tensors_held_by(dispatch.resolve(spec))
    assert tensors_held_by(dispatch.prepare(spec, inputs))


@every_call
@pytest.mark.parametrize("backend", ["wgmma", "mma"])
def test_the_self_test_launches_every_program_of_the_call_and_runs_once(driver, monkeypatch, name, backend):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", backend)
    run(*CALLS[name].validated(), backend)
    assert driver.programs <= driver.self_tested
    driver.self_tested.clear()
    run(*CALLS[name].validated(scale=0.3), backend)
    assert not driver.self_tested


def test_a_short_regrouped_call_is_tested_for_long_runs_too(driver):
    run(*CALLS["shared order"].validated())
    long_runs = RegroupConfig(90, 64, True), "split_long_runs"
    assert long_runs in driver.self_tested - driver.programs


def test_doctor_tests_regrouping(driver):
    for features in doctor.TESTED_FEATURES:
        selftest.SelfTestCase(CPU, "wgmma", PV.FP8, torch.bfloat16, 128, features).error()
    kernels = {kernel for _, kernel in driver.self_tested}
    assert {"sketch_shared", "split_long_runs", "split_short_runs", "fit_summaries", "quantise_summaries"} <= kernels


def test_a_launch_that_fails_gives_way_to_the_next_back_end(driver, monkeypatch):
    def refuse_wgmma(launch, stream, record=driver.record):
        if launch.kernel == "attention_fwd" and launch.config.tiles.wgmma:
            raise KernelError("cuLaunchKernel failed")
        record(launch, stream)

    monkeypatch.delenv("ATTENTION_PATCH_BACKEND")
    monkeypatch.setattr(driver, "record", refuse_wgmma)
    ran = dispatch.run(*CALLS["dense"].validated()).run
    assert (ran.kernel, ran.reason) == ("sage2 on mma", "the wgmma FP8 kernel was set aside: cuLaunchKernel failed")
    assert driver.launches[-1].kernel == "attention_fwd"
