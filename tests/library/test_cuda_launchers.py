"""What the CUDA back ends launch, and with which arguments. The recording driver checks every pointer."""

import gc
import itertools
import types
import weakref
from typing import NamedTuple

import pytest
import recording_driver
import torch
from recording_driver import RecordingDriver, pointers

from attention_patch import KernelError, attention, last_run
from attention_patch.cli import doctor
from attention_patch.kernels import dispatch, selftest
from attention_patch.kernels.backends.cuda import head_groups
from attention_patch.kernels.backends.cuda.config import RegroupConfig
from attention_patch.kernels.backends.cuda.sparse.config import PACK_THREADS, RANK_THREADS
from attention_patch.kernels.backends.cuda.sparse.launcher import Pass
from attention_patch.kernels.backends.cuda.variants import all_variants
from attention_patch.kernels.call.linear_branch import LinearBranch
from attention_patch.kernels.call.validate import Options, validate, validate_trained, validate_varlen
from attention_patch.kernels.cards import PV, Card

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
    "query mask": Call(mask=(2, 4, 500, 1000)),
    "wide": Call(head_dim=160),
    "top-k": Call(TOP_K),
    "summaries": Call(sla(regroup=False, keep=((0, 19),))),
    "shared order": Call(sla(skipped="drop"), (2, 2, 2, 1000, 1000), mask=(1000,)),
    "separate orders": Call(sla(skipped="drop", block_size=(64, 64))),
    "units": Call(sla(), (1, 1, 1, 5000, 5000)),
    "masked units": Call(sla(keep=((0, 19),), return_lse=True), (2, 4, 2, 1000, 1000), mask=(1000,)),
    "units in separate orders": Call(sla(), (1, 2, 1, 300, 2100), head_dim=44, dtype=torch.float32),
    "max_error": Call(sla(max_error=0.1), (1, 2, 2, 1000, 1000)),
    "max_error with a trial": Call(sla(max_error=0.1), (1, 1, 1, 12288, 1000)),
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


def sorting(sketches, segments, *long_levels):
    """Each level has its runs and their threads."""
    long_runs = [("split_long_runs", *level) for level in long_levels]
    return [*[("sketch_tokens", sketches, 256)] * bool(sketches), *long_runs, ("sort_segments", segments, 32)]


def measuring(key_heads, exact_rows, splits):
    """What precedes the sort where units are gathered. `exact_rows` are those of all heads."""
    exact = [("attend_exact_rows", exact_rows // 64 * splits, 128), ("merge_splits", exact_rows // 4, 128)]
    return [("fit_probes", 2 * key_heads, 128), *exact, ("choose_scales", key_heads, 1024)]


def ranking(nodes, sample_tiles, sample_rows, ctas, queries):
    samples = [("sparse_fwd", sample_tiles, 384), ("merge_splits", sample_rows // 4, 128)]
    crowded = "attend_crowded_heads", -(-queries // 64), 128
    return [("pack_nodes", nodes, PACK_THREADS), ("rank_units", ctas, RANK_THREADS), *samples, crowded]


def finishing(heads, queries):
    return [("add_loud_tokens", heads * -(-queries // 512), 128), ("measure_error", heads, 1024)]


def sparse_pass(selecting_ctas):
    return [("select_units", selecting_ctas, 256), ("sparse_fwd", 12, 384)]


LONG_SORT = sorting(0, 20, (1, 320), (2, 160), (4, 96), (8, 64), (16, 64))
# On wgmma. Even work gets a persistent CTA on each of the 12 multiprocessors, and uneven work a CTA for each block.
GRIDS = {
    "dense": [*packing(32, 256), ("attention_fwd", 12, 512)],
    "masked": [*packing(32, 256), ("attention_fwd", 12, 512)],
    "causal": [*packing(32, 256), ("attention_fwd", 24, 512)],
    "varlen": [*packing(20, 384), ("attention_fwd", 20, 512)],
    "block_mask": [*packing(64, 256, ("select_masked_blocks", 4, 256), threads=128), ("attention_fwd", 32, 384)],
    "query mask": [
        ("pack_mask", 256, 256),
        *packing(32, 256, ("select_masked_blocks", 4, 256)),
        ("attention_fwd", 32, 384),
    ],
    "wide": [*packing(64, 1024, threads=128), ("attention_fwd", 12, 384)],
    "top-k": [*packing(32, 256, ("select_topk_blocks", 8, 256)), ("attention_fwd", 12, 384)],
    "summaries": [
        *packing(36, 256, ("select_topk_blocks", 8, 256)),
        ("quantise_summaries", 8, 256),
        ("attention_fwd", 32, 384),
    ],
    "shared order": [
        ("fit_probes", 8, 128),
        *sorting(8, 16, (4, 64), (8, 64)),
        *packing(32, 256, ("select_topk_blocks", 4, 256)),
        ("attention_fwd", 12, 384),
    ],
    "separate orders": [
        ("fit_probes", 8, 128),
        *sorting(8, 16, (4, 64), (8, 64)),
        *sorting(8, 16, (8, 64)),
        *packing(64, 256, ("select_topk_blocks", 8, 256), threads=128),
        ("attention_fwd", 24, 256),
    ],
    "units": [*measuring(1, 256, 9), *LONG_SORT, *ranking(20, 3, 112, 3, 5000), *sparse_pass(5), *finishing(1, 5000)],
    "masked units": [
        *measuring(4, 1536, 1),
        *sorting(0, 16, (4, 64), (8, 64)),
        *ranking(16, 8, 352, 8, 1000),
        *sparse_pass(6),
        *finishing(8, 1000),
    ],
    "units in separate orders": [
        *measuring(1, 512, 4),
        *sorting(5, 9, (1, 160), (2, 96), (4, 64), (8, 64)),
        *sorting(2, 4, (2, 64)),
        *ranking(9, 4, 76, 2, 300),
        ("select_units", 1, 256),
        ("sparse_fwd", 6, 384),
        *finishing(2, 300),
    ],
    "max_error": [
        *measuring(2, 512, 2),
        *sorting(0, 8, (2, 64), (4, 64)),
        *ranking(8, 2, 96, 2, 1000),
        *[*sparse_pass(2), *finishing(2, 1000)] * 3,
        ("attention_fwd", 12, 512),
        *finishing(2, 1000),
    ],
    "max_error with a trial": [
        *measuring(1, 256, 2),
        *sorting(2, 4, (1, 64), (2, 64)),
        *sorting(24, 48, (12, 512), (12, 512), (2, 384), (4, 192), (8, 96), (16, 64), (32, 64)),
        *ranking(4, 2, 224, 6, 12288),
        *sparse_pass(12),
        ("measure_error", 1, 1024),
        *[*sparse_pass(12), *finishing(1, 12288)] * 3,
        ("attention_fwd", 12, 512),
        *finishing(1, 12288),
    ],
    "trained": [
        ("linear_kv_sums", 16, 128),
        ("linear_project_means", 32, 128),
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
    "query mask": {"block_mask", "mask_tiles", "key_bias", "block_lists"},
    "top-k": {"block_lists"},
    "summaries": SUMMARIES,
    "shared order": ORDERS | {"key_bias"},
    "separate orders": ORDERS,
    "trained": LINEAR,
    "padded and trained": LINEAR,
}
OF_UNITS = [name for name, grids in GRIDS.items() if grids[-1][0] == "measure_error"]
every_call = pytest.mark.parametrize("name", CALLS)
on_whole_tiles = pytest.mark.parametrize("name", [name for name in CALLS if name not in OF_UNITS])
on_units = pytest.mark.parametrize("name", OF_UNITS)


def run(spec, inputs, backend="wgmma"):
    out, lse, ran = dispatch.run(spec, inputs)[:3]
    assert (ran.backend, ran.reason) == (backend, None)
    assert (out.shape, out.dtype, lse is not None) == (inputs.q.shape, inputs.q.dtype, spec.return_lse)
    return out, lse


def executable_of(spec):
    return dispatch.resolve(spec)._executable


@on_whole_tiles
def test_kernels_grids_and_arguments(driver, name):
    spec, inputs = CALLS[name].validated()
    run(spec, inputs)
    assert driver.grids == GRIDS[name]
    last = driver.launches[-1]
    assert set(pointers(last.params)) == ALWAYS | POINTERS.get(name, set())
    assert (last.smem_bytes, last.params.tile_bytes) == (last.config.smem_bytes, last.config.tile_bytes)
    assert (last.params.causal, last.params.scale) == (spec.causal, pytest.approx(spec.q.shape[3] ** -0.5))
    assert last.config.tiles.bf16 == (spec.q.dtype != torch.float16)


@on_units
def test_kernels_grids_and_arguments_on_units(driver, name):
    spec, inputs = CALLS[name].validated()
    run(spec, inputs)
    assert driver.grids == GRIDS[name]
    launches = driver.of("sparse_fwd")
    passes = [Pass.SAMPLE, *[Pass.TRIAL] * ("trial" in name), *[Pass.FULL] * (3 if spec.max_error else 1)]
    assert [(launch.params.launch, launch.params.phase) for launch in launches] == list(enumerate(passes))
    assert [launch.params.is_last_round for launch in launches[:-1]] == [False] * (len(passes) - 1)
    last = launches[-1]
    assert (last.params.is_last_round, last.params.max_error) == (
        bool(spec.max_error),
        pytest.approx(spec.max_error or 0),
    )
    assert (last.smem_bytes, last.params.base.scale) == (last.config.smem_bytes, pytest.approx(spec.q.shape[3] ** -0.5))
    assert last.params.returns_lse == spec.return_lse
    optional = {"base.key_bias", "queries.order", "queries.visible"}
    assert set(pointers(last.params)) & optional == (optional if "masked" in name else set())


def test_each_level_of_long_runs_follows_the_last(driver):
    run(*CALLS["units"].validated())
    assert [launch.params.level for launch in driver.of("split_long_runs", "sort_segments")] == list(range(6))


def test_the_dense_kernel_takes_the_heads_that_max_error_leaves_it(driver):
    run(*CALLS["max_error"].validated())
    sparse, dense = driver.of("sparse_fwd")[-1].params, driver.of("attention_fwd")[0].params
    assert (dense.tiles, dense.tile_bytes, dense.query_order.data) == (sparse.base.tiles, sparse.base.tile_bytes, None)
    assert (dense.skipped_heads.data, dense.skipped_heads.head_bytes) == (sparse.states + 16, 24)
    assert driver.launches[-1].params.phase == Pass.DENSE


def test_an_order_that_is_given_is_read_in_place_and_nothing_is_sorted(driver):
    spec, inputs = CALLS["units"].validated()
    order = dispatch.run(spec, inputs).order
    driver.launches.clear()
    assert dispatch.run(spec, inputs._replace(order=order)).order is order
    assert driver.grids == [grid for grid in GRIDS["units"] if grid not in LONG_SORT]
    base = driver.launches[-1].params.base
    assert base.query_order.data == base.key_order.data == order.data_ptr()


@on_units
def test_mma_gathers_alike_and_has_a_cta_for_each_block(driver, monkeypatch, name):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "mma")
    spec, inputs = CALLS[name].validated()
    run(spec, inputs, "mma")
    for grid, on_wgmma in zip(driver.grids, GRIDS[name], strict=True):
        assert grid[0] == on_wgmma[0] and (grid == on_wgmma or grid[0].endswith("fwd"))
    batch, heads, queries, _ = spec.q.shape
    last = driver.of("sparse_fwd")[-1]
    assert (last.ctas, last.threads) == (batch * heads * -(-queries // 128), 256)


@on_whole_tiles
def test_mma_prepares_alike_and_has_a_cta_for_each_block(driver, monkeypatch, name):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "mma")
    spec, inputs = CALLS[name].validated()
    run(spec, inputs, "mma")
    assert driver.grids[:-1] == GRIDS[name][:-1]
    (batch, heads, queries, _), block_m = spec.q.shape, driver.launches[-1].config.block_m
    blocks = queries // block_m + spec.sequences.batch if spec.sequences else batch * -(-queries // block_m)
    assert driver.grids[-1] == ("attention_fwd", heads * blocks, 2 * block_m)


@pytest.mark.parametrize("name", ["shared order", "separate orders", "units", "units in separate orders"])
def test_attention_follows_the_orders_that_were_sorted(driver, name):
    run(*CALLS[name].validated())
    sorts = [launch.params.order.data for launch in driver.of("sort_segments")]
    params = driver.launches[-1].params
    params = getattr(params, "base", params)
    assert (params.key_order.data, params.query_order.data) == (sorts[0], sorts[-1])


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
    "regrouped": Call(sla(skipped="drop"), LARGE),
    "trained": Call(TOP_K, LARGE, is_trained=True),
    "padded": Call(shape=LARGE, head_dim=44, dtype=torch.float32),
}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_a_large_call_takes_a_few_heads_at_a_time(driver, monkeypatch, name):
    monkeypatch.setattr(head_groups, "LARGE_BYTES", 0)
    monkeypatch.setattr(head_groups, "_heads_at_once", lambda *_: 2)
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


def test_a_large_call_on_units_takes_every_head_once_and_joins_their_results(driver, monkeypatch):
    monkeypatch.setattr(head_groups, "LARGE_BYTES", 0)
    spec, inputs = Call(sla(), (1, 22, 11, 1000, 1000)).validated()
    order = torch.zeros(1, 11, 1000, dtype=torch.int32)
    result = dispatch.run(spec, inputs._replace(order=order))
    assert (result.order.shape, result.measurement.heads.shape) == (order.shape, (1, 22, 3))
    groups = [launch.params.base for launch in driver.of("measure_error")]
    first_heads = [0, *itertools.accumulate(base.key_heads for base in groups)]
    assert len(groups) > 1 and first_heads.pop() == 11
    for base, head in zip(groups, first_heads, strict=True):
        own = inputs.q[0, 2 * head], inputs.k[0, head], result.out[0, 2 * head], order[0, head]
        assert [view.data for view in (base.q, base.k, base.out, base.key_order)] == [x.data_ptr() for x in own]


@pytest.mark.parametrize("backend", ["wgmma", "mma"])
@pytest.mark.parametrize(
    ("options", "share"),
    [(SAGE2, 0.3), (TOP_K, 0.3), (Options("sla"), 0.35), (Options("sla", sparsity=0.5, max_error=0.1), 0.35)],
    ids=["dense", "top-k", "units", "max_error"],
)
def test_scratch_space_at_720p(driver, monkeypatch, backend, options, share):
    """No page of these tensors is ever touched."""
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", backend)
    monkeypatch.setattr(recording_driver, "CARD", Card("H100", 90, 132))
    spec, inputs = Call(options, (1, 40, 40, 75600, 75600), head_dim=128).validated()
    out, _ = run(spec, inputs, backend)
    assert 0 < driver.peak_bytes - 4 * out.nbytes <= share * out.nbytes


@every_call
def test_a_prepared_call_has_let_go_of_k_and_v(driver, name):
    spec, inputs = CALLS[name].validated(frees_keys=True)
    storages = [weakref.ref(x.untyped_storage()) for x in (inputs.k, inputs.v)]
    call = dispatch.prepare(spec, inputs)
    del inputs
    assert [storage() for storage in storages] == [None, None]
    first_left = [grid[0] for grid in GRIDS[name]].index("select_units" if name in OF_UNITS else "attention_fwd")
    assert driver.grids == GRIDS[name][:first_left]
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


@pytest.mark.parametrize("name", ["shared order", "masked units"])
def test_a_short_regrouped_call_is_tested_for_long_runs_too(driver, name):
    run(*CALLS[name]._replace(shape=(2, 2, 2, 256, 256), mask=(256,)).validated(keep=()))
    assert (RegroupConfig(90, 64, True), "split_long_runs") in driver.self_tested - driver.programs


@pytest.mark.parametrize(("backend", "pv"), [("wgmma", PV.FP8), ("mma", PV.INT8)])
def test_doctor_tests_every_kernel_of_sla(driver, backend, pv):
    for features in doctor.TESTED_FEATURES:
        selftest.SelfTestCase(CPU, backend, pv, torch.bfloat16, 128, features).error()
    every = {(variant.source, kernel) for variant in all_variants(90, backend, pv) for kernel in variant.kernels}
    untested = every - {(config.source, kernel) for config, kernel in driver.self_tested}
    assert {kernel for _, kernel in untested} == {"linear_kv_sums", "linear_project_means"}


@every_call
@pytest.mark.parametrize("backend", ["wgmma", "mma"])
def test_a_call_launches_only_the_variants_that_are_listed(driver, monkeypatch, name, backend):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", backend)
    spec, inputs = CALLS[name].validated()
    run(spec, inputs, backend)
    assert {config for config, _ in driver.programs} <= set(all_variants(90, backend, dispatch.resolve(spec).plan.pv))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "wide"])
def test_turing_launches_its_own_variants_in_its_shared_memory_after_their_self_test(driver, monkeypatch, name):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "mma75")
    monkeypatch.setattr(recording_driver, "CARD", Card("T4", 75, 40))
    call = CALLS[name]._replace(head_dim=128)
    run(*call.validated(mode="sla" if call.options.mode == "sla" else "int8"), "mma75")
    configs = {config for config, _ in driver.programs}
    assert configs <= set(all_variants(75, "mma75", PV.INT8))
    assert all(config.defines["TURING"] and max(config.kernels.values()) < 64 * 1024 for config in configs)
    assert driver.programs <= driver.self_tested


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
