"""Wan Animate 2 calls FlexAttention, with a mask that shows each frame the whole video and that frame's pose.

For the length of a pass, its processors make a call of torch's SDPA for each frame instead, which a patch can take.
"""

from __future__ import annotations

import functools
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

STOCK = "WanAnimate2AttnProcessor"


class FrameByFrame:
    def __init__(self, module: Any) -> None:
        self._module, self.stock = module, module.processor
        self._call = _calling_sdpa(type(self.stock).__call__)

    @classmethod
    def for_each(cls, model: Module) -> list[FrameByFrame]:
        return [cls(x) for x in model.modules() if type(getattr(x, "processor", None)).__name__ == STOCK]

    def begin(self) -> None:
        if self._module.processor is self.stock and self.stock._parallel_config is None:
            self._module.processor = self

    def end(self) -> None:
        if self._module.processor is self:
            self._module.processor = self.stock

    def __call__(self, module: Module, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        if kwargs.get("kv_cache_mode") != "cached" or torch.is_grad_enabled():
            return self.stock(module, hidden_states, **kwargs)
        # The processor hands its mask on unread.
        kwargs["attention_mask"] = kwargs["origin_latent_frames"] + 1, kwargs["origin_latent_hw"]
        return self._call(self.stock, module, hidden_states, **kwargs)


@functools.cache
def _calling_sdpa(function: Any) -> Any:
    """A copy that finds our function under the name of diffusers' own, so that other models keep theirs."""
    names = function.__globals__ | {"dispatch_attention_fn": _attend}
    # Or torch.compile would look in the module of that name.
    del names["__name__"]
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


def _attend(q: Tensor, k: Tensor, v: Tensor, attn_mask: tuple[int, int], **_: Any) -> Tensor:
    """The poses follow the video's padding. The first frame is the reference picture, and has none."""
    (frames, size), poses = attn_mask, q.shape[1]
    out = torch.zeros_like(q)
    for frame in range(frames):
        rows, pose = (
            slice(frame * size, (frame + 1) * size),
            slice(poses + max(frame - 1, 0) * size, poses + frame * size),
        )
        keys, values = (torch.cat([x[:, : frames * size], x[:, pose]], 1).transpose(1, 2) for x in (k, v))
        out[:, rows] = functional.scaled_dot_product_attention(q[:, rows].transpose(1, 2), keys, values).transpose(1, 2)
    return out
