"""Says when a run did not get what its patch was set to, and stops it under `strict` or for a trained branch."""

from __future__ import annotations

from ...kernels.errors import KernelError
from ..model_pass import OTHER_ATTENTION
from ..run import SamplingRun
from ..schedule import DENSE_BLOCK, EARLY_STEP, OUTSIDE_SCHEDULE
from .run_report import is_own

AS_INTENDED = (None, OUTSIDE_SCHEDULE, EARLY_STEP, DENSE_BLOCK, *OTHER_ATTENTION)


def max_error_warnings(run: SamplingRun) -> list[str]:
    settings = run.settings
    if not settings.max_error or run.gathers_units:
        return []
    if settings.mode != "sla":
        return [f"max_error needs mode sla, and has no effect in mode {settings.mode}."]
    if run.branches:
        return ["max_error has no effect on a model that was trained with SLA, which runs as it was trained."]
    if settings.gathers_units:
        return ["max_error needs the CUDA kernels, which measure the error. Set it to 0, or sla cannot skip anything."]
    return ["max_error needs regroup on, and skipped at auto or summarize. Until then, sla cannot skip anything."]


def why_mode_unused(run: SamplingRun) -> str | None:
    """The reasons, if no call so far has run sparse in `sla`, or in 8 bits in another mode."""
    mode, rows = run.settings.mode, list(run.stats.calls)
    if mode == "dense" or (mode == "sla" and not run.wants_sparse):
        return None
    ran = {kernel.partition(" ")[0] for kernel, _ in rows if is_own(kernel)}
    if "sla" in ran or (mode != "sla" and ran - {"dense"}):
        return None
    reasons = dict.fromkeys(str(reason) for _, reason in rows if reason not in AS_INTENDED)
    return "; ".join(reasons) or "the sequence is too short to skip any of it"


def enforce_strict(run: SamplingRun, why_missed: str | None) -> None:
    """Judges the run so far. `why_missed` is the host's account of calls that never arrived."""
    mode, problem = run.settings.mode, why_missed
    # `auto` names no kernel.
    if not problem and mode != "auto" and (reasons := why_mode_unused(run)):
        problem = f"No call ran as {mode}: {reasons}."
    if problem and (why := why_strict(run)):
        run.warnings.append(problem)
        raise KernelError(f"{problem} Attention Patch stopped the run, because {why}.")


def why_strict(run: SamplingRun) -> str | None:
    if run.settings.strict:
        return "strict is on"
    if run.branches and run.settings.mode == "sla":
        return f"{run.branches.file_name} was trained with SLA, and its video would be wrong without it"
    return None
