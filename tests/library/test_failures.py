"""A kernel that is wrong, does not compile, does not launch or runs out of memory is never silent."""

import functools
import json
import logging
import weakref
from unittest import mock

import pytest
import torch
from support import CARD, MAX_ERROR, normal, on_query_masks

from attention_patch import KernelError, attention, last_run
from attention_patch.cli import doctor
from attention_patch.cli.main import main
from attention_patch.kernels import dispatch, record, selftest
from attention_patch.kernels.backends import TRAINED
from attention_patch.kernels.backends.cuda.config import AttentionConfig
from attention_patch.kernels.backends.cuda.jit import programs
from attention_patch.kernels.backends.eager import (
    loud_tokens,
    reference,
    regroup,
    unit_packing,
    unit_routing,
)
from attention_patch.kernels.cards import PV, Architecture, Card
from attention_patch.kernels.testing import fp64


def forget_programs():
    selftest.passed.clear()
    programs.module.cache_clear()
    dispatch.forget_kernels()


@pytest.fixture
def untested():
    forget_programs()
    yield
    forget_programs()


def test_a_fallback_is_exact_recorded_and_logged_once(caplog):
    record._warn_once.cache_clear()
    q, k, v = normal(1, 2, 100, 300, 64)
    with caplog.at_level(logging.WARNING):
        outputs = [attention(q, k, v, mode="sage2++") for _ in range(2)]
    assert fp64.error(outputs[0], fp64.attention(q, k, v)) < 0.005
    assert (last_run().requested, last_run().mode) == ("sage2++", "dense") and "CPU" in last_run().reason
    assert len(caplog.records) == 1
    with pytest.raises(KernelError, match="CPU"):
        attention(q, k, v, mode="sage2++", strict=True)


@pytest.mark.parametrize("error", [KernelError, torch.cuda.OutOfMemoryError, torch.AcceleratorError])
def test_the_fallback_keeps_the_mask(monkeypatch, error):
    def fail(*_):
        raise error("out of memory")

    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    monkeypatch.setattr(reference, "attend", fail)
    (q, k, v), mask = normal(1, 2, 100, 300, 64), torch.arange(300) < 100
    assert (
        fp64.error(attention(q, k, v, mode="sage2", mask=mask), fp64.attention(q, k[:, :, mask], v[:, :, mask])) < 0.005
    )
    assert "memory" in last_run().reason
    with pytest.raises(error, match="out of memory"):
        attention(q, k, v, mode="sage2", strict=True)


def test_the_scratch_space_is_given_back_before_the_fallback_runs(monkeypatch):
    def fail(*_):
        scratch = torch.empty(1)
        events.append(weakref.ref(scratch))
        raise torch.cuda.OutOfMemoryError

    events = []
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    monkeypatch.setattr(reference, "attend", fail)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append(events[-1]() is None))
    attention(*normal(1, 2, 100, 300, 64), mode="sage2")
    assert events[1:] == [True] and last_run().mode == "dense"


FEATURES = [{}, {"sequences": True}, {"skipped": "drop"}, {"skipped": "summarize"}]
FEATURES += [{"causal": True, "mask": True, "block_mask": True}]
FEATURES += [{"skipped": "summarize", "regroup": True, "mask": True}, {"skipped": "drop", "regroup": True}]
FEATURES += [{"skipped": "summarize", "regroup": True, "one_order": True, "mask": mask} for mask in (False, True)]
FEATURES += [{"skipped": "summarize", "regroup": True, "bounded": True}]
FEATURES += [{"skipped": "summarize", "block_size": (64, 64)}, {"block_mask": True, "block_size": (128, 64)}]
FEATURES += [{"skipped": "drop", "block_size": (128, 64), "feature_map": name} for name in ("softmax", "relu")]


def assert_passes_with_room(case):
    """Other cards round a little differently, and a false failure would cost their owners the kernel."""
    shares = {"MAX_ERROR": 0.7, "MAX_TRAINING_ERROR": 0.5, "MAX_ROW_ERROR": 0.4, "MAX_GAIN_ERROR": 0.55}
    with mock.patch.multiple(selftest, **{name: share * getattr(selftest, name) for name, share in shares.items()}):
        assert case.error() < selftest.MAX_ERROR


def without_its_last_row(out, head=-1):
    out = out.clone()
    out[0, head, -1] = 0
    return out


WRONG_OUTPUTS = [
    lambda out: out * torch.nan,
    lambda out: out.roll(1, 3),
    lambda out: out * 1.05,
    lambda out: out * 0.95,
    without_its_last_row,
    # The other heads may have loud values, beside which this row is small.
    functools.partial(without_its_last_row, head=0),
    functools.partial(without_its_last_row, head=1),
]


@pytest.mark.parametrize(
    "features", [pytest.param(x, marks=[pytest.mark.slow] * ("one_order" in x)) for x in FEATURES], ids=str
)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_self_test_passes_right_kernels_with_room_and_fails_wrong_ones(kernel, features, head_dim):
    if "one_order" in features:
        kernel.take_turn(head_dim // 64 + features["mask"])
    device, state = torch.empty(0, device=kernel.device).device, torch.get_rng_state()
    case = selftest.SelfTestCase(
        device, kernel.backend, kernel.pv, torch.bfloat16, head_dim, selftest.Features(**features)
    )
    output = case.run(case.inputs)
    case.run = lambda _: output
    assert_passes_with_room(case)
    assert torch.equal(state, torch.get_rng_state())
    spoiled = [output._replace(out=spoil(output.out)) for spoil in WRONG_OUTPUTS]
    if output.heads is not None:
        assert (output.heads[0, :, 2] == 0).tolist() == [False, False, True], "only the last head is crowded"
        spoiled += [output._replace(heads=output.heads * factor) for factor in (0, 0.5, 2, torch.nan)]
        for factor in (0.8, 1.25):
            case.run = lambda _, factor=factor: output._replace(heads=output.heads * factor)
            assert case.error() < selftest.MAX_ERROR
    for wrong in spoiled:
        case.run = lambda _, wrong=wrong: wrong
        with pytest.raises(KernelError, match="self-test"):
            case.error()


@on_query_masks
@pytest.mark.parametrize(("head_dim", "has_mask"), [(64, True), (256, True), (256, False)])
def test_the_self_test_covers_query_masks_and_wide_heads(kernel, head_dim, has_mask):
    if head_dim > (kernel.limits.max_head_dim or head_dim):
        pytest.skip("this kernel takes no wide heads")
    device, features = torch.empty(0, device=kernel.device).device, selftest.Features(query_mask=has_mask)
    case = selftest.SelfTestCase(device, kernel.backend, kernel.pv, torch.bfloat16, head_dim, features)
    assert_passes_with_room(case)
    if has_mask:
        case.run = lambda inputs, run=case.run: run(inputs._replace(mask=inputs.mask.where(inputs.mask < -1, 0)))
        with pytest.raises(KernelError, match="self-test"):
            case.error()


@pytest.mark.parametrize("part", ["output", "output without gradients", "gradient"])
def test_the_self_test_of_training_passes_right_kernels_with_room_and_fails_wrong_ones(device, part):
    def run_wrongly(spoil, inputs):
        if part == "gradient" and torch.is_grad_enabled():
            inputs = inputs._replace(v=inputs.v.clone())
            inputs.v.register_hook(spoil)
        output = run(inputs)
        if part == ("output" if torch.is_grad_enabled() else "output without gradients"):
            return output._replace(out=output.out + (spoil(output.out) - output.out).detach())
        return output

    backend = TRAINED[0 if device == "cuda" else -1].name
    features = selftest.Features("drop", (128, 64), feature_map="softmax")
    case = selftest.SelfTestCase(torch.empty(0, device=device).device, backend, None, torch.bfloat16, 64, features)
    assert_passes_with_room(case)
    run = case.run
    for spoil in WRONG_OUTPUTS:
        case.run = functools.partial(run_wrongly, spoil)
        with pytest.raises(KernelError, match="self-test"):
            case.error()


def break_summary_masks(monkeypatch, level, masked):
    """Either a level of summaries is lost, or it counts beside the keys that it stands for."""

    def listed(units, routes, block, right=unit_routing.listed):
        numbers, masks = right(units, routes, block)
        levels = (numbers >= 16 * units.nodes).int() + (numbers >= 17 * units.nodes)
        return numbers, masks.masked_fill(levels[:, None] == level, masked)

    monkeypatch.setattr(unit_routing, "listed", listed)


def ignore_the_key_mask(monkeypatch):
    monkeypatch.setattr(loud_tokens, "key_bias", lambda _: None)


WRONG_UNITS = {
    "no fine summaries": functools.partial(break_summary_masks, level=1, masked=True),
    "fine summaries twice": functools.partial(break_summary_masks, level=1, masked=False),
    "no coarse summaries": functools.partial(break_summary_masks, level=2, masked=True),
    "coarse summaries twice": functools.partial(break_summary_masks, level=2, masked=False),
    "no key mask": ignore_the_key_mask,
    "no loud tokens": lambda monkeypatch: monkeypatch.setattr(loud_tokens.LoudTokens, "add_to", lambda *x: x[2:]),
    "no sorting": lambda monkeypatch: monkeypatch.setattr(regroup, "_split_runs", lambda _, order, *__: order),
}


@functools.cache
def case_on_units(one_order):
    """Shared, because its exact attention is slow."""
    features = selftest.Features("summarize", regroup=True, one_order=one_order, mask=True)
    return selftest.SelfTestCase(torch.device("cpu"), "reference", PV.FP8, torch.bfloat16, 64, features)


@pytest.mark.parametrize("fault", WRONG_UNITS)
@pytest.mark.parametrize("one_order", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_self_test_fails_each_part_of_units_that_is_wrong(monkeypatch, fault, one_order):
    case = case_on_units(one_order)
    WRONG_UNITS[fault](monkeypatch)
    with pytest.raises(KernelError, match="against exact attention"):
        case.error()


def edit_source(monkeypatch, name, old, new):
    assert old in programs.sources()[name]
    edited = programs.sources() | {name: programs.sources()[name].replace(old, new)}
    monkeypatch.setattr(programs, "sources", lambda: edited)


def miscompile(monkeypatch):
    edit_source(monkeypatch, "ptx/sm90.cuh", b"make_smem_desc<KLayout>(tile, k)", b"make_smem_desc<KLayout>(tile, 0)")


def zero_the_last_row(monkeypatch):
    edit_source(monkeypatch, "attention/epilogue.cuh", b"HAS_MASK && row_sum[r] == 0", b"8 * r + 1 == rows_left")


def enlarge_the_output(monkeypatch):
    edit_source(monkeypatch, "attention/epilogue.cuh", b"__fdividef(1.f, row_sum", b"__fdividef(1.05f, row_sum")


def break_the_source(monkeypatch):
    edit_source(monkeypatch, "ptx/common.cuh", b"typedef", b"not C++")


def break_the_launch(monkeypatch):
    monkeypatch.setattr(AttentionConfig, "threads", 4096)


@pytest.mark.parametrize("sabotage", [miscompile, zero_the_last_row, enlarge_the_output, break_the_source])
def test_the_sabotage_still_finds_its_line(sabotage, monkeypatch):
    before = programs.sources()
    sabotage(monkeypatch)
    assert programs.sources() != before


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sabotage", "cause", "next_best"),
    [
        (miscompile, "self-test", "mma"),
        (zero_the_last_row, "self-test", "triton"),
        (enlarge_the_output, "self-test", "triton"),
        (break_the_source, "NVRTC", "triton"),
        (break_the_launch, "cuLaunch", "triton"),
    ],
)
def test_a_broken_kernel_is_set_aside(sabotage, cause, next_best, monkeypatch, untested, caplog):
    q, k, v = normal(1, 2, 300, 500, 64, device="cuda")
    sabotage(monkeypatch)
    assert fp64.error(attention(q, k, v, mode="sage2", strict=True), fp64.attention(q, k, v)) <= MAX_ERROR
    assert last_run().backend == next_best and cause in last_run().reason and cause in caplog.text
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "wgmma")
    with pytest.raises(KernelError, match=cause):
        attention(q, k, v, mode="sage2", strict=True)
    assert fp64.error(attention(q, k, v, mode="sage2"), fp64.attention(q, k, v)) < 0.005
    assert last_run().mode == "dense" and cause in last_run().reason


@pytest.mark.hopper
def test_really_running_out_of_scratch_space(monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "wgmma")
    q, k, v = (torch.randn(1, 16, n, 128, device="cuda", dtype=torch.bfloat16) for n in (2048, 131072, 131072))
    mask = torch.arange(131072, device="cuda") < 1000
    attention(q, k, v, mode="sage2", mask=mask)
    assert last_run().backend == "wgmma"
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + k.nbytes / 8
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        out = attention(q, k, v, mode="sage2", mask=mask)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in last_run().reason
    assert fp64.error(out, fp64.attention(q, k[:, :, :1000], v[:, :, :1000])) < 0.005


def test_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    card = report["cards"][0]
    assert (card["name"], card["family"], report["versions"]["torch"]) == (CARD.name, CARD.family, torch.__version__)
    assert list(card["modes"]) == ["auto", "dense", "sage2", "sage2++", "int8", "sla"]
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert CARD.name in text and all(f"{row['runs']} on {row['backend']}" in text for row in card["modes"].values())


@pytest.mark.gpu
def test_doctor_passes_every_kernel_of_this_card():
    results = [test["result"] for test in doctor.report()["cards"][0]["self_tests"]]
    assert results and results == ["passed"] * sum(map(len, CARD.architecture.kernels.values()))


def test_doctor_tests_each_kernel_and_finds_one_that_regroups_wrongly(capsys, monkeypatch):
    def wrong_in_int8_after_regrouping(packed, *arguments, right=unit_packing.PackedUnits.attend):
        out, lse = right(packed, *arguments)
        return -out if packed._pv is PV.INT8 else out, lse

    architecture = Architecture("Simulated", {"reference": {PV.FP8: 1, PV.INT8: 2}})
    monkeypatch.setattr(Card, "architecture", architecture)
    monkeypatch.setattr(reference, "SPEEDS", architecture.kernels["reference"])
    monkeypatch.setattr(unit_packing.PackedUnits, "attend", wrong_in_int8_after_regrouping)
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    assert main(["doctor", "--json"]) == 1
    card = json.loads(capsys.readouterr().out)["cards"][0]
    fp8, int8 = card["self_tests"]
    assert (fp8["pv"], fp8["result"]) == ("FP8", "passed") and 0.01 < fp8["error"] < selftest.MAX_ERROR
    assert (int8["pv"], int8["result"]) == ("INT8", "failed") and "self-test" in int8["reason"]
    assert card["modes"]["sla"]["pv"] == "FP8" and "INT8 kernel was set aside" in card["modes"]["sla"]["reason"]


@pytest.mark.hopper
def test_doctor_shows_a_kernel_that_fails(capsys, monkeypatch, untested):
    miscompile(monkeypatch)
    assert main(["doctor", "--json"]) == 1
    card = json.loads(capsys.readouterr().out)["cards"][0]
    assert {test["backend"] for test in card["self_tests"] if test["result"] == "failed"} == {"wgmma"}
    assert card["modes"]["sla"]["backend"] == "mma" and PV.FP8.value in card["modes"]["sla"]["reason"]
