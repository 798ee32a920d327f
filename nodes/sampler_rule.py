"""Which nodes sample a model. The command patches the same ones as the default mode, so this imports no ComfyUI."""

from __future__ import annotations

from collections.abc import Collection, Mapping

SAMPLER_OUTPUTS = {"GUIDER", "LATENT", "IMAGE", "VIDEO", "AUDIO"}
NOT_SAMPLERS = ("AddNoise", "AttentionPatchReport", "AttentionPatchCompare")
"""They take a model and have such an output. Compare samples, but leaves a patch out."""


def may_sample(class_type: str, outputs: Collection[str]) -> bool:
    """By its outputs' types alone, because a node may list folders to declare its inputs."""
    gives_samples = _is_pipe(outputs) or _is_untyped(outputs) or not SAMPLER_OUTPUTS.isdisjoint(outputs)
    return gives_samples and class_type not in NOT_SAMPLERS


def sampled_inputs(inputs: Mapping[str, str], outputs: Collection[str]) -> list[str]:
    """Of a node that may sample: the inputs whose model it samples. `inputs` has each one's type."""
    if _is_untyped(outputs) and "CONDITIONING" not in inputs.values():
        return []
    # A node that hands the model on may only prepare a latent for the sampler after it.
    if "MODEL" in outputs and not _is_pipe(outputs) and "steps" not in inputs:
        return []
    return [name for name, kind in inputs.items() if kind == "MODEL"]


def _is_pipe(outputs: Collection[str]) -> bool:
    """Several packs bundle the model for their own samplers."""
    return any("PIPE" in kind for kind in outputs)


def _is_untyped(outputs: Collection[str]) -> bool:
    """A node that expands into a sampler may save the result itself, or give it as any type."""
    return all(kind == "*" for kind in outputs)
