"""The drop-ins for the block-sparse packages, against attention in fp64 with the mask written out."""

import logging
import random

import pytest
import torch
from support import MAX_ERROR, normal

from attention_patch import last_run
from attention_patch.kernels import sparse_sageattention
from attention_patch.kernels.sparse_sageattention import block_sparse_sage2_attn_cuda, sparse_sageattn
from attention_patch.kernels.testing import fp64

both = pytest.mark.parametrize("function", [sparse_sageattn, block_sparse_sage2_attn_cuda])


def bias_of(mask, block_size, queries, keys):
    rows = torch.arange(queries, device=mask.device) // block_size[0]
    columns = torch.arange(keys, device=mask.device) // block_size[1]
    return (mask[..., rows, :][..., columns] != 0).double().log()


def on(kernel, function, *arguments, **options):
    with kernel.alone():
        result = function(*arguments, **options)
    assert (last_run().kernel, last_run().reason) == (f"{kernel.mode} on {kernel.backend}", None)
    return result


@pytest.mark.parametrize(
    ("function", "block_size"),
    [
        (sparse_sageattn, (128, 64)),
        (block_sparse_sage2_attn_cuda, (128, 64)),
        (block_sparse_sage2_attn_cuda, (64, 128)),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_random_masks_lengths_and_layouts(kernel, function, block_size, seed):
    pick = random.Random(seed)
    queries, keys = pick.randint(129, 400), pick.randint(300, 700)
    q, k, v = kernel.normal(2, 2, queries, keys, 64, key_heads=pick.choice([1, 2]))
    blocks = [-(-tokens // size) for tokens, size in zip((queries, keys), block_size, strict=True)]
    mask = (torch.rand(2, 2, *blocks) < 0.5).to(q.device, [torch.int8, torch.bool, torch.float32][seed])
    mask[0, 0, 1] = 0
    if seed % 2:
        out = on(kernel, function, *(x.transpose(1, 2) for x in (q, k, v)), mask_id=mask, tensor_layout="NHD")
        assert out.is_contiguous()
        out = out.transpose(1, 2)
    else:
        out = on(kernel, function, q, k, v, mask)
    kernel.assert_close(out, fp64.attention(q, k, v, bias=bias_of(mask, block_size, queries, keys)))


@pytest.mark.parametrize("axis", [0, 1])
def test_square_blocks_that_were_split_for_either_card(kernel, axis):
    q, k, v = kernel.normal(1, 2, 300, 300, 64)
    square = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0]], dtype=torch.int8, device=q.device)
    mask = square.repeat_interleave(2, axis).expand(1, 2, -1, -1)
    out, _ = on(kernel, block_sparse_sage2_attn_cuda, q, k, v, mask, scale=0.05, return_sparsity=True)
    kernel.assert_close(out, fp64.attention(q, k, v, 0.05, bias_of(square, (128, 128), 300, 300)))


def test_causal_with_a_mask_that_all_heads_share(kernel):
    q, k, v = kernel.normal(1, 2, 256, 256, 64)
    mask = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 1]], device=q.device)
    bias = bias_of(mask, (128, 64), 256, 256).exp().tril().log()
    out = on(kernel, sparse_sageattn, q, k, v, mask, True)
    kernel.assert_close(out, fp64.attention(q, k, v, bias=bias))


@both
def test_no_mask_is_dense_and_v_may_have_another_type(kernel, function):
    q, k, v = kernel.normal(1, 2, 200, 300, 64)
    out = on(kernel, function, q, k, v.half())
    assert out.dtype == q.dtype and fp64.error(out, fp64.attention(q, k, v)) <= MAX_ERROR


def test_the_functions_that_choose_their_own_blocks_skip_none(kernel):
    q, k, v = kernel.normal(1, 2, 200, 200, 64)
    arguments = *(x.transpose(1, 2) for x in (q, k, v)), None, 0.0, True, 0.05, True, -0.1, None, 0.5, 50, False, "NHD"
    out, skipped = on(kernel, sparse_sageattention.spas_sage2_attn_meansim_topk_cuda, *arguments, return_sparsity=True)
    bias = torch.ones(200, 200, device=q.device).tril().log()
    kernel.assert_close(out.transpose(1, 2), fp64.attention(q, k, v, 0.05, bias))
    assert skipped == 0


def test_without_a_kernel_the_mask_holds_and_the_log_says_why(caplog):
    sparse_sageattention._warn_of_slow_path.cache_clear()
    q, k, v = normal(1, 1, 128, 256, 64, torch.float32)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            out, skipped = block_sparse_sage2_attn_cuda(q, k, v, torch.tensor([[0, 0, 0, 1]]), return_sparsity=True)
    assert skipped == 0.75 and fp64.error(out, fp64.attention(q, k[:, :, 192:], v[:, :, 192:])) < 1e-5
    assert len(caplog.messages) == 1 and "NVIDIA" in caplog.messages[0]


@both
@pytest.mark.parametrize("blocks", [(4, 4), (8, 8), (4, 7), (1, 8), (4, 1)])
def test_a_mask_of_other_blocks_is_never_guessed_at(function, blocks):
    with pytest.raises(ValueError, match=r"^mask_id has shape .* 4 x 8 blocks of 128 x 64"):
        function(*normal(1, 1, 512, 512, 64), torch.ones(1, 1, *blocks))


@pytest.mark.parametrize(
    "bad", [{"dropout_p": 0.1}, {"tensor_layout": "BSHD"}, {"mask_id": [[1]]}, {"q": None}], ids=str
)
def test_bad_arguments_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(bad))} "):
        block_sparse_sage2_attn_cuda(**dict(zip("qkv", normal(1, 1, 4, 4, 64), strict=True)) | bad)
