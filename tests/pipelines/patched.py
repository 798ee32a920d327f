"""What the tests of apply() share: where they run, and how they call a model."""

import functools

import torch
from support import CARD
from torch.utils._pytree import tree_map_only

import attention_patch

BACKEND = next(iter(CARD.architecture.kernels), "reference")
DEVICE = "cpu" if BACKEND == "reference" else "cuda"
# Under a bound, these random models would skip little.
apply = functools.partial(attention_patch.apply, max_error=None)


def placed(model, inputs):
    return model.to(DEVICE), tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), inputs)


def run(model, inputs):
    out = model(**inputs, return_dict=False)[0]
    return out[0] if isinstance(out, list) else out


def calls_by_reason(patch):
    return {row["reason"]: row["calls"] for row in patch.report()["kernels"]}
