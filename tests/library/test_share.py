"""The share of exact units as data of a call, under the ceiling that its spec sets."""

import pytest
import torch
from support import on_units

from attention_patch.kernels import dispatch
from attention_patch.kernels.call.validate import Options, validate

pytestmark = on_units


@pytest.mark.parametrize(("share", "reached"), [(0.21, 0.21), (0.001, 0.0625), (0.9, 0.375)])
def test_a_share_gives_the_bits_of_a_spec_with_that_sparsity(kernel, share, reached):
    tensors = kernel.normal(1, 2, 2048, 2048, 64)
    with kernel.alone():
        spec, inputs = validate(*tensors, Options("sla", sparsity=0.625, strict=True))
        given = dispatch.attempt(spec, inputs._replace(share=share))
        planned = dispatch.attempt(*validate(*tensors, Options("sla", sparsity=1 - reached, strict=True)))
    assert given.run.kernel == planned.run.kernel == f"sla on {kernel.backend}"
    assert torch.equal(given.out, planned.out) and given.run.exact_share == pytest.approx(reached)
