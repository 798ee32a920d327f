"""SLA's trained linear branch: proj_l(phi(Q) (phi(K)ᵀ V) / (phi(Q) . sum(phi(K)) + 1e-5))."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import elu

EPSILON = 1e-5
FEATURE_MAPS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(-1),
    "elu": lambda x: elu(x) + 1,
    "relu": torch.relu,
}


@dataclass(frozen=True)
class LinearBranch:
    weight: Tensor
    bias: Tensor
    """Those of `proj_l`, on the inputs' device."""
    feature_map: str = "softmax"

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """In plain torch, one key head at a time, in fp32 or wider."""
        wide, phi = torch.promote_types(q.dtype, torch.float32), FEATURE_MAPS[self.feature_map]
        heads = []
        with torch.autocast(q.device.type, enabled=False):
            for queries, keys, values in zip(q.chunk(k.shape[1], 1), k.split(1, 1), v.split(1, 1), strict=True):
                queries, keys = phi(queries.to(wide)), phi(keys.to(wide))
                projected = keys.mT @ values.to(wide) @ self.weight.to(wide).T
                heads.append(queries @ projected / (queries @ keys.sum(2)[..., None] + EPSILON) + self.bias.to(wide))
        return torch.cat(heads, 1)

    def projected_means(self, sums: Tensor, totals: Tensor) -> Tensor:
        """Each feature's mean of V, through the weight. Unlike the sums, these fit 16 bits at any length."""
        # fp64 is out of reach of autocast and TF32, and these are few.
        means = (sums / totals.where(totals > 0, 1)[..., None]).double()
        return means @ self.weight.double().T
