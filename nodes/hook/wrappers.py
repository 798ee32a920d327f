"""Attaches an override to a model, and follows it through a sampler's run and through each pass of the model."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from pathlib import Path
from typing import Any

from comfy.patcher_extension import WrappersMP

from ..models import linear_branches
from ..models.forward_pass import ModelPass
from ..reporting import prompt_graph, status, training_warnings
from ..reporting.nan_trace import NanTracer, is_finite
from ..reporting.run_report import HOST_KERNEL, SamplerRun
from ..sampling import order_memory
from .override import Override, current

SLOT = "optimized_attention_override"
KEY = "attention_patch"
"""Of the wrappers, and of the attachment that holds a model's latest override."""


def attach(model: Any, override: Override, node_id: str | None) -> None:
    """`model` must be a clone."""
    model.model_options.setdefault("transformer_options", {})[SLOT] = override
    model.set_attachments(KEY, override)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, functools.partial(_sample, override, node_id))
    for kind, wrapper in ((WrappersMP.PREPARE_SAMPLING, _prepare_sampling), (WrappersMP.APPLY_MODEL, _apply_model)):
        model.remove_wrappers_with_key(kind, KEY)
        model.add_wrapper_with_key(kind, KEY, functools.partial(wrapper, override))


def hook_of(model: Any) -> Any:
    return model.model_options.get("transformer_options", {}).get(SLOT)


def _sample(
    override: Override,
    node_id: str | None,
    executor: Any,
    noise: Any,
    latent_image: Any,
    sampler: Any,
    sigmas: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Read now, because a shift node or a LoRA may come after this one.
    guider, (prompt_id, sampler_id) = executor.class_obj, prompt_graph.running_ids()
    branches = guider.model_patcher.attachments.get(linear_branches.ATTACHMENT)
    run = override.begin(guider.model_patcher.get_model_object("model_sampling"), branches)
    run.hook = hook_of(guider)
    run.prompt_id, is_latest = prompt_id, guider.model_patcher.attachments.get(KEY) is override
    override.runs.pop(sampler_id, None)
    override.runs[sampler_id] = run
    if is_latest:
        files = training_warnings.model_files(prompt_graph.upstream("model", "guider").values())
        run.warnings += training_warnings.warnings_for(override.settings, override.schedule, branches, files)
        run.warnings += max_error_warnings(override)
        if override.gathers_units:
            shapes = kwargs.get("latent_shapes") or [noise.shape]
            override.orders = order_memory.orders_for(guider, shapes, sigmas.tolist(), override.steps)
    # Before the run, which may take long.
    status.publish_warnings(node_id, run.warnings)
    started, finished = time.perf_counter(), False
    try:
        samples = executor(noise, latent_image, sampler, sigmas, *args, **kwargs)
        if is_latest and not run.not_finite and not is_finite(samples):
            run.not_finite = "sampler"
        finished = True
        return samples
    finally:
        override.orders.clear()
        run.seconds = time.perf_counter() - started
        run.warnings += hook_conflict_warnings(override, run, is_latest) if finished else ["The run did not finish."]
        run.hook = None
        if branches:
            branches.leave_devices()
        # After a device error the times cannot be read, and that must not hide the error itself.
        with contextlib.nullcontext() if finished else contextlib.suppress(RuntimeError):
            status.publish(node_id, override.settings, override.schedule, list(override.runs.values()))


def _prepare_sampling(override: Override, executor: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    size = override.orders.max_bytes
    with order_memory.reserving(model.model, size) if size else contextlib.nullcontext():
        return executor(model, *args, **kwargs)


def max_error_warnings(override: Override) -> list[str]:
    settings = override.settings
    if not settings.max_error or override.gathers_units:
        return []
    if settings.mode != "sla":
        return [f"max_error has no effect in mode {settings.mode}: it applies only to sla."]
    if override.branches:
        return ["max_error has no effect on a model that was trained with SLA, which runs as it was trained."]
    return ["max_error needs regroup on, and skipped at auto or summarize. Until then, sla cannot skip anything."]


def hook_conflict_warnings(override: Override, run: SamplerRun, is_latest: bool) -> list[str]:
    hook = run.hook
    if not run.stats.calls:
        if not is_latest:
            return ["Never called: a later Attention Patch replaced this one."]
        if hook is not override:
            return [f"Never called: a later node replaced this patch with {_name_of(hook)}."]
        return ["Never called: this model does not use ComfyUI's attention hook."]
    warnings = (
        [] if hook is override else [f"{_name_of(hook)} runs in front of this patch, and may keep calls from it."]
    )
    if override.earlier:
        warnings.append(
            f"This patch took over from {_name_of(override.earlier)}, which only gets the calls it declines."
        )
    return warnings


def _name_of(hook: Any) -> str:
    """By its pack or file, without this machine's path."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    if hook is None:
        return HOST_KERNEL
    code = getattr(inspect.unwrap(hook), "__code__", None)
    parts = Path(code.co_filename if code else type(hook).__module__).parts
    pack = parts[parts.index("custom_nodes") + 1] if "custom_nodes" in parts[:-1] else parts[-1]
    return f"the attention of {pack.removesuffix('.py')}"


def _apply_model(
    override: Override,
    executor: Any,
    x: Any,
    t: Any,
    c_concat: Any = None,
    c_crossattn: Any = None,
    control: Any = None,
    transformer_options: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """With ComfyUI's own names, because another pack's wrapper may pass them as keywords."""
    options = {} if transformer_options is None else transformer_options
    orders = None
    if override.orders.max_bytes:
        orders = override.orders.begin_pass(x.device, override.steps.current(options), options)

    def run_model(nan_tracer: NanTracer | None = None) -> Any:
        outer = current.model_pass, current.nan_tracer, current.orders
        model_pass = ModelPass.of(executor.class_obj.diffusion_model, x, c_crossattn, kwargs)
        current.model_pass, current.nan_tracer, current.orders = model_pass, nan_tracer, orders
        try:
            with model_pass.following_blocks() if override.locates_calls else contextlib.nullcontext():
                return executor(x, t, c_concat, c_crossattn, control, options, **kwargs)
        finally:
            current.model_pass, current.nan_tracer, current.orders = outer

    # Read here, because some nodes take the hook again at every step.
    override.run.hook = options.get(SLOT)
    out, run = run_model(), override.run
    if not run.not_finite and not is_finite(out):
        run.not_finite = "model inputs"
        if is_finite(x, t, c_concat, c_crossattn, *kwargs.values()):
            # The second pass is not one of the sampler's, so it is not counted.
            override.run, nan_tracer = SamplerRun(), NanTracer()
            try:
                run_model(nan_tracer)
            finally:
                override.run, run.not_finite = run, nan_tracer.cause
    if orders:
        orders.commit()
    return out
