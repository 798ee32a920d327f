import os
import shutil
from dataclasses import dataclass
from unittest import mock

import torch

from attention_patch import attention, last_run
from tools.checkout import ROOT

HAS_HOPPER = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)

MAX_ERROR = 0.042
"""On unit-normal inputs."""
MAX_SUMMARIZE_ERROR = 0.05
"""Summaries are rounded too, and they flatten the output that the error is relative to."""
MAX_ROW_ERROR = 0.1


def normal(batch, heads, queries, keys, head_dim, dtype=torch.bfloat16, device="cpu", key_heads=None):
    shapes = [(heads, queries), (key_heads or heads, keys), (key_heads or heads, keys)]
    return [torch.randn(batch, *shape, head_dim).to(device, dtype) for shape in shapes]


def copy_checkout(target):
    """What a clone would hold, with uncommitted changes."""
    return shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*venv"))


def poison_free_memory():
    """Bytes of 0xFF are NaN in every float type, so whatever a kernel reads or leaves unwritten shows."""
    sizes = [1 << 27] + [1 << 19] * 16 + [1 << 12] * 64
    blocks = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    for block in blocks:
        block.fill_(255)


@dataclass
class Backend:
    name: str

    @property
    def device(self):
        return "cpu" if self.name == "reference" else "cuda"

    def normal(self, *shape, **options):
        return normal(*shape, device=self.device, **options)

    def __call__(self, q, k, v, mode="sage2", **options):
        """Fails unless this back end itself ran the mode."""
        if q.is_cuda:
            poison_free_memory()
        with mock.patch.dict(os.environ, ATTENTION_PATCH_BACKEND=self.name):
            out = attention(q, k, v, mode=mode, regroup=False, strict=True, **options)
        assert (last_run().mode, last_run().backend, last_run().reason) == (mode, self.name, None)
        assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
        return out
