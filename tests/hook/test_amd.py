"""How an AMD card is recognised, and which of the node's calls it runs on the Triton kernel."""

from types import SimpleNamespace

import pytest
import torch

from attention_patch.kernels import cards, dispatch
from attention_patch.kernels.backends.triton.backend import TritonTrainingBackend
from attention_patch.kernels.call.validate import Options
from attention_patch.kernels.cards import PV, Card
from attention_patch.kernels.planner.machine import Machine
from attention_patch.kernels.planner.plan import TYPICAL_SHAPE, Refusal
from attention_patch.kernels.planner.timings import Timings
from attention_patch.runtime import request, run
from attention_patch.runtime.report import verdict
from attention_patch.runtime.settings import Settings

RADEON = Card("Radeon", None, 48, "gfx1100")


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("gfx1100", "RDNA 3"),
        ("gfx1102", "RDNA 3"),
        ("gfx1151", "RDNA 3"),
        ("gfx1201", "RDNA 4"),
        ("gfx942:sramecc+:xnack-", "CDNA 3"),
        ("gfx90a:sramecc+:xnack-", "none"),
        ("gfx1030", "none"),
        ("gfx1250", "none"),
    ],
)
def test_the_instruction_set_decides_and_not_the_numbers_that_look_like_hoppers(monkeypatch, name, family):
    properties = SimpleNamespace(name="AMD", major=9, minor=0, multi_processor_count=104, gcnArchName=name)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    card = cards.card_of.__wrapped__(torch.device("cuda", 0))
    assert (card.sm, card.family) == (None, family) and ":" not in card.gfx
    assert list(card.architecture.kernels) == ([] if family == "none" else ["triton"])
    assert card.architecture.needs_timing == (family != "none")


@pytest.fixture
def submit(monkeypatch):
    """Makes the node's call on a card that is not there. Returns the plan that would be launched, or the refusal."""

    def launch(spec, _):
        kernel = dispatch.resolve(spec)
        return kernel if isinstance(kernel, Refusal) else kernel.plan

    def submit(mode, speed=None, card=RADEON, triton="3.6.0", shape=TYPICAL_SHAPE):
        timings = Timings({"flash": 45}, {("triton", PV.FP16): speed}) if speed else Timings()
        machine = Machine(card, None, triton, timings=timings)
        monkeypatch.setattr(request, "card_of", lambda _: card)
        monkeypatch.setattr(dispatch, "timed_machine", lambda *_: machine)
        monkeypatch.setattr(dispatch, "attempt", launch)
        dispatch.forget_kernels()
        x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        call = SimpleNamespace(own_memory=None, q=x, k=x, v=x, mask=None)
        return request.Request(Options(mode), None, None, call).submit(call)

    return submit


@pytest.mark.parametrize("mode", ["auto", "sage2", "sage2++", "int8", "sla"])
def test_the_kernel_runs_once_its_timing_has_won(submit, mode):
    assert "timed" in submit(mode).reason
    chosen = submit(mode, speed=1.4)
    assert (chosen.backend, chosen.mode) == ("triton", "sla" if mode == "sla" else "sage2")


def test_sla_can_win_where_the_dense_kernel_loses(submit):
    assert isinstance(submit("auto", speed=0.8), Refusal)
    assert submit("sla", speed=0.8).backend == "triton"


@pytest.mark.parametrize(
    ("mode", "options", "words"),
    [
        ("dense", {}, "left to the host"),
        ("auto", {"shape": (1, 2, 77, 64)}, "as fast"),
        ("auto", {"triton": None}, "Triton cannot be imported"),
        ("auto", {"card": Card("Older Radeon", None, 40, "gfx1030")}, "not Older Radeon (gfx1030)"),
        ("dense", {"card": Card("MPS")}, "not MPS"),
    ],
)
def test_every_other_call_goes_to_comfyui_with_its_reason(submit, mode, options, words):
    outcome = submit(mode, speed=1.4, **options)
    assert isinstance(outcome, Refusal) and words in outcome.reason


def test_exact_attention_stays_ours_on_an_nvidia_card(submit):
    assert submit("dense", card=Card("GeForce", 89, 128)).backend == "torch"


def test_the_training_kernels_are_not_used():
    assert "NVIDIA" in TritonTrainingBackend().unavailable(Machine(RADEON, None, "3.6.0"), None)


@pytest.mark.parametrize(("card", "has_units"), [(RADEON, False), (Card("GeForce", 89, 128), True)])
def test_a_run_keeps_token_orders_and_bounds_its_error_only_on_kernels_that_can(monkeypatch, card, has_units):
    monkeypatch.setattr(run, "machine_of", lambda _: Machine(card, (12, 8), "3.6.0"))
    made = run.SamplingRun(Settings("sla", max_error=0.1), torch.device("meta"), float)
    assert made.gathers_units == has_units
    assert ["needs the CUDA kernels" in text for text in verdict.max_error_warnings(made)] == [True] * (not has_units)
    default = run.SamplingRun(Settings("sla"), torch.device("meta"), float)
    assert default.settings.max_error == Settings.max_error * has_units and not verdict.max_error_warnings(default)
