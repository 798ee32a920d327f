"""Attaches an override to a model, and follows it through a sampler's run and through each pass of the model."""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any

from comfy.patcher_extension import WrappersMP

from ...runtime.report import nan_trace, verdict
from ...runtime.report.run_report import UNFINISHED
from .. import host_patches
from ..models import linear_branches
from ..models.locator import Locator
from . import forecasting, memory_compiler, order_memory
from .hooked_pass import HookedPass, catching_stray_calls
from .host import SLOT
from .override import Override
from .split_samplers import other_steps

KEY = "attention_patch"
"""Of the wrappers, and of the attachment that holds a model's latest override."""


def attach(model: Any, override: Override) -> None:
    """`model` must be a clone. An earlier patch keeps its outermost wrapper, to say that it was replaced."""
    model.model_options.setdefault("transformer_options", {})[override.slot] = override
    model.set_attachments(KEY, override)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, functools.partial(_sample, override))
    wrappers = {
        WrappersMP.PREPARE_SAMPLING: functools.partial(_prepare_sampling, override),
        WrappersMP.APPLY_MODEL: functools.partial(_apply_model, override),
    }
    if override.settings.forecast:
        wrappers |= forecasting.wrappers(override)
    for kind in model.wrappers.keys() - {WrappersMP.OUTER_SAMPLE}:
        model.remove_wrappers_with_key(kind, KEY)
    for kind, wrapper in wrappers.items():
        model.add_wrapper_with_key(kind, KEY, wrapper)


def detach(model: Any) -> None:
    for kind in list(model.wrappers):
        model.remove_wrappers_with_key(kind, KEY)


def hook_of(model: Any, slot: str = SLOT) -> Any:
    return model.model_options.get("transformer_options", {}).get(slot)


def _sample(
    override: Override, executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Any, *args: Any, **kwargs: Any
) -> Any:
    # Read now, because a shift node or a LoRA may come after this one.
    guider, model = executor.class_obj, executor.class_obj.model_patcher
    branches, is_latest = model.attachments.get(linear_branches.ATTACHMENT), model.attachments.get(KEY) is override
    run = override.begin(model.get_model_object("model_sampling"), model.load_device, branches)
    override.coverage.hook = hook_of(guider, override.slot)
    override.latent_shapes = kwargs.get("latent_shapes") or [noise.shape]
    run.schedule.before, run.schedule.after = other_steps(sigmas, noise)
    if is_latest:
        run.warnings += verdict.max_error_warnings(run)
        if run.gathers_units:
            run.orders = order_memory.orders_for(guider, override.latent_shapes, sigmas.tolist(), run.schedule)
    override.announce(guider, is_latest)
    started, finished = time.perf_counter(), False
    try:
        with host_patches.around_attention(catching_stray_calls), memory_compiler.respecting_pauses():
            samples = executor(noise, latent, sampler, sigmas, *args, **kwargs)
        if is_latest and len(sigmas) > 1:
            verdict.enforce_strict(run, override.why_missed())
        if is_latest and not run.not_finite and not nan_trace.is_finite(samples):
            if override.repeats_passes:
                run.not_finite = "sampler"
            else:
                run.warnings.append(nan_trace.UNTRACED)
        finished = True
        return samples
    finally:
        run.orders.clear()
        run.seconds = time.perf_counter() - started
        run.warnings += _conflicts(override, is_latest) if finished else [UNFINISHED]
        override.coverage.hook = None
        if branches:
            branches.leave_devices()
        # After a device error the times cannot be read, and that must not hide the error itself.
        with contextlib.nullcontext() if finished else contextlib.suppress(RuntimeError):
            override.publish()


def _conflicts(override: Override, is_latest: bool) -> list[str]:
    was_called = bool(override.run.stats.calls)
    if not is_latest and not was_called:
        return ["Never called: a later Attention Patch replaced this one."]
    warnings = override.coverage.other_hooks(override, override.earlier) if was_called else []
    if is_latest and (missed := override.why_missed()):
        warnings.append(missed)
    return warnings


def _prepare_sampling(override: Override, executor: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    size, started = override.run.orders.max_bytes, time.perf_counter()
    with host_patches.reserving(model.model, size) if size else contextlib.nullcontext():
        prepared = executor(model, *args, **kwargs)
    override.run.stats.loading_seconds += time.perf_counter() - started
    return prepared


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
    run, model, step = override.run, executor.class_obj, override.step(options)
    # Read here, because some nodes take the hook again at every step.
    override.coverage.hook = options.get(override.slot)
    if verdict.why_strict(run):
        _enforce_strict_early(override, step.number)
    if "multigpu_thread_device" in options:
        run.stats.parallel_cards.add(options["multigpu_thread_device"])
    card = options.get("multigpu_thread_device", x.device)
    head_shares = run.head_shares(step, card)
    orders = run.orders.begin_pass(
        step,
        card=card,
        latent=x,
        window=tuple(getattr(options.get("context_window"), "index_list", ())),
        batched=len(options.get("cond_or_uncond") or (0,)),
        is_alone="multigpu_thread_device" in options,
    )

    def run_model(nan_tracer: nan_trace.NanTracer | None = None) -> Any:
        locator = Locator.of(model.diffusion_model, x, c_crossattn, kwargs, model.latent_format)
        model_pass = HookedPass(override, step, options, locator)
        model_pass.orders, model_pass.head_shares, model_pass.nan_tracer = orders, head_shares, nan_tracer
        with (
            model_pass.following(model.diffusion_model, locator.modules) as blocks,
            override.coverage.watching(model_pass, blocks),
        ):
            return executor(x, t, c_concat, c_crossattn, control, options, **kwargs)

    out = run_model()
    if override.repeats_passes and not run.not_finite and not nan_trace.is_finite(out):
        # Stays, should the second pass fail.
        run.not_finite = "model"
        run.not_finite = nan_trace.cause((x, t, c_concat, c_crossattn, *kwargs.values()), run_model)
    if orders:
        orders.commit()
    return out


def _enforce_strict_early(override: Override, step: int) -> None:
    """As each step begins, so that a long run does not go on only to be thrown away."""
    coverage = override.coverage
    # No other card's pass of this step may start until the earlier steps are judged.
    with coverage.lock:
        if step > coverage.checked_step and (coverage.blocks or override.run.stats.calls):
            verdict.enforce_strict(override.run, override.why_missed())
        coverage.checked_step = max(coverage.checked_step, step)
