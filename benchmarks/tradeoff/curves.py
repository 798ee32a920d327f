"""The contenders, as a curve of settings for each kernel."""

from __future__ import annotations

from collections.abc import Sequence

from attention_patch.cli.bench.contenders import MODES, Contender, kitchen_sparse, ours

SPARSITIES = (0.95, 0.94, 0.93, 0.92, 0.9, 0.8, 0.7, 0.5)
TOP_K_SPARSITIES = (0.9, 0.8, 0.5)
KITCHEN_RATIOS = (0.1, 0.2)
KITCHEN_NODE_DEFAULTS = {"tau": 1.3, "token_aug": 256}
"""What ComfyUI's Model Sparse Attention node passes to `sol_attn` when it is newly added."""


def curves(sparsities: Sequence[float], peers: bool) -> dict[str, list[Contender]]:
    """A contender's name is its curve's, and then its setting if the curve has several."""
    found = {
        "sla": [ours(f"sla {x}", sparsity=x, **MODES["sla"]) for x in sparsities],
        "plain top-k": [ours(f"plain top-k {x}", sparsity=x, **MODES["sla-plain"]) for x in TOP_K_SPARSITIES],
        "sage2": [ours("sage2", **MODES["sage2"])],
    }
    if peers:
        top_k = f"comfy-kitchen keep {KITCHEN_RATIOS[0]}"
        found[top_k] = list(kitchen_sparse(top_k, topk_ratio=KITCHEN_RATIOS[0]))
        regrouped = "comfy-kitchen regrouped"
        found[regrouped] = [
            contender
            for ratio in KITCHEN_RATIOS
            for contender in kitchen_sparse(f"{regrouped} keep {ratio}", topk_ratio=ratio, key_order_from=0)
        ]
        defaults = "comfy-kitchen node defaults"
        found[defaults] = list(kitchen_sparse(defaults, **KITCHEN_NODE_DEFAULTS))
    return {name: curve for name, curve in found.items() if curve}
