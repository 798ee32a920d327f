"""Sequence-parallel attention, in three real processes on gloo. Each runs this file as a program."""

import datetime
import os
import subprocess
import sys

import pytest
import torch
from torch import distributed

from attention_patch import attention_sequence_parallel, last_run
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


def check(lengths, mode, causal=False, layout="HND", group=None):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, sum(lengths), 64).bfloat16() for heads in (4, 2, 2))
    # Each run of keys has its own offset, so that shards merged by the wrong lse show.
    k += torch.cat([torch.randn(64).expand(length, -1) for length in lengths]) / 2
    bias = torch.ones(sum(lengths), sum(lengths)).tril().log() if causal else None
    whole = q, k, v, fp64.attention(q, k, v, bias=bias), fp64.lse(q, k, bias)
    *inputs, exact, exact_lse = (x.split(lengths, 2)[distributed.get_rank(group)] for x in whole)
    to_layout = (lambda x: x.transpose(1, 2)) if layout == "NHD" else (lambda x: x)
    options = {"mode": mode, "causal": causal, "layout": layout, "group": group, "strict": True}
    out, lse = attention_sequence_parallel(*map(to_layout, inputs), return_lse=True, **options)
    assert (to_layout(out).shape, out.dtype) == (exact.shape, q.dtype)
    if exact.numel():
        assert fp64.error(to_layout(out), exact) <= (0.005 if mode == "dense" else 0.042)
        assert (lse - exact_lse).abs().max() <= (1e-4 if mode == "dense" else 0.08)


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

    x = torch.zeros(1, 2, 10, 64)
    with pytest.raises(ValueError, match=r"^v has .* \(on rank 1\)"):
        attention_sequence_parallel(x, x, x[:, :, :5] if rank == 1 else x)
    with pytest.raises(ValueError, match="rank 2 differ"):
        attention_sequence_parallel(*[x[:, :1] if rank == 2 else x] * 3)
    distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
