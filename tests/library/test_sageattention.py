"""The drop-ins for the `sageattention` package."""

import importlib
import importlib.util
import inspect

import pytest
import torch
from support import MAX_ERROR, normal

import attention_patch
from attention_patch import last_run
from attention_patch.kernels.sageattention import sageattn3_blackwell
from attention_patch.kernels.testing import fp64

COMMON = "q k v tensor_layout is_causal"
PARAMETERS = {
    "sageattn": f"{COMMON} sm_scale return_lse attn_mask",
    "sageattn_varlen": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k is_causal sm_scale smooth_k",
    "sageattn_qk_int8_pv_fp16_triton": "q k v tensor_layout quantization_backend is_causal attn_mask sm_scale smooth_k"
    " return_lse",
    "sageattn_qk_int8_pv_fp16_cuda": f"{COMMON} qk_quant_gran sm_scale pv_accum_dtype smooth_k smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda": f"{COMMON} qk_quant_gran sm_scale pv_accum_dtype smooth_k smooth_v return_lse",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": f"{COMMON} qk_quant_gran sm_scale pv_accum_dtype smooth_k return_lse",
}


@pytest.fixture(params=["reference", pytest.param("wgmma", marks=pytest.mark.hopper)])
def backend(request, monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", request.param)
    return request.param, "cpu" if request.param == "reference" else "cuda"


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_are_in_its_order(name):
    assert list(inspect.signature(getattr(attention_patch, name)).parameters) == [*PARAMETERS[name].split(), "kwargs"]


@pytest.mark.parametrize(
    ("name", "options", "mode"),
    [
        ("sageattn", {"smooth_k": False}, "sage2"),
        ("sageattn_qk_int8_pv_fp16_triton", {}, "int8"),
        ("sageattn_qk_int8_pv_fp16_cuda", {"pv_accum_dtype": "fp16+fp32"}, "int8"),
        ("sageattn_qk_int8_pv_fp8_cuda", {}, "sage2++"),
        ("sageattn_qk_int8_pv_fp8_cuda", {"pv_accum_dtype": "fp32+fp32"}, "sage2"),
        ("sageattn_qk_int8_pv_fp8_cuda_sm90", {}, "sage2"),
        ("sageattn_qk_int8_pv_fp8_cuda_sm90", {"pv_accum_dtype": "fp32+fp16"}, "sage2++"),
    ],
)
def test_every_argument_that_changes_the_formula(backend, name, options, mode):
    inputs, mask = normal(1, 2, 300, 300, 64, device=backend[1]), torch.arange(300, device=backend[1]) % 3 == 0
    formula = {"tensor_layout": "NHD", "is_causal": True, "sm_scale": 0.05, "attn_mask": mask, "return_lse": True}
    out, lse = getattr(attention_patch, name)(*(x.transpose(1, 2) for x in inputs), **formula, **options)
    bias = mask.expand(300, -1).tril().double().log()
    assert last_run().kernel == f"{mode} on {backend[0]}" and lse.shape == (1, 2, 300)
    assert fp64.error(out.transpose(1, 2), fp64.attention(*inputs, 0.05, bias)) <= MAX_ERROR


def test_varlen(backend):
    q, k, v = normal(2, 2, 150, 250, 64, device=backend[1])
    starts = [torch.tensor([0, n, 2 * n], dtype=torch.int32, device=q.device) for n in (150, 250)]
    out = attention_patch.sageattn_varlen(*(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)), *starts, 150, 250)
    assert last_run().backend == backend[0]
    assert fp64.error(out.view(2, 150, 2, 64).transpose(1, 2), fp64.attention(q, k, v)) <= MAX_ERROR


def test_flash_attentions_keywords_and_an_output_whose_heads_merge(backend):
    inputs = normal(1, 2, 200, 200, 64, device=backend[1])
    keywords = {"causal": True, "softmax_scale": 0.05, "window_size": (-1, -1), "dropout_p": 0.0, "alibi_slopes": None}
    out = attention_patch.sageattn(*(x.transpose(1, 2) for x in inputs), "NHD", **keywords)
    bias = torch.ones(200, 200, device=backend[1]).tril().log()
    assert last_run().backend == backend[0] and out.is_contiguous()
    assert fp64.error(out.transpose(1, 2), fp64.attention(*inputs, 0.05, bias)) <= MAX_ERROR


def test_sageattention_3_with_its_own_order(backend):
    inputs, mask = normal(1, 2, 200, 200, 64, device=backend[1]), torch.arange(200, device=backend[1]) % 3 == 0
    out = sageattn3_blackwell(*inputs, mask, True, False)
    assert last_run().backend == backend[0]
    assert fp64.error(out, fp64.attention(*inputs, bias=mask.expand(200, -1).tril().double().log())) <= MAX_ERROR


@pytest.mark.parametrize(("queries", "keys"), [(128, 384), (200, 150)])
def test_sageattention_3_and_flash_attentions_causal_align_with_the_last_keys(backend, queries, keys):
    inputs = normal(1, 2, queries, keys, 64, device=backend[1])
    row, column = (torch.arange(count, device=backend[1]) for count in (queries, keys))
    bias, added = (column - keys <= row[:, None] - queries).double().log(), (column % 3).to(inputs[0].dtype)
    out = sageattn3_blackwell(*inputs, is_causal=True, tensor_layout="NHD", return_lse=True)
    assert last_run().backend == backend[0] and fp64.error(out, fp64.attention(*inputs, bias=bias)) <= MAX_ERROR
    out = attention_patch.sageattn(*inputs, causal=True, attn_mask=added)
    assert fp64.error(out, fp64.attention(*inputs, bias=bias + added)) <= MAX_ERROR


def test_the_output_is_contiguous_whatever_the_inputs(backend):
    inputs = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in normal(2, 2, 64, 64, 64, device=backend[1]))
    assert attention_patch.sageattn(*inputs).is_contiguous()


def test_varlen_in_buffers_that_are_larger_than_the_sequences(backend):
    q, k, v = normal(1, 2, 200, 300, 64, device=backend[1])
    starts = [torch.tensor(bounds, dtype=torch.int32, device=q.device) for bounds in ([0, 150], [20, 270])]
    arguments = *(x[0].transpose(0, 1) for x in (q, k, v)), *starts, 150, 250
    out, exact = attention_patch.sageattn_varlen(*arguments), fp64.attention(q, k[:, :, 20:270], v[:, :, 20:270])
    assert last_run().backend == backend[0] and out.shape == (200, 2, 64)
    assert fp64.error(out[None, :150].transpose(1, 2), exact[:, :, :150]) <= MAX_ERROR
    with pytest.raises(ValueError, match=r"^causal needs"):
        attention_patch.sageattn_varlen(*arguments, causal=True)


def test_varlen_with_padding_as_a_sequence_that_has_no_keys(backend):
    q, k, v = normal(1, 2, 300, 200, 64, device=backend[1])
    starts = [torch.tensor(bounds, dtype=torch.int32, device=q.device) for bounds in ([0, 250, 300], [0, 200, 200])]
    out = attention_patch.sageattn_varlen(*(x[0].transpose(0, 1) for x in (q, k, v)), *starts, 300, 200, False, 0.05)
    assert last_run().backend == backend[0] and not out[250:].any()
    assert fp64.error(out[None, :250].transpose(1, 2), fp64.attention(q[:, :, :250], k, v, 0.05)) <= MAX_ERROR


@pytest.mark.parametrize(
    "bad",
    [
        {"pv_accum_dtype": "fp4"},
        {"tensor_layout": "BSHD"},
        {"dropout_p": 0.1},
        {"window_size": (64, 64)},
        {"softcap": 30.0},
        {"attention_mask": torch.ones(1, 4)},
    ],
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} "):
        attention_patch.sageattn_qk_int8_pv_fp8_cuda(*normal(1, 1, 4, 4, 64), **bad)


def test_one_call_makes_the_import_ours(no_sageattention):
    attention_patch.replace_sageattention()
    assert importlib.util.find_spec("sageattention")
    for module in map(importlib.import_module, ("sageattention", "sageattention.core")):
        assert all(getattr(module, name) is getattr(attention_patch, name) for name in PARAMETERS)
