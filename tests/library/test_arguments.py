"""Bad input raises an error that names the argument, before anything runs."""

import pytest
import torch
from support import normal

from attention_patch import attention, attention_varlen
from attention_patch.kernels import dispatch


def zeros(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


BAD = [
    ("q", zeros(2, 5, 64)),
    ("q", [[1.0]]),
    ("q", zeros(1, 2, 5, 64, dtype=torch.int8)),
    ("k", zeros(2, 2, 7, 64)),
    ("k", zeros(1, 2, 7, 32)),
    ("k", zeros(1, 2, 7, 64, dtype=torch.float16)),
    ("k", zeros(1, 2, 7, 64, device="meta")),
    ("v", None),
    ("v", zeros(1, 2, 8, 64)),
    ("v", zeros(1, 1, 7, 64)),
    ("v", zeros(1, 2, 7, 64, dtype=torch.float32)),
    ("v", zeros(1, 2, 7, 64, device="meta")),
    ("mode", "sage3"),
    ("mode", None),
    ("layout", "BHSD"),
    ("skipped", "auto"),
    *(("sparsity", value) for value in (-0.1, 1, 1.5, 90, float("nan"), float("inf"), "0.9", None, True)),
    *(("max_error", value) for value in (-0.1, float("nan"), float("inf"), "0.1", True, [0.1], torch.tensor(0.1))),
    ("scale", float("nan")),
    ("mask", zeros(5, 8)),
    ("mask", zeros(1, 1, 1, 5, 7)),
    ("mask", zeros(5, 7, dtype=torch.int64)),
    ("mask", zeros(5, 7, device="meta")),
    ("block_mask", zeros(2, 2, dtype=torch.bool)),
    ("block_mask", zeros(1, 1)),
    *(("block_size", value) for value in (128, (128,), (0, 128), (64.5, 64))),
    *(("keep", value) for value in ((0, 3), [(3, 2)], [(0, 8)], [(-1, 2)], None)),
]


@pytest.fixture(autouse=True)
def nothing_may_run(monkeypatch):
    monkeypatch.setattr(dispatch.Kernel, "run", lambda *_: pytest.fail("something ran"))


@pytest.mark.parametrize(("name", "value"), BAD, ids=[name for name, _ in BAD])
def test_the_error_starts_with_the_argument(name, value):
    arguments = dict(zip("qkv", normal(1, 2, 5, 7, 64), strict=True)) | {"mode": "sla", name: value}
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        attention(**arguments)


def test_key_heads_must_divide_query_heads():
    with pytest.raises(ValueError, match=r"^k has head count 2, which does not divide q's 3"):
        attention(*normal(1, 3, 5, 7, 64, key_heads=2))


def test_an_unknown_back_end(monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "cutlass")
    with pytest.raises(ValueError, match=r"^ATTENTION_PATCH_BACKEND .*'cutlass'"):
        attention(*normal(1, 2, 5, 7, 64))


@pytest.mark.parametrize("starts", [[0, 4, 9], [1, 4, 10], [0, 7, 4, 10], [], [0, 10], [0.0, 4.0, 10.0], [[0, 4, 10]]])
def test_bad_sequence_starts(starts):
    q, good = zeros(10, 2, 64), torch.tensor([0, 4, 10])
    with pytest.raises((TypeError, ValueError), match=r"^cu_seqlens_k "):
        attention_varlen(q, q, q, good, torch.tensor(starts))
