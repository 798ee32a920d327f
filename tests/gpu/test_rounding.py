"""The CUDA kernels against the eager reference, rounding for rounding.

That shows faults which are far smaller than a kernel's own error against fp64. Where a kernel is meant to differ from
the reference, the reference is made to follow it.
"""

import pytest
import torch
from sparse_inputs import smooth
from support import GPU_KERNELS, Kernel
from torch.nn.functional import pad

from attention_patch.kernels.backends.arithmetic import P_MAX_BYTE
from attention_patch.kernels.backends.base import Grouping
from attention_patch.kernels.backends.eager import reference, regroup, rounding, unit_packing, unit_routing
from attention_patch.kernels.cards import PV
from attention_patch.kernels.testing import fp64

pytestmark = [
    pytest.mark.parametrize("kernel", [kernel.param() for kernel in GPU_KERNELS if kernel.backend != "triton"]),
    pytest.mark.parametrize("head_dim", [64, 128]),
]
MAX_DIFFERENCE = 0.003
MAX_UNIT_DIFFERENCE = 0.005
TOKENS = 6000
"""So many that each block meets keys, fine summaries and coarse ones."""


def attend_by_exp(pv, queries, tiles, bias=None):
    """The reference uses the exponential only on a tile with a bias."""
    return rounding.attend_tiles(pv, queries, tiles._replace(has_bias=torch.ones_like(tiles.has_bias)), bias)


def attend_with_penalties(pv, queries, tiles):
    """Without a mask, Hopper's FP8 kernels take a summary's bias off its 16-bit score."""
    scale_log2 = tiles.k_scale * queries.scale_log2
    top = tiles.bias.amax(2, keepdim=True).clamp(min=0)
    penalties = (top - tiles.bias).half().float() * (2**-8 / scale_log2).half().float()
    scores = queries.q @ tiles.k.mT - 256 * penalties.round().clamp(max=15_360)
    weights, best_log2 = rounding._probs_from_bits(scores, scale_log2, P_MAX_BYTE[pv], 256)
    return weights @ pad(tiles.v, (0, 1), value=1), best_log2 + top


def shared_key_scale(rows):
    """The kernels that gather cut it to bf16, and then add a step."""
    return (rounding.int8_scale(rows).view(torch.int32) & ~0xFFFF).view(torch.float32) * (1 + 2**-7)


def reference_for(kernel, monkeypatch):
    if kernel.backend != "wgmma":
        for module in (reference, unit_packing):
            monkeypatch.setattr(module, "attend_tiles", attend_by_exp)
    if kernel.pv in (PV.FP16, PV.FP16_HALF):
        monkeypatch.setitem(P_MAX_BYTE, kernel.pv, 0)
        for module in (reference, unit_packing, rounding):
            monkeypatch.setattr(module, "round_to", lambda _, x: x.half().float())
    return Kernel("reference", kernel.pv)


@pytest.mark.parametrize("skipped", [None, "drop", "summarize"])
@pytest.mark.parametrize("spread", [0.2, 1, 4])
def test_whole_tiles(monkeypatch, kernel, head_dim, skipped, spread):
    q, k, v = kernel.normal(1, 2, 700, 3000, head_dim, dtype=torch.float16)
    options = {"mode": "sla", "skipped": skipped} if skipped else {}
    real = kernel(q * spread, k, v, **options)
    simulated = reference_for(kernel, monkeypatch)(q * spread, k, v, **options)
    assert fp64.error(real, simulated.double()) < MAX_DIFFERENCE


def centred(x, visible):
    """The kernels subtract a sample's mean, and the reference that of all visible tokens. Pairs make both zero."""
    is_sampled = torch.zeros(visible, dtype=torch.bool)
    is_sampled[regroup.spread(torch.arange(regroup.SAMPLE_TOKENS) + 1, visible)] = True
    first, second = is_sampled.argsort(stable=True).view(-1, 2).T
    x[:, :, second] = -x[:, :, first]
    return x


@pytest.mark.parametrize("is_masked", [False, True], ids=["unmasked", "masked"])
def test_the_default_sla(monkeypatch, kernel, head_dim, is_masked):
    visible = 5554 if is_masked else TOKENS
    q, k, v = kernel.normal(1, 1, TOKENS, TOKENS, head_dim, dtype=torch.float16)
    inputs = q, centred(k, visible), centred(v, visible)
    mask = pad(-torch.rand(visible), (0, TOKENS - visible), value=-torch.inf).to(q.device) if is_masked else None
    real, choices = kernel.regrouped(*inputs, mask, sparsity=0.9)

    # A near tie may fall either way, so the reference takes the kernel's order and routes.
    routes = unit_routing.Routes(choices.exact_units[0, 0], choices.opened_nodes[0, 0])
    monkeypatch.setattr(unit_routing, "route", lambda *_: routes)
    monkeypatch.setattr(regroup, "group", lambda *_: Grouping(choices.query_order, choices.key_order))
    monkeypatch.setattr(unit_packing, "int8_scale", shared_key_scale)
    if kernel.backend == "wgmma" and kernel.pv is not PV.INT8 and not is_masked:
        monkeypatch.setattr(unit_packing, "attend_tiles", attend_with_penalties)
    simulated = reference_for(kernel, monkeypatch).regrouped(*inputs, mask, sparsity=0.9).result
    assert fp64.error(real.out, simulated.out.double()) < MAX_UNIT_DIFFERENCE
    assert real.run.error == pytest.approx(simulated.run.error, rel=0.002)


def test_the_default_sla_orders_and_routes_as_well_as_the_reference(monkeypatch, kernel, head_dim):
    inputs = kernel.place(smooth(2, TOKENS, head_dim, noise=0.6), torch.float16)
    exact = fp64.attention(*inputs)
    real = kernel.regrouped(*inputs, sparsity=0.9).result.out
    simulated = reference_for(kernel, monkeypatch).regrouped(*inputs, sparsity=0.9).result.out
    # Either may be a quarter ahead, by where its order happens to cut the picture.
    assert fp64.error(real, exact) < 1.5 * fp64.error(simulated, exact)
