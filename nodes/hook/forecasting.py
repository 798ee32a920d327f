"""Forecasts a ComfyUI sampler's steps.

Its wrapper lies outside CFG, context windows, the cards' threads and compiled blocks, so all of those see either a
whole real step or nothing.
"""

from __future__ import annotations

import functools
import math
import re
from typing import Any

from comfy.model_sampling import CONST
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...runtime.forecast.forecaster import OTHER_CACHE
from ...runtime.forecast.parts import Parts
from . import switch_points
from .coverage import pack_of
from .override import Override

READS_UNCONDITIONAL = "this sampler needs the negative prompt's own result at every step"
MAGNIFIES = "this sampler builds on four earlier steps, and would magnify a forecast's miss"
MAGNIFYING_SAMPLERS = ("sample_lms", "sample_ipndm_v")
STEP_CACHE = re.compile(r"(?i)(?!.*(kv|qwen_image21|animate_?2)).*cache")
"""Those three keep the keys and values of references, and skip no step."""
POST_CFG = "sampler_post_cfg_function"


def wrappers(override: Override) -> dict[str, Any]:
    return {
        WrappersMP.SAMPLER_SAMPLE: functools.partial(_sample, override),
        WrappersMP.PREDICT_NOISE: functools.partial(_predict_noise, override),
    }


def _sample(
    override: Override,
    executor: Any,
    guider: Any,
    sigmas: Tensor,
    extra_args: dict[str, Any],
    callback: Any,
    noise: Tensor,
    latent_image: Tensor | None = None,
    denoise_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    levels = sigmas.tolist()
    flow_levels = [sigma / _scale(override, sigma) for sigma in levels]
    forecaster = override.run.start_forecast(levels, flow_levels, switch_points.steps(guider, levels))
    sizes = [math.prod(shape[1:]) for shape in override.latent_shapes]
    forecaster.parts = Parts(noise, sizes if len(sizes) > 1 else (), denoise_mask)
    if getattr(getattr(executor.class_obj, "sampler_function", None), "__name__", None) in MAGNIFYING_SAMPLERS:
        forecaster.stand_down(MAGNIFIES)
    if cache := _other_cache(guider.model_options):
        forecaster.stand_down(OTHER_CACHE.format(cache))
    try:
        samples = executor(guider, sigmas, extra_args, callback, noise, latent_image, denoise_mask, *args, **kwargs)
        if forecaster.offset is None or not levels[-1]:
            return samples
        # A run that ends with noise left has taken up only a part of the offset.
        offset = forecaster.offset * _scale(override, levels[-1]) * (1 if denoise_mask is None else denoise_mask)
        as_result = functools.partial(override.model_sampling.inverse_noise_scaling, sigmas[-1])
        return samples + (as_result(offset) - as_result(offset * 0))
    finally:
        forecaster.end()


def _predict_noise(
    override: Override,
    executor: Any,
    x: Tensor,
    timestep: Tensor,
    model_options: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    forecaster, coverage, sigma = override.run.forecaster, override.coverage, float(timestep.max())
    if forecaster and len(model_options.get(POST_CFG, ())) > len(executor.class_obj.model_options.get(POST_CFG, ())):
        forecaster.stand_down(READS_UNCONDITIONAL)
    if not (forecaster and forecaster.is_active):
        return executor(x, timestep, model_options, *args, **kwargs)

    scale = _scale(override, sigma)
    if forecaster.begin(sigma / scale, x if scale == 1 else x / scale):
        return forecaster.forecast().mul_(-sigma).add_(x).div_(scale).to(x.dtype)
    offset, coverage.latest_blocks = forecaster.offset, set()
    true_x = x if offset is None else x.add(offset, alpha=scale)
    denoised = executor(true_x, timestep, model_options, *args, **kwargs)
    velocity = true_x.sub(denoised, alpha=scale).div_(sigma)
    del true_x
    if offset is not None:
        denoised = denoised - offset
    if coverage.latest_blocks != coverage.blocks:
        forecaster.stand_down(OTHER_CACHE.format("some blocks did not run"))
    forecaster.record(velocity)
    if forecaster.step + 1 < forecaster.steps or forecaster.offset is None:
        return denoised
    # The last result is the true one, which some workflows use in place of the sampler's.
    denoised = denoised + forecaster.offset
    forecaster.offset *= forecaster.sigmas[-1] / forecaster.sigmas[-2]
    return denoised


def _scale(override: Override, sigma: float) -> float:
    """Divided by this, the sigma and the latent of a model that predicts noise are a flow model's."""
    return 1 if isinstance(override.model_sampling, CONST) else 1 + sigma


def _other_cache(model_options: dict[str, Any]) -> str | None:
    """Such nodes go by that word. One that does not is found out when it first skips a block."""
    options = model_options.get("transformer_options", {})
    names = [*options, *(key for by_key in options.get("wrappers", {}).values() for key in by_key)]
    if wrapper := model_options.get("model_function_wrapper"):
        names.append(pack_of(wrapper))
    return next((name for name in map(str, names) if STEP_CACHE.match(name)), None)
