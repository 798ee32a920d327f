"""Self-attention in which only some tokens ask: keys are kept, and every query is routed."""

import random

import pytest
import torch
from support import on_units

from attention_patch.kernels import dispatch
from attention_patch.kernels.call.validate import Options, validate
from attention_patch.kernels.testing import fp64, fp64_units

pytestmark = on_units


def random_call(kernel, seed):
    pick = random.Random(seed)
    queries, text = pick.randint(300, 900), pick.randint(1, 400)
    keys = queries + text + pick.randint(300, 600)
    return kernel.normal(1, 2, queries, keys, pick.choice([64, 128])), ((0, text), (keys - 200, keys - 190))


@pytest.mark.parametrize("seed", range(2))
def test_units(kernel, seed):
    (q, k, v), keep = random_call(kernel, seed)
    mask = -torch.rand(1, 1, 1, k.shape[2], device=k.device) if seed % 2 else None
    result, choices = kernel.regrouped(q, k, v, mask, keep=keep, keeps_queries=False)
    routed_keys = fp64_units.routed_tokens(k.shape[2], keep)
    routed = choices.key_order[..., :routed_keys]
    assert not any(((start <= routed) & (routed < stop)).any() for start, stop in keep)
    exact, _ = fp64_units.attention(q, k, v, choices, None, None if mask is None else mask[0], keep, query_keep=())
    kernel.assert_close_on_units(fp64.rows_in_order(result.out, choices.query_order), exact, 0.025)
    assert result.run.exact_share == pytest.approx(1 - routed_keys / k.shape[2] * (1 - max(0.2, 128 / routed_keys)))


@pytest.mark.parametrize("keeps_queries", [False, True])
def test_top_k(kernel, keeps_queries):
    (q, k, v), keep = random_call(kernel, 2)
    options = Options("sla", skipped="drop", regroup=False, strict=True, keep=keep, keeps_queries=keeps_queries)
    with kernel.alone():
        result = dispatch.run(*validate(q, k, v, options))
    assert (result.run.mode, result.run.backend) == ("sla", kernel.backend)
    query_keep = keep if keeps_queries else ()
    kernel.assert_close(result.out, fp64.sparse_attention(q, k, v, 0.8, "drop", keep=keep, query_keep=query_keep))
