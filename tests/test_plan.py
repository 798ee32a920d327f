"""What each mode runs on each card, and that every departure from the request has a reason."""

import logging
from types import SimpleNamespace

import pytest
import torch
from support import normal

from attention_patch import KernelError, attention, last_run
from attention_patch.kernels import cards, record, reference
from attention_patch.kernels.call import describe
from attention_patch.kernels.cards import Card
from attention_patch.kernels.plan import Plan, Refusal, plan
from tools import fp64

H100 = Card("H100", 90, 132)


def planned(card=H100, shape=(1, 12, 32760, 32760, 128), dtype=torch.bfloat16, forced=None, **options):
    batch, heads, queries, keys, head_dim = shape
    q, k = (torch.empty(batch, heads, n, head_dim, dtype=dtype, device="meta") for n in (queries, keys))
    return plan(describe(q, k, k, **{"regroup": False} | options), card, forced)


@pytest.mark.parametrize(
    ("sm", "family"),
    [(75, "none"), (80, "Ampere"), (86, "Ampere"), (89, "Ada"), (90, "Hopper"), (100, "Blackwell"), (120, "Blackwell")],
)
def test_families(sm, family):
    assert Card("card", sm).family == family


def test_an_amd_card_is_not_mistaken_for_hopper(monkeypatch):
    properties = SimpleNamespace(name="MI250", major=9, minor=0, multi_processor_count=104)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert cards.card_of.__wrapped__(torch.device("cuda", 0)).family == "none"


@pytest.mark.parametrize(
    ("mode", "runs"), [("auto", "sage2"), ("sage2", "sage2"), ("sage2++", "sage2++"), ("sla", "sla")]
)
def test_hopper(mode, runs):
    assert planned(mode=mode) == Plan(runs, "wgmma")


@pytest.mark.parametrize("sm", [None, 75, 80, 86, 89, 100, 120])
def test_other_cards_are_refused_by_name(sm):
    card = Card("Some Card", sm)
    assert planned(card, mode="dense") == Plan("dense")
    for mode in ("auto", "sage2", "sage2++", "int8", "sla"):
        assert "Some Card" in planned(card, mode=mode).reason
        assert isinstance(planned(card, mode=mode, forced="wgmma"), Refusal)


@pytest.mark.parametrize("shape", [(8, 28, 384, 384, 128), (1, 40, 75600, 512, 128), (1, 1, 100, 100, 64)])
def test_small_calls_go_dense_unless_insisted_on(shape):
    for options in ({"mode": "sage2"}, {"mode": "auto"}, {"mode": "auto", "strict": True}):
        assert planned(shape=shape, **options) == Plan("dense", None, "exact attention is as fast at this size")
    assert planned(shape=shape, mode="sage2", strict=True) == Plan("sage2", "wgmma")
    assert planned(shape=shape, mode="sage2", forced="wgmma") == Plan("sage2", "wgmma")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": torch.float32}, "float32"),
        ({"shape": (1, 12, 9000, 9000, 80)}, "head_dim"),
        ({"causal": True}, "causal"),
        ({"return_lse": True}, "return_lse"),
        ({"mask": torch.ones(1, dtype=torch.bool, device="meta")}, "mask"),
        ({"block_mask": torch.ones(1, dtype=torch.bool, device="meta")}, "block_mask"),
        ({"keep": [(0, 19)]}, "keep"),
        ({"block_size": (128, 64)}, "block_size"),
        ({"regroup": True, "strict": True}, "regroup"),
        ({"shape": (1, 1, 1, 7_000_000, 64)}, "keys"),
        ({"mode": "int8"}, "int8"),
        ({"forced": "triton"}, "triton"),
    ],
)
def test_a_refusal_names_its_cause(options, cause):
    refusal = planned(**{"mode": "sla"} | options)
    assert isinstance(refusal, Refusal) and cause in refusal.reason


def test_regrouping_is_not_silently_left_out():
    chosen = planned(mode="sla", regroup=True)
    assert (chosen.mode, chosen.backend) == ("sla", "wgmma") and "regroup" in chosen.reason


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


@pytest.mark.parametrize("error", [KernelError("no memory left"), torch.cuda.OutOfMemoryError("no memory left")])
def test_a_back_end_that_fails(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    monkeypatch.setattr(reference, "attend", fail)
    q, k, v = normal(1, 2, 100, 300, 64)
    assert fp64.error(attention(q, k, v, mode="sage2"), fp64.attention(q, k, v)) < 0.005
    assert "memory" in last_run().reason
    with pytest.raises(type(error)):
        attention(q, k, v, mode="sage2", strict=True)
