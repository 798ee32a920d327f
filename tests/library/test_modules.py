"""SparseLinearAttention and its quantised twin, against SLA's formula and its gradients in fp64."""

import copy
import pickle
import random
import warnings

import pytest
import torch
from support import normal, poison_free_memory
from torch.utils.checkpoint import checkpoint

from attention_patch import KernelError, SageSparseLinearAttention, SparseLinearAttention, last_run
from attention_patch.kernels import selftest
from attention_patch.kernels.backends.eager import reference
from attention_patch.kernels.testing import fp64

BLOCK_SIZES = [(64, 64), (128, 64), (64, 128), (128, 128)]
every_map = pytest.mark.parametrize("feature_map", ["softmax", "elu", "relu"])
MAX_ERROR = {"cpu": 1e-5, torch.float16: 0.002, torch.bfloat16: 0.012}


def trained(kind, head_dim, *arguments, device="cpu", **options):
    """Its linear branch is about as large as its sparse one, so that neither hides the other."""
    module = kind(head_dim, *arguments, **options).to(device)
    module.load_state_dict(
        {"proj_l.weight": torch.randn(head_dim, head_dim) / 4, "proj_l.bias": torch.randn(head_dim) / 20}
    )
    return module


def formula(module, q, k, v):
    parameters = module.proj_l.weight, module.proj_l.bias
    return fp64.sparse_linear_attention(
        q, k, v, *parameters, module.topk, (module.BLKQ, module.BLKK), module.feature_map
    )


def assert_trains(module, tensors, gradient_size=1.0):
    device = tensors[0].device.type
    inputs = [*(x.requires_grad_() for x in tensors), *module.parameters()]
    gradient = torch.randn_like(tensors[0]) * gradient_size
    if device == "cuda":
        poison_free_memory()
    out = module(*tensors)
    assert (last_run().backend, last_run().reason) == ("triton" if device == "cuda" else "blockwise", None)
    assert (out.shape, out.dtype) == (tensors[0].shape, tensors[0].dtype)
    got = out, *torch.autograd.grad(out, inputs, gradient)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    exact = fp64.sparse_linear_attention(*wide, module.topk, (module.BLKQ, module.BLKK), module.feature_map)
    wanted = exact, *torch.autograd.grad(exact, wide, gradient.double())
    for name, x, y in zip(("out", "q", "k", "v", "weight", "bias"), got, wanted, strict=True):
        assert fp64.error(x.detach(), y.detach()) < MAX_ERROR["cpu" if device == "cpu" else module.dtype], name
    assert_infers(module, tensors)


@torch.no_grad()
def assert_infers(module, tensors):
    """Without gradients, a short call on a card has kernels of its own."""
    out = inferred(module, *tensors)
    assert (out.shape, out.dtype) == (tensors[0].shape, tensors[0].dtype)
    assert fp64.error(out, formula(module, *tensors)) < MAX_ERROR[module.dtype if out.is_cuda else "cpu"]


@torch.no_grad()
def inferred(module, q, k, v):
    """Fails if a fallback ran."""
    if q.is_cuda:
        poison_free_memory()
    out = module(q, k, v)
    assert (last_run().backend, last_run().reason) == ("triton" if q.is_cuda else "blockwise", None)
    return out


def inputs_for(module, device, *shape, **options):
    return normal(
        *shape, module.proj_l.in_features, torch.float32 if device == "cpu" else module.dtype, device, **options
    )


@every_map
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize(("head_dim", "use_bf16"), [(128, True), (64, False)])
def test_output_and_gradients(device, feature_map, block_size, head_dim, use_bf16):
    module = trained(SparseLinearAttention, head_dim, 0.3, feature_map, *block_size, use_bf16, device=device)
    assert_trains(module, inputs_for(module, device, 2 if device == "cuda" else 1, 2, 333, 1001))


@pytest.mark.parametrize("seed", range(12))
def test_random_lengths_strides_and_grouped_heads(device, seed):
    pick = random.Random(seed)
    module = trained(
        SparseLinearAttention, 64, pick.uniform(0.01, 1), "softmax", *pick.choice(BLOCK_SIZES), False, device=device
    )
    lengths = [pick.choice([pick.randint(1, 130), 256, pick.randint(130, 900)]) + 1 for _ in range(2)]
    tensors = inputs_for(module, device, pick.randint(1, 2), 4, *lengths, key_heads=pick.choice([2, 4]))
    assert_trains(module, [x.transpose(1, 2).contiguous().transpose(1, 2) if seed % 2 else x for x in tensors])


def test_scores_far_below_zero_beside_padding_and_small_gradients(device):
    module = trained(SparseLinearAttention, 64, 1, use_bf16=False, device=device)
    q, k, v = inputs_for(module, device, 1, 1, 70, 65)
    q[..., 0], k[..., 0] = 12, -12
    out = module(q.requires_grad_(), k.requires_grad_(), v)
    assert fp64.error(out.detach(), formula(module, q, k, v).detach()) < 0.002
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), (q, k)))
    assert_trains(module, inputs_for(module, device, 1, 1, 200, 4000), gradient_size=0.1)


@pytest.mark.parametrize(("block", "keys"), [(64, 4200), (128, 8400), (64, 256 * 64), (64, 256 * 64 + 1)])
def test_without_gradients_on_many_key_blocks(device, block, keys):
    module = trained(SparseLinearAttention, 32, 0.1, "softmax", 64, block, False, device=device)
    assert_infers(module, inputs_for(module, device, 1, 2, 130, keys))


@torch.no_grad()
def test_without_gradients_the_earlier_of_equal_blocks_win(device):
    module = SparseLinearAttention(64, 0.25, use_bf16=False).to(device)
    q, k, v = inputs_for(module, device, 1, 1, 100, 80 * 64)
    k = k[:, :, :64].repeat(1, 1, 80, 1)
    first_quarter = fp64.attention(q, k[:, :, : 20 * 64], v[:, :, : 20 * 64])
    assert fp64.error(inferred(module, q, k, v), first_quarter) < MAX_ERROR[torch.float16]


@torch.no_grad()
def test_without_gradients_a_nan_stays_in_its_head_and_shows(device):
    module = trained(SparseLinearAttention, 64, 0.2, use_bf16=False, device=device)
    q, k, v = inputs_for(module, device, 1, 2, 200, 900)
    clean = inferred(module, q, k, v)
    q[0, 0, 3, 5] = torch.nan
    out = inferred(module, q, k, v)
    assert out[0, 0, 3].isnan().all() and torch.equal(out[0, 1], clean[0, 1])


@pytest.mark.parametrize("kind", [SparseLinearAttention, SageSparseLinearAttention])
@torch.no_grad()
def test_a_module_in_16_bits_follows_changes_to_its_weights(device, kind):
    module = trained(kind, 64, 0.3, use_bf16=False, device=device).half()
    inputs = inputs_for(module, device, 1, 2, 200, 900)
    module(*inputs)
    module.proj_l.weight.neg_()
    assert fp64.error(module(*inputs), formula(module, *inputs)) < 0.04


def test_gradients_repeat_bit_for_bit_under_checkpointing_and_autocast(device):
    selftest.passed.clear()
    module = trained(SparseLinearAttention, 64, 0.2, device=device)
    inputs = [x.requires_grad_() for x in inputs_for(module, device, 1, 2, 900, 900)]
    with torch.autocast(device):
        checkpointed = checkpoint(module, *inputs, use_reentrant=False)
    first, second = (torch.autograd.grad(out.sum(), inputs) for out in (checkpointed, module(*inputs)))
    assert all(map(torch.equal, first, second)) and last_run().reason is None


@pytest.mark.parametrize("kind", [SparseLinearAttention, SageSparseLinearAttention])
def test_untrained_it_is_top_k_and_has_the_papers_state_dict(kind):
    module, (q, k, v) = kind(64, 0.25, BLKQ=64), normal(1, 2, 200, 1000, 64, torch.float32)
    state = {name: (tuple(x.shape), x.dtype, bool(x.any())) for name, x in module.state_dict().items()}
    assert state == {"proj_l.weight": ((64, 64), torch.float32, False), "proj_l.bias": ((64,), torch.float32, False)}
    out, kept = pickle.loads(pickle.dumps(copy.deepcopy(module)))(q, k, v, return_sparsity=True)
    assert kept == 4 / 16 and fp64.error(out.detach(), fp64.sparse_attention(q, k, v, 0.75, "drop", (64, 64))) < 1e-5
    out, kept = module(q[:0], k[:0], v[:0], return_sparsity=True)
    assert (out.shape, kept) == ((0, 2, 200, 64), 1)


@pytest.mark.parametrize(
    "bad",
    [{"topk": 0}, {"topk": 10}, {"topk": "0.1"}, {"BLKQ": 32}, {"BLKK": 256}, {"feature_map": "hedgehog"}],
    ids=str,
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} "):
        SparseLinearAttention(**{"head_dim": 64, "topk": 0.1} | bad)


def test_inputs_of_another_head_dim_are_named():
    with pytest.raises(ValueError, match=r"^q has head_dim 32, but proj_l takes 64"):
        SparseLinearAttention(64, 0.1)(*normal(1, 1, 10, 10, 32))


@pytest.mark.parametrize("kind", [SparseLinearAttention, SageSparseLinearAttention])
def test_tokens_before_heads_get_a_warning(kind):
    inputs = normal(1, 12, 130, 130, 32, torch.float32)
    with pytest.warns(UserWarning, match=r"130 heads of 12 tokens.*transpose\(1, 2\)"):
        kind(32, 0.1)(*(x.transpose(1, 2) for x in inputs))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        kind(32, 0.1)(inputs[0][:, :, :1], *inputs[1:])


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ((True,), (128, 64, torch.bfloat16)),
        ((False,), (128, 64, torch.float16)),
        ((False, True), (128, 64, torch.float16)),
        ((64, 128, False, True), (64, 128, torch.float16)),
    ],
)
def test_both_orders_of_the_quantised_modules_arguments(arguments, meant):
    module = trained(SageSparseLinearAttention, 64, 0.3, "softmax", *arguments)
    inputs = normal(1, 1, 200, 500, 64, torch.float32)
    assert meant == (module.BLKQ, module.BLKK, module.dtype)
    assert fp64.error(module(*inputs), formula(module, *inputs).detach()) < 1e-5


def assert_quantised(kernel, module, *shape, **options):
    q, k, v = kernel.normal(*shape, module.proj_l.in_features, **options)
    if q.is_cuda:
        poison_free_memory()
    with kernel.alone():
        out = module(q, k, v)
        assert (last_run().kernel, last_run().reason) == (f"sla on {kernel.backend}", None)
        assert torch.equal(out, module(q, k, v)) and not out.requires_grad
    kernel.assert_close(out, formula(module, q, k, v).detach())


@every_map
@pytest.mark.parametrize(("head_dim", "dtype"), [(128, torch.bfloat16), (64, torch.float16), (44, torch.float32)])
def test_the_same_weights_on_the_quantised_kernels(kernel, feature_map, head_dim, dtype):
    module = trained(SageSparseLinearAttention, head_dim, 0.15, feature_map, device=kernel.device)
    assert_quantised(kernel, module, 2, 4, *kernel.size((333, 2100), (140, 900)), dtype=dtype, key_heads=2)


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize(("keys", "topk"), [(50, 0.1), (700, 1), (1300, 0.1)])
def test_quantised_at_every_block_size_with_one_block_or_all(kernel, block_size, keys, topk):
    module = trained(SageSparseLinearAttention, 128, topk, "softmax", *block_size, device=kernel.device)
    assert_quantised(kernel, module, 1, 2, 200, keys)


@pytest.mark.parametrize("error", [None, KernelError, torch.cuda.OutOfMemoryError])
def test_the_formula_holds_where_no_kernel_runs(monkeypatch, error):
    def fail(*_):
        raise error("no memory left")

    if error:
        monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
        monkeypatch.setattr(reference, "attend", fail)
    module, inputs = trained(SageSparseLinearAttention, 64, 0.2), normal(1, 2, 300, 900, 64, torch.float32)
    assert fp64.error(module(*inputs), formula(module, *inputs).detach()) < 1e-5
    assert last_run().kernel == "sla on blockwise" and ("memory" if error else "CPU") in last_run().reason


def test_the_quantised_module_gives_true_gradients_to_inputs_that_need_them(device):
    module = trained(SageSparseLinearAttention, 64, 0.3, use_bf16=False, device=device)
    q, k, v = inputs_for(module, device, 1, 1, 200, 500)
    got, wanted = (
        torch.autograd.grad(f(q.requires_grad_(), k, v).sum(), q)[0] for f in (module, lambda *x: formula(module, *x))
    )
    assert fp64.error(got, wanted.double()) < 0.005 and last_run().reason


@pytest.mark.gpu
def test_training_kernels_that_are_wrong_are_set_aside(monkeypatch):
    from attention_patch.kernels.backends.triton import autograd

    def with_a_wrong_gradient(spec, layout, inputs, right=autograd.attend):
        return right(spec, layout, inputs) + (inputs.q - inputs.q.detach())

    monkeypatch.setattr(autograd, "attend", with_a_wrong_gradient)
    module, inputs = trained(SparseLinearAttention, 64, 0.3, device="cuda"), normal(1, 1, 200, 500, 64, device="cuda")
    selftest.passed.clear()
    out = module(*inputs).detach()
    assert last_run().backend == "blockwise" and "self-test" in last_run().reason
    assert fp64.error(out, formula(module, *inputs).detach()) < 0.005
