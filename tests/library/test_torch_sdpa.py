"""attention_patch.scaled_dot_product_attention means what torch's does."""

import random

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from attention_patch import last_run, scaled_dot_product_attention
from attention_patch.kernels.testing import fp64

TORCH = functional.scaled_dot_product_attention
MAX_ERROR = 0.042


@pytest.fixture
def on_kernels(device, monkeypatch):
    """The device. Calls this small would be left to exact attention, unless a back end is forced."""
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference" if device == "cpu" else "mma")
    return device


def exact(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    q, k, v = q.double(), k.double(), v.double()
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if attn_mask is not None:
        scores = scores + (attn_mask.double().log() if attn_mask.dtype == torch.bool else attn_mask)
    return scores.softmax(-1) @ v


def assert_on_kernels(out, wanted):
    assert last_run().mode != "dense", last_run().reason
    assert out.shape == wanted.shape
    assert fp64.error(out, wanted) <= MAX_ERROR


@pytest.mark.parametrize("seed", range(24))
def test_any_leading_axes_broadcast_on_the_kernels(seed, on_kernels):
    draw = random.Random(seed)
    leading = [draw.choice([2, 3]) for _ in range(seed % 4)]
    queries, keys = draw.choice([70, 130]), draw.choice([90, 150])

    def some_axes():
        return [draw.choice([size, size, 1]) for size in leading][draw.choice([0, 0, 1]) :]

    shapes = [leading, some_axes(), some_axes()]
    if seed % 3 == 0:
        shapes[:2] = shapes[1], shapes[0]
    lengths = queries, keys, keys
    q, k, v = (
        torch.randn(*shape, n, 32).to(on_kernels, torch.bfloat16) for shape, n in zip(shapes, lengths, strict=True)
    )
    bias = torch.randn(*draw.choice([[], [*leading[:-1], 1][: len(leading)]]), 1, keys, device=on_kernels)
    options = draw.choice([{"is_causal": True}, {"scale": 0.1}, {"attn_mask": bias}, {"attn_mask": bias > -0.5}])
    out = scaled_dot_product_attention(q, k, v, **options)
    assert out.dtype == q.dtype
    assert_on_kernels(out, exact(q, k, v, **options))


@pytest.mark.parametrize("batch", [(), (2,), (2, 2)])
def test_grouped_heads(batch, on_kernels):
    q, k, v = (torch.randn(*batch, heads, 100, 32, device=on_kernels).half() for heads in (6, 2, 2))
    assert_on_kernels(scaled_dot_product_attention(q, k, v, enable_gqa=True), exact(q, k, v, enable_gqa=True))


def test_autocast_decides_the_type(on_kernels):
    q, k, v = torch.randn(3, 1, 2, 100, 32, device=on_kernels)
    with torch.autocast(on_kernels, torch.bfloat16):
        out = scaled_dot_product_attention(q, k.half(), v.bfloat16())
    assert out.dtype == torch.bfloat16
    assert_on_kernels(out, exact(q, k, v))


def test_a_default_device_does_not_keep_calls_from_the_kernels(on_kernels):
    with torch.device(on_kernels):
        q, k, v = torch.randn(3, 1, 2, 100, 32)
        assert_on_kernels(scaled_dot_product_attention(q, k, v), exact(q, k, v))


LEFT_TO_TORCH = {
    "dropout": lambda f, x: f(x, x, x, None, 0.5),
    "gradients": lambda f, x: torch.autograd.grad(f(x.requires_grad_(), x, x).square().sum(), x)[0],
    "gradients of the mask": lambda f, x: torch.autograd.grad(f(x, x, x, m := x[0, 0].requires_grad_()).sum(), m)[0],
    "fp64": lambda f, x: f(*[x.double()] * 3),
    "wider values": lambda f, x: f(x, x, x.repeat(1, 1, 1, 2)),
    "axes that only the values have": lambda f, x: f(x[0], x[0], x),
    "other head counts in key and value": lambda f, x: f(x, x[:, :2], x[:, :1], enable_gqa=True),
    "a negative scale": lambda f, x: f(x, x, x, scale=-0.1),
    "no keys": lambda f, x: f(x, x[:, :, :0], x[:, :, :0]),
    "vmap": lambda f, x: torch.vmap(f)(x, x, x),
    "a mask that is a subclass": lambda f, x: f(x[:, :, :8], x, x, causal_lower_right(8, 32)),
    "nested": lambda f, x: f(*[torch.nested.nested_tensor([x[0], x[1, :, :9]])] * 3).to_padded_tensor(0),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", LEFT_TO_TORCH)
def test_what_the_kernels_cannot_serve_is_torchs_own(case, on_kernels):
    if on_kernels == "cuda" and case in ("nested", "gradients of the mask"):
        pytest.skip("torch's own function fails this on a card")
    results = []
    for function in (TORCH, scaled_dot_product_attention):
        torch.manual_seed(0)
        results.append(LEFT_TO_TORCH[case](function, torch.randn(2, 4, 32, 32, device=on_kernels)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5 if "gradients" in case else 0)
    assert last_run().mode == "dense"
    assert last_run().reason


def test_without_a_card_it_is_torchs_own():
    q, k, v = torch.randn(3, 2, 2, 50, 16)
    mask = torch.rand(2, 1, 50, 50) > 0.3
    assert torch.equal(scaled_dot_product_attention(q, k, v, mask), TORCH(q, k, v, mask))
    assert "NVIDIA" in last_run().reason


BAD_CALLS = {
    "grouped heads without enable_gqa": lambda f, x: f(x, x[:, :2], x[:, :2]),
    "heads that do not divide": lambda f, x: f(x, x[:, :3], x[:, :3], enable_gqa=True),
    "mixed types": lambda f, x: f(x, x, x.half()),
    "an integer mask": lambda f, x: f(x, x, x, x.long()),
    "a mask of another length": lambda f, x: f(x, x, x, x[..., :5]),
    "one axis": lambda f, x: f(*[x[0, 0, 0]] * 3),
    "no tensor": lambda f, x: f(x, None, x),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_calls_raise_torchs_own_error(case, on_kernels):
    errors = []
    for function in (TORCH, scaled_dot_product_attention):
        with pytest.raises((RuntimeError, TypeError)) as error:
            BAD_CALLS[case](function, torch.randn(2, 4, 32, 32, device=on_kernels))
        errors.append(repr(error.value))
    assert errors[0] == errors[1]


def test_in_torchs_place(on_kernels, monkeypatch):
    layer = torch.nn.MultiheadAttention(64, 2, device=on_kernels)
    x = torch.randn(100, 2, 64, device=on_kernels)
    wanted = layer(x, x, x, need_weights=False)[0].detach()
    monkeypatch.setattr(functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    assert torch.equal(layer(x, x, x, need_weights=False)[0], wanted)
    with torch.no_grad():
        assert_on_kernels(layer(x, x, x, need_weights=False)[0], wanted)


def test_in_torchs_place_it_does_not_hide_the_builtin_from_compiled_modes(monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", scaled_dot_product_attention)
    assert torch._C._nn.scaled_dot_product_attention in torch.overrides.get_overridable_functions()[functional]


def test_a_full_graph_runs_the_kernels_and_keeps_gradients(on_kernels, monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", scaled_dot_product_attention)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def attend(q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=0.2) * 2

    q, k, v = torch.randn(3, 2, 3, 2, 100, 32, device=on_kernels)
    mask = torch.rand(3, 1, 1, 100, device=on_kernels) > 0.3
    assert_on_kernels(attend(q, k[0], v[0], mask), exact(q, k[0], v[0], mask, scale=0.2) * 2)
    q.requires_grad_()
    outputs = attend(q, k, v, mask), exact(q, k, v, mask, scale=0.2) * 2
    assert fp64.error(*(torch.autograd.grad(out.square().sum(), q)[0] for out in outputs)) < 1e-4
