"""Finds the steps of a schedule that other samplers run, so that a split one gets the shares of a single run."""

from __future__ import annotations

from torch import Tensor


def other_steps(sigmas: Tensor, noise: Tensor) -> tuple[list[float] | None, list[float] | None]:
    """The sigmas of those before this sampler's and of those after them. None where they are not known.

    ComfyUI splits a schedule by slicing it, so the rest is still in the tensor's storage.
    """
    start, stored = int(sigmas.storage_offset()), sigmas.untyped_storage().nbytes() // sigmas.element_size()
    whole, stop = sigmas.as_strided((stored,), (1,), 0).tolist(), start + len(sigmas)
    is_slice = sigmas.is_contiguous() and whole == sorted(whole, reverse=True)
    before = whole[:start] if is_slice and start else None
    after = whole[stop - 1 : -1] if is_slice and stop < stored else None
    # A sampler that adds noise starts a run, whatever a lower `denoise` has cut off.
    return [] if noise.any() else before, after if whole[stop - 1] else []
