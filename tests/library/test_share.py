"""The share of exact units as data of a call, under the ceiling that its spec sets."""

import pytest
import torch
from sparse_inputs import smooth
from support import on_units

from attention_patch.kernels import dispatch
from attention_patch.kernels.call.validate import Options, validate
from attention_patch.kernels.testing import fp64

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


def with_shares(kernel, tensors, shares, **options):
    head_shares = tensors[0].new_tensor(shares, dtype=torch.float32)
    spec, inputs = validate(*tensors, Options("sla", sparsity=0.75, strict=True, **options), head_shares=head_shares)
    with kernel.alone():
        result = dispatch.attempt(spec, inputs)
    assert result.run.kernel == f"sla on {kernel.backend}"
    return result


def test_each_head_of_each_item_takes_its_own_share(kernel):
    tensors, shares = kernel.place(x.expand(2, -1, -1, -1) for x in smooth(2, 2048)), (0.0625, 0.25)
    mixed = with_shares(kernel, tensors, [[[0.001], [0.25]], [[0.25], [0.0625]]])
    assert mixed.run.exact_share == pytest.approx(sum(shares) / 2)
    for index, share in enumerate(shares):
        even = with_shares(kernel, tensors, [[[share]] * 2] * 2).out
        assert torch.equal(mixed.out[0, index], even[0, index])
        assert torch.equal(mixed.out[1, 1 - index], even[1, 1 - index])
    errors, taken, difficulties = mixed.measurement.heads.unbind(2)
    torch.testing.assert_close(difficulties, errors * taken**0.7, rtol=1e-3, atol=0)


def test_under_a_bound_a_head_that_needs_nearly_all_keys_starts_with_all(kernel):
    tensors = kernel.place(smooth(2, 2048))
    result = with_shares(kernel, tensors, [[[0.2], [0.9]]], max_error=0.3)
    assert result.measurement.heads[0, :, 1].tolist() == pytest.approx([0.2, 1])
    assert fp64.error(result.out[:, 1], fp64.attention(*tensors)[:, 1]) <= kernel.max_error
