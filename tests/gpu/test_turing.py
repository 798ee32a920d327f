"""What Turing's kernels do without its missing instructions. Every other kernel test runs on them too."""

import pytest
import torch
from sparse_inputs import smooth
from support import Kernel

from attention_patch.kernels.cards import PV
from attention_patch.kernels.testing import fp64, fp64_units

pytestmark = pytest.mark.parametrize("kernel", [Kernel("mma75", PV.INT8).param()])
beyond_fp16 = pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.bfloat16, 2.0**30), (torch.bfloat16, 2.0**-30), (torch.float32, 2.0**30)]
)


@beyond_fp16
def test_turing_takes_values_beyond_the_range_of_fp16(kernel, dtype, factor):
    q, k, v = kernel.normal(1, 2, 200, 700, 128, dtype=dtype)
    inputs = q * factor, k / factor, v * factor
    kernel.assert_close(kernel(*inputs), fp64.attention(*inputs))


@beyond_fp16
def test_turing_gathers_units_beyond_the_range_of_fp16(kernel, dtype, factor):
    q, k, v = kernel.place(smooth(2, 1500), dtype)
    inputs = q * factor, k / factor, v * factor
    result, choices = kernel.regrouped(*inputs)
    exact, _ = fp64_units.attention(*inputs, choices, blocks=range(3))
    rows = fp64.rows_in_order(result.out, choices.query_order[..., : 3 * 128])
    kernel.assert_close_on_units(rows, exact, 0.0035, row_bound=0.009)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_turing_rounds_as_ampere_does(kernel, dtype, head_dim):
    inputs = kernel.normal(1, 2, 700, 3000, head_dim, dtype=dtype)
    assert fp64.error(kernel(*inputs), Kernel("mma", PV.INT8)(*inputs).double()) < 0.001
