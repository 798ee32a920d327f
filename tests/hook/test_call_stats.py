"""The report's times, which come from a sample of the calls. The clock here is made up."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from attention_patch.kernels.cards import Card
from attention_patch.runtime.forecast.forecaster import Forecaster
from attention_patch.runtime.report import call_stats, stopwatch
from attention_patch.runtime.report.call_stats import CallStats
from attention_patch.runtime.report.run_report import report
from attention_patch.runtime.report.unpatched import Baseline
from attention_patch.runtime.run import SamplingRun
from attention_patch.runtime.settings import Settings

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
ROW, FALLBACK = ("sage2 on mma", None), ("the host", "out of memory")


@pytest.fixture
def stats():
    return CallStats()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)
    return clock


@pytest.fixture
def call(stats, clock):
    def call(seconds, kind="self", row=ROW, device=CPU):
        ticket = stats.start(kind, device)
        clock.now += seconds
        stats.count(ticket, row)

    return call


@pytest.fixture
def card(monkeypatch, clock):
    """CUDA events on the made-up clock."""
    card = SimpleNamespace(events=[], is_idle=True, is_capturing=False)

    class Event:
        def __init__(self, enable_timing):
            card.events.append(self)

        def record(self, stream):
            self.time = clock.now

        def query(self):
            return card.is_idle

        def synchronize(self):
            assert card.is_idle, "the host waited for the card"

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: card.is_capturing)
    return card


@pytest.mark.parametrize("blocks", [7, 28, 30, 42, 48])
def test_every_block_is_timed_about_as_often(stats, blocks):
    steps, timed = 10_000, Counter()
    for index in range(blocks * steps):
        _, watch = ticket = stats.start("self", CPU)
        stats.count(ticket, ROW)
        timed[index % blocks] += watch is not None
    # Over four standard deviations.
    assert all(count == pytest.approx(steps * call_stats.LATE_TIMED_SHARE, rel=0.3) for count in timed.values())


def test_kinds_that_share_a_row_are_scaled_apart(stats, call):
    for _ in range(300):
        call(1.0, "self")
        call(0.01, "text")
        call(0.02, "text")
    assert stats.calls == {ROW: 900}
    assert stats.seconds(ROW) == pytest.approx(309, rel=0.002)


def test_slow_first_calls_are_not_scaled_up(stats, call):
    for seconds in [100] + [2] * 7 + [1] * 992:
        call(seconds)
    assert stats.seconds(ROW) == pytest.approx(8 * 2 + 992)


def test_an_only_call_counts_as_it_was(stats, call):
    call(3)
    assert stats.seconds(ROW) == 3


def test_a_fallback_that_missed_the_sample_still_has_a_time(stats, call, monkeypatch):
    monkeypatch.setattr(call_stats, "TIMED_SHARE", 0)
    for index in range(100):
        call(1, row=FALLBACK if index == 50 else ROW)
    assert (stats.seconds(ROW), stats.seconds(FALLBACK)) == pytest.approx((99, 1))


def test_other_accelerators_are_counted_but_not_timed(stats, call):
    call(1, device=torch.device("mps"))
    assert stats.calls == {ROW: 1} and stats.seconds(ROW) is None


def test_events_are_used_again(stats, call, card):
    for _ in range(2000):
        call(0.5, device=CUDA)
    assert len(card.events) <= 2 * (call_stats.EVENTS_IN_FLIGHT + 1)
    assert stats.seconds(ROW) == pytest.approx(1000)


def test_a_busy_card_is_not_waited_for(stats, call, card):
    card.is_idle = False
    for _ in range(2000):
        call(0.5, device=CUDA)
    card.is_idle = True
    assert stats.seconds(ROW) == pytest.approx(1000)


def test_a_capture_holds_no_event(stats, call, card):
    card.is_capturing = True
    call(1, device=CUDA)
    assert not card.events and stats.seconds(ROW) is None


@pytest.fixture
def unpatched(clock):
    def unpatched(*seconds, **facts):
        watches = [stopwatch.Stopwatch(CPU) for _ in seconds]
        for watch, taken in zip(watches, seconds, strict=True):
            watch.start()
            clock.now += taken
            watch.stop()
        return Baseline(watches, **facts)

    return unpatched


def test_the_speed_up_weighs_each_kind_by_its_time_and_flatters_none(stats, call, unpatched):
    for _ in range(10):
        call(1, "self")
        call(0.5, "text")
        call(2, "declined", FALLBACK)
    assert stats.speed_up() is None and stats.uncompared_row("self") == ROW
    stats.compare("self", unpatched(30, 4))
    stats.compare("text", Baseline())
    assert stats.uncompared_row("self") is stats.uncompared_row("text") is None
    assert stats.speed_up() == pytest.approx((4 + 0.5 + 2) / (1 + 0.5 + 2))


def test_a_report_weighs_each_sampler_by_its_time(stats, call, clock, unpatched):
    for seconds in (50, 1, 1, 1):
        call(seconds)
    stats.compare("self", unpatched(5))
    first, other = (SamplingRun(Settings(), CPU, float) for _ in range(2))
    first.stats = stats
    for _ in range(2):
        ticket = other.stats.start("self", CPU)
        clock.now += 2
        other.stats.count(ticket, ROW)
    facts = report(Card("a card"), None, [first, other])
    assert (facts["speed_up"], facts["unpatched_seconds"]) == (3, 24)


def test_layers_that_choose_their_own_attention_each_count_with_it(stats, call, unpatched):
    for block in list(range(30)) * 10:
        if stats.uncompared_row("self"):
            stats.compare("self", unpatched(4 if block < 15 else 1, varies=True))
        call(1)
    assert stats.speed_up() == pytest.approx(2.5, rel=0.2)


@pytest.mark.parametrize(
    ("cards", "forecast_steps", "saved", "speed_up"), [(1, [], 16, 2.6), (2, [], 8, 1.8), (1, [3, 4], 29, 3.9)]
)
def test_the_saving_is_of_the_steps_alone(stats, call, unpatched, cards, forecast_steps, saved, speed_up):
    """Four real steps of 2.5 s, of which attention takes 1 in place of 5."""
    for seconds in (21, 1, 1, 1):
        call(seconds)
    stats.compare("self", unpatched(6, 5, is_new=True))
    run = SamplingRun(Settings(), CPU, float)
    run.stats, run.seconds = stats, 100 + 20 + 11 + 10
    stats.loading_seconds, stats.parallel_cards = 100, set(range(cards))
    run.forecaster = Forecaster(0.5, [1] * (5 + len(forecast_steps)))
    run.forecaster.forecast_steps, run.forecaster.real_seconds = forecast_steps, [33.5, 2.5, 2.5, 2.5]
    facts = report(Card("a card"), run.settings, [run])
    assert (facts["seconds_saved"], facts["sampling_speed_up"], facts["setup_seconds"]) == (saved, speed_up, 31)
    assert facts["summary"].startswith(f"Saved about {saved}.0 s: sampling ran {speed_up} times as fast.")
