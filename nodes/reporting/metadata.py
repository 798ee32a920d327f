"""Notes what made a picture or a video in its metadata: on each patch of its prompt, and in its workflow's `extra`.

A sampler cannot reach the workflow that save nodes will write. So as a prompt is queued, the two get one shared
object for each patch, which the samplers then fill.
"""

from __future__ import annotations

import contextlib
from typing import Any

from . import prompt_graph, samplings
from .samplings import Sampling

KEY = "attention_patch"


def prepare(request: dict[str, Any], sources: dict[str, str | None]) -> None:
    """`sources` has, by patch, where the default mode was set if that added it."""
    prompt, notes = request["prompt"], {}
    for patch_id, source in sources.items():
        # ComfyUI may have their samples in its cache.
        earlier = {node_id: found.made_with for node_id, found in samplings.among(patch_id, prompt).items()}
        notes[patch_id] = {"default_mode": source, "samplers": earlier}
        prompt[patch_id].setdefault("_meta", {})[KEY] = notes[patch_id]
    with contextlib.suppress(KeyError):
        workflow = request["extra_data"]["extra_pnginfo"]["workflow"]
        # The workflow may have come from an earlier output.
        workflow.get("extra", {}).pop(KEY, None)
        if notes:
            workflow.setdefault("extra", {})[KEY] = notes


def note(patch_id: str, sampling: Sampling) -> None:
    """It holds no times and nothing of the machine, because people share these files."""
    runs = sampling.runs
    sampling.made_with.update(
        mode=runs[0].settings.mode,
        kernels=list(dict.fromkeys(kernel for run in runs for kernel, _ in run.stats.calls)),
        forecast_steps=sum(len(run.forecaster.forecast_steps) for run in runs if run.forecaster),
    )
    with contextlib.suppress(KeyError, TypeError):
        prompt_graph.prompt_to_save()[patch_id]["_meta"][KEY]["samplers"][sampling.node_id] = sampling.made_with
