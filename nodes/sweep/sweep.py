"""One sweep: which render comes next, and the facts that its node shows meanwhile."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import comfyui_version
import torch
from torch import Tensor

from ... import __version__
from ...runtime.forecast.forecaster import NOT_SMOOTH
from ...runtime.report.run_report import all_warnings, is_own, report
from ...runtime.report.summary import added_work
from .. import default_patches
from ..reporting import results, status
from ..reporting.prompt_graph import Prompt
from . import advice, candidates
from .copies import Copies, Link
from .media import Media
from .render import Render

FORMAT_VERSION = 1
EVENT = "attention_patch.sweep"
FEWEST_FORECAST_STEPS = 8
USUAL_FRAME_RATE = 24
FIGURES = ("seconds", "speed_up", "psnr", "worst_psnr", "worst_frame", "audio_snr")
_log = logging.getLogger("attention_patch")


class Sweep:
    def __init__(self, node_id: str, prompt: Prompt, ends: Mapping[str, Link], settings: str) -> None:
        self._typed = candidates.parse(settings)
        self.copies = Copies(prompt, ends)
        self._node_id, self._frame_rate, self._media = node_id, _frame_rate(prompt), Media()
        self.render = self._reference = Render(None, None)
        self._can_forecast = True
        card, patches = status.card(), self.copies.patches
        added = [key for key, node in patches.items() if default_patches.source_of(node)]
        self.facts: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "card": {"name": card.name, "family": card.family},
            "versions": {
                "Attention Patch": __version__,
                "ComfyUI": comfyui_version.__version__,
                "torch": str(torch.__version__),
            },
            "patches": [key for key in patches if key not in added],
            "default_mode": next((patches[key]["inputs"]["mode"] for key in added), None),
            "default_mode_inputs": [user for key in added for user in self.copies.users_of(key)],
            "rows": [],
            **dict.fromkeys(("stages", "video", "renders", "progress", "recommended", "table")),
        }
        """The history holds this very object, because a node that expands gives its output before its copies run."""
        self._announce(len(self._typed) or candidates.MOST_CHOSEN)

    def record(self, images: Sequence[Tensor], audio: dict[str, Any] | None) -> bool:
        """Takes what the latest render made, and returns whether another follows."""
        self.facts["rows"] = rows = [*self.facts["rows"], self._row(images, audio)]
        if len(rows) == 1:
            self._describe_run()
        waiting = self._typed[len(rows) - 1 :] if self._typed else self._chosen()
        if waiting:
            self.render = Render(waiting[0], self._reference)
            self._announce(len(waiting) - 1)
        return bool(waiting)

    def finish(self) -> Tensor:
        """Returns the reference's frames beside the recommended ones, or else beside the closest candidate's."""
        rows = self.facts["rows"]
        recommended = advice.recommend(rows)
        closest = max(rows, key=lambda row: -1 if row["psnr"] is None else row["psnr"])
        frames = self._media.side_by_side(recommended["row"] or rows.index(closest))
        self._reference.samples.clear()
        self.facts |= {"renders": len(rows), "progress": None, "recommended": recommended}
        self.facts["table"] = advice.table(self.facts)
        self._publish(f"finished.\n{self.facts['table']}")
        return frames

    def _row(self, images: Sequence[Tensor], audio: dict[str, Any] | None) -> advice.Row:
        render, number = self.render, len(self.facts["rows"])
        row: advice.Row = {
            "settings": render.inputs,
            "label": candidates.label(render.inputs),
            **dict.fromkeys(FIGURES),
        }
        if not number and not any(stage.is_patched for stage in render.stages):
            raise ValueError(
                "No sampler ran a model with an Attention Patch. A switch may have passed the patch by, or another"
                " node's choice of attention has kept the default mode away: the log says so."
            )
        try:
            if not render.error:
                sound = self._media.add_sound(number, audio) if audio else {}
                row |= sound | self._media.add_frames(number, images)
                speed_up = self._reference.seconds / (render.seconds or self._reference.seconds)
                row |= {"seconds": round(render.seconds, 4), "speed_up": round(speed_up, 3)}
        except (ValueError, FloatingPointError) as error:
            if not number:
                raise
            render.error = type(error).__name__, str(error)
        row["error"] = render.error and dict(zip(("kind", "message"), render.error, strict=True))
        return row | self._what_ran()

    def _what_ran(self) -> advice.Row:
        facts = report(status.card(), None, self.render.runs)
        kernels = list(dict.fromkeys(row["kernel"] for row in facts["kernels"] if is_own(row["kernel"])))
        ran, warnings, skipped = list(kernels) or ["ComfyUI's own attention"], all_warnings(facts), 0
        warnings += added_work(facts)
        if forecast := facts["forecast"]:
            skipped = forecast["steps"] - len(forecast["real_steps"])
            ran.append(f"{skipped} of {forecast['steps']} steps forecast")
        if forecast and forecast["reason"]:
            warnings.append(f"No step was forecast: {forecast['reason']}.")
            # Only a higher slider changes that reason.
            self._can_forecast = NOT_SMOOTH in forecast["reason"]
        return {"kernels": kernels, "forecast_steps": skipped, "ran": ", ".join(ran), "warnings": warnings}

    def _describe_run(self) -> None:
        frames, height, width, _ = self._media.shape
        seconds = self._media.sound_seconds
        self.facts["stages"] = [{"family": x.family, "latent": x.latent, "steps": x.steps} for x in self.render.stages]
        self.facts["video"] = {
            "frames": frames,
            "width": width,
            "height": height,
            "frame_rate": self._frame_rate or (frames / seconds if seconds else USUAL_FRAME_RATE),
            "has_sound": seconds is not None,
            "subfolder": self._media.subfolder,
        }

    def _chosen(self) -> list[candidates.Inputs]:
        """Those still to render. A candidate may have shown that this sampler cannot be forecast."""
        stages, tried = self._reference.stages, [row["settings"] for row in self.facts["rows"][1:]]
        has_steps = any(stage.is_patched and stage.steps >= FEWEST_FORECAST_STEPS for stage in stages)
        can_skip, is_trained = any(stage.can_skip for stage in stages), self._reference.inputs is not None
        suited = candidates.choose(can_skip, has_steps and self._can_forecast, is_trained)
        return [inputs for inputs in suited if inputs not in tried][: candidates.MOST_CHOSEN - len(tried)]

    def _announce(self, renders_after: int) -> None:
        number = len(self.facts["rows"]) + 1
        self.facts["renders"] = renders = number + renders_after
        at_most = "" if self._typed or number > 1 else "at most "
        self.facts["progress"] = f"Render {number} of {at_most}{renders}: {candidates.label(self.render.inputs)}"
        self._publish(self.facts["progress"])

    def _publish(self, text: str) -> None:
        _log.info("Attention Sweep: %s", text)
        results.add(self._node_id, sweep=dict(self.facts))
        status.send(EVENT, {"node": self._node_id, "sweep": dict(self.facts)})


def _frame_rate(prompt: Prompt) -> float | None:
    """Images carry none, so it is the one with which the workflow saves or conditions its video."""
    rates = (node["inputs"].get(name) for node in prompt.values() for name in ("fps", "frame_rate"))
    return next((rate for rate in rates if isinstance(rate, int | float) and rate > 0), None)
