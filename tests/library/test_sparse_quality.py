"""The default sla against exact attention, on inputs that are hard for regrouping."""

import pytest
import torch
from sparse_inputs import local_rope, own_key
from support import on_units

from attention_patch.kernels.testing import fp64

pytestmark = on_units
ROWS = slice(3584, 4608)
"""Whole blocks, which plain top-k can run alone."""


def row_errors(out, exact):
    return ((out.double() - exact).norm(dim=3) / exact.norm(dim=3)).flatten()


def test_hidden_keys_cost_no_budget_and_padding_does_not_move_real_rows(kernel):
    q, k, v = kernel.normal(1, 1, 4096, 4096, 64)
    mask = torch.arange(4096, device=q.device) < 384
    out = kernel(q, k, v, "sla", regroup=True, sparsity=0.9, mask=mask)
    kernel.assert_close(out[:, :, :384], fp64.attention(*(x[:, :, :384] for x in (q, k, v))), "summarize")
    q[:, :, 384:] = 0
    assert torch.equal(kernel(q, k, v, "sla", regroup=True, sparsity=0.9, mask=mask)[:, :, :384], out[:, :, :384])


@pytest.mark.parametrize("visible", [5, 420, 440, 1000])
def test_padding_does_not_move_the_real_rows_that_share_its_block(kernel, visible):
    q, k, v = kernel.normal(1, 1, 1300, 1300, 64)
    mask = torch.arange(1300, device=q.device) < visible
    first = kernel.regrouped(q, k, v, mask, sparsity=0.9).result
    q[:, :, visible:] = torch.nan
    second = kernel.regrouped(q, k, v, mask, sparsity=0.9).result
    assert torch.equal(first.out[:, :, :visible], second.out[:, :, :visible]) and first.run.error == second.run.error


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("grid", "sharpness", "base", "content"),
    [
        ((8192,), 2, 10_000, 0.3),
        slow((8192,), 4, 10_000, 0.3),
        slow((8192,), 3, 100, 0.3),
        slow((8192,), 2, 10_000, 0.7),
        slow((8192,), 4, 10_000, 1.0),
        slow((64, 128), 4, 10_000, 0.3),
        slow((8, 32, 32), 2, 100, 0.3),
        slow((8, 32, 32), 8, 100, 0.3),
        slow((2, 64, 64), 3, 100, 0.3),
    ],
    ids=str,
)
def test_sharp_local_attention_is_never_much_worse_than_on_plain_top_k(kernel, grid, sharpness, base, content):
    kernel.take_turn(sharpness + 1)
    q, k, v = kernel.place(local_rope(grid, sharpness, base, content))
    exact = fp64.attention(q[:, :, ROWS], k, v)
    plain = row_errors(kernel(q[:, :, ROWS], k, v, "sla", sparsity=0.9, skipped="drop"), exact)
    default = row_errors(kernel(q, k, v, "sla", sparsity=0.9, regroup=True)[:, :, ROWS], exact)
    # On a grid, the worst rows vary by a factor of three with where the order happens to cut it.
    assert default.quantile(0.99) <= (1.5 if len(grid) == 1 else 3) * plain.quantile(0.99) + 0.03
    assert default.median() <= 1.5 * plain.median() + 0.05


def test_a_head_that_needs_each_tokens_own_key(kernel):
    q, k, v = kernel.place(own_key(1, 2048))
    assert fp64.error(kernel(q, k, v, "sla", sparsity=0.9, regroup=True), fp64.attention(q, k, v)) < 0.06


@pytest.mark.parametrize("length", [80, 800])
def test_a_long_key_leaves_the_others_within_max_error(kernel, length):
    q, k, v = kernel.normal(1, 1, 128, 2000, 64)
    q[..., 5], k[0, 0, 1234, 5] = 0, length
    out = kernel(q, k, v, "sla", regroup=True, max_error=0.05)
    assert fp64.error(out, fp64.attention(q, k, v)) <= 1.25 * 0.05
