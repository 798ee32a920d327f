import contextlib
import os
import shutil
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from attention_patch import attention, last_run
from attention_patch.kernels import dispatch
from attention_patch.kernels.backends import BACKENDS
from attention_patch.kernels.backends.eager import reference
from attention_patch.kernels.backends.eager.regroup import summary_probes
from attention_patch.kernels.call.validate import Options, validate
from attention_patch.kernels.cards import ARCHITECTURES, ARITHMETIC, PV, card_of
from attention_patch.kernels.testing import fp64, fp64_units
from tools.checkout import ROOT

CARD = card_of(torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))
HAS_HOPPER = CARD.sm == 90
MAX_ERROR, MAX_INT8_ERROR = 0.042, 0.017
MAX_SUMMARY_ERROR = 0.05
"""Summaries are rounded too, and they flatten the output that the error is relative to."""


def normal(batch, heads, queries, keys, head_dim, dtype=torch.bfloat16, device="cpu", key_heads=None):
    shapes = [(heads, queries), (key_heads or heads, keys), (key_heads or heads, keys)]
    return [torch.randn(batch, *shape, head_dim).to(device, dtype) for shape in shapes]


def assert_within(out, exact, bound, row_bound):
    """Judges the whole, and the worst row. Rows that see no key must be zero."""
    assert fp64.error(out, exact) <= bound
    blind = (exact == 0).all(-1)
    assert not out[blind].any()
    assert fp64.worst_row_error(out[~blind], exact[~blind]) <= row_bound


def copy_checkout(target):
    """What a clone would hold, with uncommitted changes."""
    return shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*venv"))


def poison_free_memory():
    """Bytes of 0xFF are NaN in every float type, so whatever a kernel reads or leaves unwritten shows."""
    sizes = [1 << 27] + [1 << 19] * 16 + [1 << 12] * 64
    blocks = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    for block in blocks:
        block.fill_(255)


def kernels_to_test(architecture):
    """Turing's kernels are chosen by a macro, so every later card can run them beside its own."""
    return architecture.kernels | ARCHITECTURES[75].kernels if "mma" in architecture.kernels else architecture.kernels


class Regrouped(NamedTuple):
    """A call of sla with regroup."""

    result: dispatch.Result
    choices: fp64_units.Choices
    """Without the flags where whole blocks are taken."""


@dataclass(frozen=True)
class Kernel:
    backend: str
    pv: PV

    def __str__(self):
        return f"{self.backend}-{self.pv.name}"

    @property
    def device(self):
        return "cpu" if self.backend == "reference" else "cuda"

    @property
    def mode(self):
        return next(mode for mode, options in ARITHMETIC.items() if self.pv in options)

    @property
    def max_error(self):
        """On unit-normal inputs."""
        return MAX_ERROR if self.pv in (PV.FP8, PV.FP8_HALF) else MAX_INT8_ERROR

    @property
    def limits(self):
        return BACKENDS[self.backend].limits

    @property
    def gathers_units(self):
        return self.limits.gathers_units

    def param(self):
        usable = self.backend == "reference" or self.pv in kernels_to_test(CARD.architecture).get(self.backend, {})
        marks = [pytest.mark.gpu] * (self.backend != "reference")
        marks.append(pytest.mark.skipif(not usable, reason="this card has no such kernel"))
        return pytest.param(self, id=str(self), marks=marks)

    def size(self, on_card, on_cpu):
        """A card needs large calls to fill its grids and pipelines. The reference has neither, and is slow."""
        return on_cpu if self.device == "cpu" else on_card

    def take_turn(self, case):
        """The reference's arithmetics share nearly all their code, so they divide a long series of cases among them."""
        arithmetics = list(reference.SPEEDS)
        if self.backend == "reference" and self.pv is not arithmetics[case % len(arithmetics)]:
            pytest.skip("another arithmetic has this case")

    def normal(self, *shape, **options):
        return normal(*shape, device=self.device, **options)

    def place(self, tensors, dtype=torch.bfloat16):
        return [x.to(self.device, dtype) for x in tensors]

    @contextlib.contextmanager
    def alone(self):
        """Leaves this kernel as the only one, so that sla runs on it too."""
        if self.backend == "reference":
            only = mock.patch.dict(reference.SPEEDS, {self.pv: 1.0}, clear=True)
        else:
            only = mock.patch.dict(CARD.architecture.kernels, {self.backend: {self.pv: 1.0}})
        with only, mock.patch.dict(os.environ, ATTENTION_PATCH_BACKEND=self.backend):
            dispatch.forget_kernels()
            yield

    def call(self, function, *tensors, mode=None, **options):
        """Fails unless this kernel itself ran."""
        with self.alone():
            result = function(*tensors, mode=mode or self.mode, strict=True, **options)
        assert (last_run().backend, last_run().reason) == (self.backend, None)
        assert last_run().mode in (self.mode, mode)
        return result

    def __call__(self, q, k, v, mode=None, regroup=False, **options):
        if q.is_cuda:
            poison_free_memory()
        result = self.call(attention, q, k, v, mode=mode, regroup=regroup, **options)
        out = result[0] if options.get("return_lse") else result
        assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
        return result

    def regrouped(self, q, k, v, mask=None, order=None, **options):
        """Fails unless sla ran, and on this kernel."""
        if q.is_cuda:
            poison_free_memory()
        spec, inputs = validate(q, k, v, Options("sla", strict=True, **options), mask)
        with self.alone():
            call = dispatch.prepare(spec, inputs._replace(order=order))
            result = call.attend()
        assert (result.run.mode, result.run.backend, result.run.reason) == ("sla", self.backend, None)
        assert (result.out.shape, result.out.dtype) == (q.shape, q.dtype)
        probes = summary_probes(spec, call.kernel.plan.layout, inputs)
        return Regrouped(result, fp64_units.Choices(*call.prepared.grouping, probes))

    def assert_close(self, out, exact, skipped=None):
        bound = MAX_SUMMARY_ERROR if skipped == "summarize" else self.max_error
        assert_within(out, exact, bound, 3 * bound)

    def assert_close_on_units(self, out, exact, bound, row_bound=None):
        """Against the formula of sla on units. The bounds are about a fifth over what INT8 reaches on this case.

        Its error depends on the case, since summaries share their scale with the values: the mean of 256 random ones
        is two steps. FP16 is never worse, and FP8 rounds large and small alike.
        """
        row_bound = row_bound or 2 * bound
        if self.pv in (PV.FP8, PV.FP8_HALF):
            bound, row_bound = MAX_SUMMARY_ERROR, 3 * MAX_SUMMARY_ERROR
        elif self.pv is not PV.INT8:
            bound, row_bound = min(bound, MAX_SUMMARY_ERROR), min(row_bound, 3 * MAX_SUMMARY_ERROR)
        assert_within(out, exact, bound, row_bound)


GPU_KERNELS = [Kernel(backend, pv) for backend, pvs in kernels_to_test(ARCHITECTURES[90]).items() for pv in pvs]
KERNELS = [*(Kernel("reference", pv) for pv in reference.SPEEDS), *GPU_KERNELS]
UNIT_KERNELS = [kernel for kernel in KERNELS if kernel.gathers_units]


def on_kernels_where(takes):
    return pytest.mark.parametrize("kernel", [x.param() for x in KERNELS if takes(x.limits)])


on_units = on_kernels_where(lambda limits: limits.gathers_units)
on_query_masks = on_kernels_where(lambda limits: limits.query_masks)
on_wide_heads = on_kernels_where(lambda limits: limits.max_head_dim != 128)
