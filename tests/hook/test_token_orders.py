"""Which calls get an earlier call's token order, and what that holds. The tensors have no memory."""

import pytest
import torch

from attention_patch.runtime import token_orders
from attention_patch.runtime.model_pass import SelfAttention
from attention_patch.runtime.schedule import Step
from attention_patch.runtime.token_orders import MAX_BYTES, TokenOrders

CARD, SECOND_CARD = torch.device("cuda", 0), torch.device("cuda", 1)
SHORT, LONG, HEADS = 32_760, 75_600, 40


@pytest.fixture(autouse=True)
def four_steps(monkeypatch):
    monkeypatch.setattr(token_orders, "MAX_STEPS", 4)


def steps(count):
    return [Step(0.8, None, n, n / count, (n + 1) / count if n + 1 < count else None) for n in range(count)]


def one_pass(orders, step, tokens=SHORT, blocks=1, batch=1, device=CARD, keep=(), commit=True, window=(), x=None):
    """How many of its calls were given an order."""
    latent = torch.full((batch, 999), float(step.number)) if x is None else x
    own, given = orders.begin_pass(step, device, latent, window, batch), 0
    k = torch.empty(batch, HEADS, tokens, 128, device="meta")
    for block in range(blocks):
        key, order = own.find(SelfAttention(block, keep), k)
        assert order is None or order.shape == k.shape[:3]
        given += order is not None
        if key:
            own.offer(key, k.new_empty(k.shape[:3], dtype=torch.int32))
    if commit:
        own.commit()
    return given


@pytest.mark.parametrize(("count", "pattern"), [(1, [0]), (4, [0] * 4), (8, [0] * 8), (20, [0, 1] * 10)])
def test_an_order_serves_a_few_near_steps_and_is_held_no_longer(count, pattern):
    orders = TokenOrders(MAX_BYTES)
    given, held = zip(*((one_pass(orders, step), orders.bytes > 0) for step in steps(count)), strict=True)
    assert list(given) == pattern and list(held) == [*pattern[1:], 0]


def test_wan_14b_at_720p_shares_only_between_cfg_passes():
    orders = TokenOrders(MAX_BYTES, cfg_passes=2)
    for step in steps(20):
        assert (one_pass(orders, step, LONG, 40), orders.bytes) == (0, 40 * HEADS * LONG * 4)
        assert (one_pass(orders, step, LONG, 40), orders.bytes) == (40, 0)


@pytest.mark.parametrize(("tokens", "held"), [(SHORT, 40 * HEADS * SHORT * 4), (LONG, 0)])
def test_batched_cfg_does_not_double_what_is_held(tokens, held):
    orders, (first, second, *_) = TokenOrders(MAX_BYTES, cfg_passes=2), steps(20)
    assert (one_pass(orders, first, tokens, 40, batch=2), orders.bytes) == (0, held)
    assert one_pass(orders, second, tokens, 40, batch=2) == 40 * bool(held)


def test_a_larger_model_keeps_what_fits():
    orders, step = TokenOrders(MAX_BYTES, cfg_passes=2), steps(20)[0]
    one_pass(orders, step, 4 * LONG, 60)
    assert 0.9 * MAX_BYTES < orders.bytes <= MAX_BYTES <= 600e6
    assert one_pass(orders, step, 4 * LONG, 60) == MAX_BYTES // (HEADS * 4 * LONG * 4)


def test_passes_that_turn_out_to_share_nothing_stop_keeping():
    orders = TokenOrders(MAX_BYTES, cfg_passes=2)
    for step in steps(20)[:2]:
        assert [one_pass(orders, step, LONG + text, keep=((0, text),)) for text in (20, 90)] == [0, 0]
    assert orders.bytes == 0


def test_cards_and_context_windows_keep_apart():
    orders, (first, second, *_) = TokenOrders(MAX_BYTES), steps(20)
    places = [{}, {"device": SECOND_CARD}, *({"window": n} for n in (0, 1))]
    assert [one_pass(orders, first, **place) for place in places] == [0] * 4
    assert [one_pass(orders, second, **place) for place in places] == [1] * 4


def test_the_orders_of_a_window_that_moved_on_are_dropped():
    orders = TokenOrders(MAX_BYTES)
    for step in steps(40)[:4]:
        assert one_pass(orders, step, window=step.number) == 0
    assert orders.bytes <= 2 * HEADS * SHORT * 4


def test_a_pass_that_did_not_finish_changes_nothing():
    orders, step = TokenOrders(MAX_BYTES, cfg_passes=2), steps(4)[0]
    assert [one_pass(orders, step, commit=commit) for commit in (False, True, False, True)] == [0, 0, 1, 1]


def test_clips_of_one_shape_keep_to_their_own_orders():
    orders, (first, second) = TokenOrders(MAX_BYTES, cfg_passes=2), torch.randn(2, 1, 16, 3, 8, 8)
    for step in steps(20)[:3]:
        assert [one_pass(orders, step, x=x + step.number) for x in (first, second, second, first)] == [0, 0, 1, 1]


def test_areas_in_one_batch_are_not_taken_for_cfg_passes():
    orders, (step, later, *_) = TokenOrders(MAX_BYTES, cfg_passes=2), steps(20)
    one_pass(orders, step, batch=2, x=torch.randn(2, 16, 3, 8, 8))
    assert orders.bytes == 2 * HEADS * SHORT * 4
    assert one_pass(orders, later, batch=2, x=torch.randn(2, 16, 3, 8, 8))
