"""Sequence-parallel attention, in three real processes on gloo. Each runs this file as a program."""

import contextlib
import datetime
import os
import random
import subprocess
import sys

import pytest
import torch
from torch import distributed

from attention_patch import KernelError, attention, attention_sequence_parallel, last_run
from attention_patch.kernels.testing import fp64
from tools.checkout import ROOT

RANKS = 3
RUN_FILE = "import runpy, sys, tools; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
"""Importing `tools` first makes this checkout importable as `attention_patch`."""


def test_three_processes(tmp_path):
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "ATTENTION_PATCH_BACKEND": "reference", "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-c", RUN_FILE, __file__, (tmp_path / "meeting").as_uri()]
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(RANKS)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()


def test_the_ranks_meet_on_the_card_of_q(monkeypatch):
    class OnSecondCard(torch.Tensor):
        is_cuda, device = True, torch.device("cuda", 1)

    current = []

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen)
        yield
        current.pop()

    def gather(*_):
        raise ConnectionError(str(current[-1]))

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(distributed, "get_world_size", lambda _: 2)
    monkeypatch.setattr(distributed, "all_gather_object", gather)
    with pytest.raises(ConnectionError, match="cuda:1"):
        attention_sequence_parallel(torch.empty(0).as_subclass(OnSecondCard), None, None)


def check(lengths, mode, causal=False, layout="HND", group=None, split="auto"):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, sum(lengths), 64).bfloat16() for heads in (4, 2, 2))
    # Each run of keys has its own offset, so that shards merged by the wrong lse show.
    k += torch.cat([torch.randn(64).expand(length, -1) for length in lengths]) / 2
    bias = torch.ones(sum(lengths), sum(lengths)).tril().log() if causal else None
    whole = q, k, v, fp64.attention(q, k, v, bias=bias), fp64.lse(q, k, bias)
    *inputs, exact, exact_lse = (x.split(lengths, 2)[distributed.get_rank(group)] for x in whole)
    to_layout = (lambda x: x.transpose(1, 2)) if layout == "NHD" else (lambda x: x)
    options = {"mode": mode, "causal": causal, "layout": layout, "group": group, "strict": True, "split": split}
    out, lse = attention_sequence_parallel(*map(to_layout, inputs), return_lse=True, **options)
    assert (to_layout(out).shape, out.dtype) == (exact.shape, q.dtype)
    if exact.numel():
        assert fp64.error(to_layout(out), exact) <= (0.005 if mode == "dense" else 0.042)
        assert (lse - exact_lse).abs().max() <= (1e-4 if mode == "dense" else 0.08)


def own_run(x, lengths, axis=2):
    return x.split(lengths, axis)[distributed.get_rank()]


def check_exact_split_by_heads(seed):
    """Uneven and empty runs, heads that do not divide by the ranks or whose groups are cut, and every form of mask."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    heads, key_heads = [(1, 1), (2, 1), (3, 3), (4, 2), (5, 5), (6, 2), (8, 4), (12, 4), (12, 6)][seed % 9]
    causal = seed % 5 == 0
    keys = draw.sample([0, 0, 1, 17, 40], RANKS)
    queries = keys if causal else draw.sample([0, 0, 1, 9, 33], RANKS)
    q = torch.randn(2, heads, sum(queries), 16)
    k, v = torch.randn(2, 2, key_heads, sum(keys), 16)
    bias = torch.randn(draw.choice([1, 2]), draw.choice([1, heads]), 1, sum(keys))
    is_additive = seed % 2
    bias = bias.masked_fill(bias < -0.5, -torch.inf) if is_additive else (bias > -0.5).float().log()
    forms = [draw.choice(["own", "all", "none"]) for _ in range(RANKS)]
    for form, part in zip(forms, bias.split(keys, 3), strict=True):
        if form == "none":
            part.zero_()
    bias[..., 0] = 0
    mask = bias if is_additive else bias == 0
    mask = {"own": own_run(mask, keys, 3), "all": mask, "none": None}[forms[distributed.get_rank()]]
    if causal:
        bias = bias + torch.ones(sum(keys), sum(keys)).tril().log()
    inputs = [x.transpose(1, 2) for x in (own_run(q, queries), own_run(k, keys), own_run(v, keys))]
    options = {"mode": "dense", "layout": "NHD", "causal": causal, "return_lse": True, "split": "heads"}
    out, lse = attention_sequence_parallel(*inputs, mask=mask, **options)
    exact = fp64.attention(q, k, v, bias=bias), fp64.lse(q, k, bias)
    for got, wanted in zip((out.transpose(1, 2), lse), exact, strict=True):
        torch.testing.assert_close(got.double(), own_run(wanted, queries).double(), atol=1e-4, rtol=0)


def check_sla():
    torch.manual_seed(0)
    lengths, text = [700, 0, 580], (600, 750)
    q, k, v = (torch.randn(1, heads, sum(lengths), 64).bfloat16() for heads in (4, 2, 2))
    visible = torch.arange(sum(lengths)) < 1200
    v[:, :, ~visible] = 50
    exact = fp64.attention(q, k, v, bias=visible.float().log())
    inputs = [own_run(x, lengths) for x in (q, k, v)]

    def sla(**options):
        """The whole sequence's output, from every rank's."""
        options |= {"mode": "sla", "keep": iter([text]), "strict": True}
        parts = [None] * RANKS
        distributed.all_gather_object(parts, attention_sequence_parallel(*inputs, mask=visible, **options))
        assert (last_run().kernel, last_run().reason) == ("sla on reference", None)
        return torch.cat(parts, 2)

    out = sla(sparsity=0.9)
    assert last_run().exact_share < 0.6
    # The kept range lies across two ranks.
    assert fp64.error(out[:, :, slice(*text)], exact[:, :, slice(*text)]) <= 0.05
    assert 0.15 < fp64.error(out[:, :, :600], exact[:, :, :600]) < 1
    assert fp64.error(sla(sparsity=0.9, max_error=0.1)[:, :, :1200], exact[:, :, :1200]) <= 0.1
    top_k = {"sparsity": 0.6, "skipped": "drop", "regroup": False, "block_size": [128, 64]}
    on_one_card = attention(q, k, v, mode="sla", mask=visible, keep=[text], **top_k)
    assert fp64.error(sla(**top_k), on_one_card) <= 0.005


def check_errors_reach_every_rank(rank):
    x = torch.zeros(1, 2, 10, 64)
    for message, options in {
        r"^mask covers 7 keys.*rank 1": {"mask": torch.ones(7, dtype=torch.bool)},
        r"^mask must be the same for every query.*rank 1": {"mask": torch.ones(10, 10, dtype=torch.bool)},
        r"^mask must be boolean.*rank 1": {"mask": torch.ones(10, dtype=torch.int64)},
        r"^sparsity is 0.5 on rank 1": {"sparsity": 0.5},
        r"^mode is 'auto' on rank 1": {"mode": "auto"},
        r"^keep must list.*rank 1": {"keep": [3]},
        r"^split must be heads or auto.*rank 1": {"split": "tokens"},
        r"^split must be one of.*rank 1": {"split": "ring"},
    }.items():
        with pytest.raises(ValueError, match=message):
            attention_sequence_parallel(x, x, x, **{"mode": "sla"} | (options if rank == 1 else {}))
    with pytest.raises(ValueError, match=r"^q has 4 heads on rank 2"):
        attention_sequence_parallel(x.repeat(1, 2, 1, 1) if rank == 2 else x, x, x, mode="sla")
    with pytest.raises(ValueError, match=r"^keep has the range \(0, 31\)"):
        attention_sequence_parallel(x, x, x, mode="sla", keep=[(0, 31)])
    # The last rank has no head, or no query, and so meets no kernel that could refuse.
    for split, q in (("heads", x), ("tokens", x[:, :, :0] if rank == 2 else x)):
        with pytest.raises(KernelError, match=r"float64.*rank 0"):
            attention_sequence_parallel(q.double(), x.double(), x.double(), mode="int8", strict=True, split=split)


def run_rank(meeting, rank):
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS, timeout=timeout)
    check([300, 300, 300], "sage2")
    assert last_run().kernel == "sage2 on reference"
    check([129, 400, 77], "dense", layout="NHD")
    check([200, 0, 310], "int8", causal=True)
    check([0, 150, 90], "dense", causal=True, layout="NHD")
    pair = distributed.new_group([0, 2])
    if rank != 1:
        check([100, 250], "sage2++", group=pair)
        check([100, 250], "sage2++", group=pair, split="heads")
    check([200, 0, 310], "int8", causal=True, split="heads")
    check_errors_reach_every_rank(rank)
    for seed in range(36):
        check_exact_split_by_heads(seed)
    check_sla()

    x = torch.zeros(1, 2, 10, 64)
    with pytest.raises(ValueError, match=r"^v has .* \(on rank 1\)"):
        attention_sequence_parallel(x, x, x[:, :, :5] if rank == 1 else x)
    with pytest.raises(ValueError, match="rank 2 differ"):
        attention_sequence_parallel(*[x[:, :1] if rank == 2 else x] * 3)
    distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
