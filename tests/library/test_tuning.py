"""Timing at first use: on a simulated card with a scripted clock, and on a real one."""

import functools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import normal

from attention_patch import attention, last_run
from attention_patch.cli import timings as doctor_timings
from attention_patch.kernels import dispatch, selftest
from attention_patch.kernels.backends.base import OneStep
from attention_patch.kernels.backends.eager import flash3, reference
from attention_patch.kernels.call.validate import Options, validate
from attention_patch.kernels.cards import PV, Architecture, Card
from attention_patch.kernels.planner import machine
from attention_patch.kernels.testing import fp64
from attention_patch.kernels.tuning import race, store, tuner

CPU = torch.device("cpu")
GUESSES = {PV.FP8_HALF: 2.4, PV.INT8: 2.3, PV.FP8: 2.0, PV.FP16: 1.2}


def restart():
    tuner.tuners.clear()
    machine.disabled_kernels.clear()
    dispatch.forget_kernels()


@pytest.fixture(autouse=True)
def timing_on(monkeypatch, tmp_path):
    monkeypatch.delenv(tuner.SWITCH)
    monkeypatch.setattr(store, "cache", SimpleNamespace(folder=lambda: tmp_path / "cache"))
    restart()
    yield
    restart()


class SimulatedCard:
    """The reference stands in for its kernels. Each is built and run, but its time comes from `speeds`."""

    def __init__(self, monkeypatch):
        self.speeds = {"exact": 1, PV.FP8_HALF: 2.2, PV.INT8: 2.6, PV.FP8: 3.0, PV.FP16: 1.5}
        self.slowdown = lambda name: 1
        self.timed = []
        self.seconds = 0
        self._monkeypatch = monkeypatch
        self.set_row()
        card = Card("Simulated", 89, 1)
        for module in (machine, race):
            monkeypatch.setattr(module, "card_of", lambda _: card)
        monkeypatch.setattr(reference, "SPEEDS", GUESSES)
        monkeypatch.setattr(machine, "triton_version", lambda: None)
        monkeypatch.setattr(tuner, "is_timed", lambda _, found, real=tuner.is_timed: real(torch.device("cuda"), found))
        monkeypatch.setattr(race, "KEYS", 128)
        monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: self.seconds))
        monkeypatch.setattr(race, "milliseconds", self._milliseconds)
        for method in ("exact_call", "quantised_call"):
            monkeypatch.setattr(race.Race, method, self._named(getattr(race.Race, method)))

    def set_row(self, **fields):
        row = Architecture("Simulated", {"reference": GUESSES}, 0.005, 1000, **fields)
        self._monkeypatch.setattr(Card, "architecture", row)

    def _named(self, make_call):
        def make(entered, kernel, *others):
            call = functools.cache(make_call(entered, kernel, *others))
            call.name = "exact" if isinstance(kernel, str) else kernel[1]
            return call

        return make

    def _milliseconds(self, call, _repeats):
        self.timed.append(call.name)
        time = 10 / self.speeds[call.name] * self.slowdown(call.name)
        self.seconds += 2 * time / 1000
        return time

    def restart(self):
        restart()
        self.timed.clear()
        self.seconds = 0


@pytest.fixture
def card(monkeypatch):
    return SimulatedCard(monkeypatch)


def plan(mode="auto", tokens=8192, **options):
    x = torch.empty(1, 1, tokens, 128, dtype=torch.bfloat16)
    return dispatch.resolve(validate(x, x, x, Options(mode, **options))[0]).plan


def stored_file():
    return store.path_for(machine.machine_of(CPU))


def test_the_fastest_kernel_runs_and_nothing_else_changes(card):
    q, k, v = normal(1, 1, 128, 2048, 64)
    generator_state = torch.get_rng_state()
    with torch.inference_mode():
        out = attention(q, k, v)
    assert (last_run().kernel, last_run().reason) == ("sage2 on reference", None)
    assert fp64.error(out, fp64.attention(q, k, v)) < 0.05
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert set(card.timed) == {"exact", PV.FP8_HALF, PV.INT8, PV.FP8} and card.seconds < 2
    assert tuner.known_machine(CPU).timings.kernels["reference", PV.INT8] == pytest.approx(2.6)


@pytest.mark.parametrize(
    ("call", "timed"),
    [
        ({"mode": "dense"}, {"exact"}),
        ({"tokens": 16, "mode": "int8", "strict": True}, set()),
        ({"mode": "int8"}, {"exact", PV.INT8}),
        ({"mode": "sla", "strict": True}, {"exact", PV.FP8_HALF, PV.INT8, PV.FP8}),
    ],
)
def test_only_what_decides_the_call_is_timed(card, call, timed):
    plan(**call)
    assert set(card.timed) == timed


def test_a_call_too_short_to_gain_compiles_nothing(card):
    card.speeds["exact"] = 1000
    assert plan(tokens=128).mode == "dense" and set(card.timed) == {"exact"}


@pytest.mark.parametrize(("variable", "value"), [(tuner.SWITCH, "0"), (machine.BACKEND_VARIABLE, "reference")])
def test_the_table_decides_where_timing_is_off_or_a_back_end_is_forced(card, monkeypatch, variable, value):
    assert plan().pv is PV.FP8
    card.restart()
    monkeypatch.setenv(variable, value)
    assert plan().pv is PV.FP8_HALF and not card.timed


def test_a_later_start_reads_the_figures_whatever_the_noise(card):
    assert plan().pv is PV.FP8
    before = stored_file().read_bytes()
    for slowdown in (0.93, 1.1, 3):
        card.restart()
        card.speeds[PV.INT8] = 9
        card.slowdown = lambda _, slowdown=slowdown: slowdown
        assert plan().pv is PV.FP8 and set(card.timed) == {"exact"}
    assert stored_file().read_bytes() == before


@pytest.mark.parametrize("busy_from", [0, 1])
def test_figures_from_a_card_that_was_held_back_are_replaced(card, busy_from):
    if busy_from:
        plan("dense")
    card.slowdown = lambda name: 4 if name is PV.FP8 else 2
    assert plan().pv is PV.INT8
    card.slowdown = lambda _: 1
    assert plan(tokens=9000).pv is PV.INT8
    card.restart()
    assert plan().pv is PV.FP8
    card.restart()
    assert plan().pv is PV.FP8 and set(card.timed) == {"exact"}


def test_unsteady_times_are_not_believed_or_kept(card, caplog):
    card.slowdown = lambda name: 1.1 ** card.timed.count(name) if name is PV.INT8 else 1
    assert plan().pv is PV.FP8_HALF and "busy" in caplog.text and card.seconds < 2
    card.slowdown = lambda _: 1
    assert plan(tokens=9000).pv is PV.FP8_HALF
    card.restart()
    assert plan().pv is PV.FP8


def test_a_clock_that_starts_high_favours_no_kernel(card):
    card.slowdown = lambda name: 0.5 if name is PV.INT8 and card.timed.count(name) <= 2 else 1
    assert plan().pv is PV.FP8


def test_a_few_slow_rounds_do_not_count(card):
    card.slowdown = lambda name: 5 if name is PV.FP8 and card.timed.count(name) % 2 else 1
    assert plan().pv is PV.FP8


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError, torch.AcceleratorError, TypeError])
@pytest.mark.parametrize("failing", ["exact", PV.INT8])
def test_a_failure_to_time_does_not_stop_the_call(card, error, failing):
    def fail(name):
        if name == failing:
            raise error("out of memory")
        return 1

    card.slowdown = fail
    assert plan().pv is PV.FP8_HALF and "out of memory" in tuner.tuners[CPU].problem
    card.restart()
    card.slowdown = lambda _: 1
    assert plan().pv is PV.FP8


def test_a_kernel_that_fails_its_self_test_is_not_timed(card, monkeypatch):
    def build(backend, spec, chosen, right=reference.ReferenceBackend.build):
        executable = right(backend, spec, chosen)
        if chosen.pv is not PV.FP8:
            return executable
        return OneStep(lambda inputs: executable.function(inputs._replace(v=-inputs.v)), frozenset(["wrong"]))

    monkeypatch.setattr(reference.ReferenceBackend, "build", build)
    assert plan().pv is PV.INT8 and PV.FP8 not in card.timed
    assert "self-test" in machine.disabled_kernels[CPU]["reference", PV.FP8]
    assert not any("wrong" in programs for programs in selftest.passed.values())


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda _: "[1]",
        lambda _: "\udcff",
        lambda text: text.replace("FP8_HALF", "FP4"),
        lambda text: json.dumps(json.loads(text) | {"exact": [["sdpa", float("nan")]]}),
        lambda text: json.dumps(json.loads(text) | {"kernels": [["reference", "INT8", "9"]]}),
        lambda text: json.dumps(json.loads(text) | {"kernels": [["reference", "INT8", 10**400]]}),
        lambda text: json.dumps(json.loads(text) | {"exact": [["sdpa", 1e-320]]}),
        lambda text: json.dumps(json.loads(text) | {"exact": [["unheard", 9]]}),
        lambda text: text.replace("reference", "unheard"),
        lambda _: "[" * 100_000,
    ],
)
def test_a_damaged_file_costs_only_a_timing(card, damage):
    plan()
    right = store.load(stored_file())
    stored_file().write_text(damage(stored_file().read_text()), errors="surrogateescape")
    card.restart()
    assert plan().pv is PV.FP8 and store.load(stored_file()) == right


def test_a_folder_that_cannot_be_written_costs_only_a_timing(card, caplog):
    stored_file().parent.touch()
    assert plan().pv is PV.FP8 and "timed at every start" in caplog.text


def test_figures_are_kept_by_card_driver_and_versions(card, monkeypatch):
    found = machine.machine_of(CPU)
    others = [replace(found, card=Card("Other", 89, 1)), replace(found, nvrtc=(9, 9)), replace(found, triton="9")]
    paths = {store.path_for(x) for x in (found, *others)}
    for owner, name, value in ((store, "driver_version", lambda: "9"), (torch, "__version__", "9")):
        monkeypatch.setattr(owner, name, value)
        paths.add(store.path_for(found))
    assert len(paths) == 6


def test_a_process_that_stored_its_figures_first_is_followed(card):
    plan("dense")
    theirs = replace(tuner.tuners[CPU].timings, kernels={("reference", PV.INT8): 5, ("reference", PV.FP16): 1.5})
    store.save(stored_file(), theirs)
    assert plan().pv is PV.INT8
    assert store.load(stored_file()).kernels.items() > theirs.kernels.items()


def test_threads_share_one_timing(card):
    plan()
    alone = len(card.timed)
    stored_file().unlink()
    card.restart()
    with ThreadPoolExecutor(4) as pool:
        plans = list(pool.map(lambda tokens: plan(tokens=tokens), range(8192, 8196)))
    assert {chosen.pv for chosen in plans} == {PV.FP8} and len(card.timed) == alone


def test_neither_a_forecast_nor_a_captured_call_times_anything(card, monkeypatch):
    assert not tuner.known_machine(CPU).timings.exact and not card.timed
    plan()
    card.restart()
    monkeypatch.setattr(tuner, "_is_capturing", lambda: True)
    assert plan().pv is PV.FP8
    assert tuner.known_machine(CPU).timings.kernels and not card.timed


def test_doctor_shows_the_timings_and_redoes_them(card):
    first = doctor_timings.describe(CPU, retime=False)
    assert first["kernels"][0] == {"backend": "reference", "pv": "FP8", "speed": 3.0}
    assert "3.00 times sdpa" in "\n".join(doctor_timings.as_lines(first))
    card.speeds |= {PV.FP8: 2.9, PV.INT8: 4}
    card.restart()
    assert doctor_timings.describe(CPU, retime=False) == first
    again = doctor_timings.describe(CPU, retime=True)
    assert [(row["pv"], row["speed"]) for row in again["kernels"][:2]] == [("INT8", 4), ("FP8", 3)]
    card.restart()
    assert plan().pv is PV.INT8


def test_doctor_keeps_the_figures_if_the_card_is_too_busy_to_redo_them(card):
    first = doctor_timings.describe(CPU, retime=False)
    card.restart()
    card.slowdown = lambda _: 1.1 ** len(card.timed)
    assert doctor_timings.describe(CPU, retime=True) == first | {"problem": "the card is busy"}


@pytest.mark.parametrize("name", flash3.MODULES)
@pytest.mark.parametrize("adds_lse", [False, True])
def test_flash3_is_found_under_either_name(monkeypatch, name, adds_lse):
    def flash_attn_func(q, k, v, softmax_scale, causal):
        views = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*views, scale=softmax_scale, is_causal=causal)
        return (out.transpose(1, 2), None) if adds_lse else out.transpose(1, 2)

    for module in flash3.MODULES:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(flash_attn_func=flash_attn_func))
    monkeypatch.setattr(flash3, "_interface", flash3._interface.__wrapped__)
    assert flash3.interface_for(Card("H100", 90)) and not flash3.interface_for(Card("RTX 5090", 120))
    q, k, v = normal(1, 2, 50, 70, 128)
    assert fp64.error(flash3.attend(q, k, v, None, False), fp64.attention(q, k, v)) < 0.005


def store_a_win_for_flash3():
    """So that it runs however busy the card is."""
    if not flash3.interface_for(Card("H100", 90)):
        pytest.skip("needs FlashAttention-3")
    path = store.path_for(machine.machine_of(torch.device("cuda", 0)))
    store.save(path, tuner.Timings({flash3.NAME: 0.2, "cudnn": 0.1}, {}, 1e6))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("shape", "options", "is_taken"),
    [
        ((2, 4, 1000, 1500, 128), {}, True),
        ((2, 4, 1000, 1000, 128), {"causal": True}, True),
        ((2, 4, 1000, 1500, 128), {"causal": True}, False),
        ((2, 4, 1000, 1500, 80), {}, False),
    ],
)
def test_dense_is_exact_where_flash3_has_won(shape, options, is_taken):
    store_a_win_for_flash3()
    q, k, v = normal(*shape, device="cuda", key_heads=2)
    out = attention(q, k, v, mode="dense", **options)
    visible = torch.ones(shape[2:4], device="cuda").tril(0 if options else shape[3])
    assert (last_run().backend == flash3.NAME) == is_taken
    assert fp64.error(out, fp64.attention(q, k, v, bias=visible.double().log())) < 0.005


@pytest.mark.hopper
def test_hopper_runs_fp8_on_wgmma_busy_or_not():
    q, k, v = normal(1, 12, 16384, 16384, 128, device="cuda")
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    for mode in ("auto", "sla"):
        result = dispatch.resolve(validate(q, k, v, Options(mode))[0])
        assert (result.plan.backend, result.plan.pv) == ("wgmma", PV.FP8)
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    found = tuner.tuners[q.device]
    assert found.problem == "the card is busy" or ("wgmma", PV.FP8) in store.load(found.path).kernels
