"""Knowing which transformer block is running, in a model that does not say."""

import pytest
import torch

from attention_patch.nodes.models.blocks import following


@pytest.mark.parametrize("compiled", [None, "whole", "each block"])
def test_every_pass_is_followed_and_an_error_leaves_no_hook(compiled):
    entered, seen = [], []

    @torch.compiler.disable
    def attention(x):
        seen.append(entered[-1])
        return x

    class Block(torch.nn.Module):
        def forward(self, x):
            return attention(attention(x + 1)) * 2

    blocks = [torch.compile(Block(), backend="eager") if compiled == "each block" else Block() for _ in range(3)]
    model = torch.nn.Sequential(*blocks)
    model = torch.compile(model, backend="eager") if compiled == "whole" else model
    for _ in range(3):
        with following(blocks, entered.append):
            model(torch.ones(1))
    assert seen == [0, 0, 1, 1, 2, 2] * 3
    with pytest.raises(InterruptedError), following(blocks, entered.append):
        raise InterruptedError
    assert not any(block._forward_pre_hooks for block in blocks)
