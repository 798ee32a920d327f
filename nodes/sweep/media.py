"""Keeps a sweep's frames and sound on disk, and measures each render against the first, one frame at a time."""

from __future__ import annotations

import math
import tempfile
import uuid
import wave
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import folder_paths
import numpy as np
import torch
from comfy.model_management import throw_exception_if_processing_interrupted
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

SAME_DECIBELS = 100.0
"""Stands for no difference, because JSON has no infinity."""
JPEG: dict[str, Any] = {"quality": 95, "subsampling": "4:4:4"}
SPECTRUM_SAMPLES = 1024


class Media:
    """The panel's pictures and sound stay in ComfyUI's temporary folder, which ComfyUI empties when it starts."""

    def __init__(self) -> None:
        self.subfolder = f"attention_sweep_{uuid.uuid4().hex}"
        self._folder = Path(folder_paths.get_temp_directory(), self.subfolder)
        self._folder.mkdir(parents=True)
        # Gone with this object, also after a cancel.
        self._exact = tempfile.TemporaryDirectory(dir=self._folder)
        self.shape: tuple[int, ...] = ()
        """Frames, height, width and colours."""
        self.sound_seconds: float | None = None
        self._spectrum: Tensor | None = None

    def add_frames(self, row: int, batches: Sequence[Tensor]) -> dict[str, Any]:
        frames = [frame[..., :3] for batch in batches for frame in batch.reshape(-1, *batch.shape[-3:])]
        if len({frame.shape for frame in frames}) != 1:
            raise ValueError("Attention Sweep needs at least one image, and all of one size.")
        shape = (len(frames), *frames[0].shape[:2], 3)
        if row and shape != self.shape:
            raise ValueError(f"Its frames have the shape {shape}, and the first render's {self.shape}.")
        self.shape, errors = shape, []
        reference = self._read(0)
        with self._path(row).open("wb") as file:
            for number, frame in enumerate(frames):
                throw_exception_if_processing_interrupted()
                if not frame.isfinite().all():
                    raise FloatingPointError(f"Frame {number} holds values that are not numbers.")
                levels = _levels(frame.expand(-1, -1, 3), np.uint16)
                picture = _levels(frame.expand(-1, -1, 3), np.uint8)
                # The reference is kept finely enough to measure against, and the others as a saved video has them.
                (picture if row else levels).tofile(file)
                Image.fromarray(picture).save(self._folder / f"{row}-{number}.jpg", **JPEG)
                if row:
                    errors.append(float(np.square(_shares(levels) - next(reference)).mean(dtype=np.float64)))
        if not row:
            return {}
        worst = max(errors)
        return {"psnr": _decibels(fmean(errors)), "worst_psnr": _decibels(worst), "worst_frame": errors.index(worst)}

    def add_sound(self, row: int, audio: dict[str, Any]) -> dict[str, Any]:
        """It compares spectra, because a shift of phase that nobody hears would swamp a difference of waves."""
        channels, rate = torch.cat(list(audio["waveform"].float().cpu()), 1), int(audio["sample_rate"])
        if not channels.isfinite().all():
            raise FloatingPointError("The sound holds values that are not numbers.")
        with wave.open(str(self._folder / f"{row}.wav"), "wb") as file:
            file.setparams((len(channels), 2, rate, 0, "NONE", ""))
            file.writeframes((channels.T.clamp(-1, 1) * 32767).round().short().numpy().tobytes())
        window = torch.hann_window(SPECTRUM_SAMPLES)
        spectrum = torch.stft(channels, SPECTRUM_SAMPLES, window=window, pad_mode="constant", return_complex=True).abs()
        if not row:
            self._spectrum, self.sound_seconds = spectrum, channels.shape[1] / rate
            return {}
        if self._spectrum is None or spectrum.shape != self._spectrum.shape:
            raise ValueError("Its sound is not as long as the first render's.")
        noise, signal = (float(x.double().square().sum()) for x in (spectrum - self._spectrum, self._spectrum))
        return {"audio_snr": _decibels(noise / (signal + 1e-30))}

    def side_by_side(self, row: int) -> Tensor:
        """Backed by a file, so that it takes no memory unless a node reads it."""
        frames, height, width, colours = self.shape
        with tempfile.TemporaryFile(dir=self._folder) as file:
            for left, right in zip(self._read(0), self._read(row), strict=True):
                file.write(np.hstack((left, right)).data)
            file.flush()
            both = np.memmap(file, np.float32, "c", shape=(frames, height, 2 * width, colours))
        self._exact.cleanup()
        return torch.from_numpy(both)

    def _path(self, row: int) -> Path:
        return Path(self._exact.name, str(row))

    def _read(self, row: int) -> Iterator[NDArray[np.float32]]:
        count, *size = self.shape
        with self._path(row).open("rb") as file:
            for _ in range(count):
                yield _shares(np.fromfile(file, np.uint8 if row else np.uint16, math.prod(size)).reshape(size))


def _levels(frame: Tensor, kind: type[np.unsignedinteger]) -> NDArray[np.unsignedinteger]:
    return (frame.float().clamp(0, 1) * np.iinfo(kind).max).round().cpu().numpy().astype(kind, order="C")


def _shares(levels: NDArray[Any]) -> NDArray[np.float32]:
    return levels.astype(np.float32) / np.float32(np.iinfo(levels.dtype).max)


def _decibels(relative_error: float) -> float:
    """Of a mean square."""
    return round(min(-10 * math.log10(relative_error + 1e-30), SAME_DECIBELS), 2)
