"""The library's own exception, and the one of torch's that it recovers from."""

import contextlib
import traceback

import torch

_CUDA_OUT_OF_MEMORY = 2


class KernelError(RuntimeError):
    """A mode's kernel does not exist for this call or card, or it failed to compile or launch."""


def is_out_of_memory(error: Exception) -> bool:
    """With some allocators, torch passes on the CUDA runtime's own error."""
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return True
    is_from_runtime = isinstance(error, getattr(torch, "AcceleratorError", ()))
    return is_from_runtime and (getattr(error, "error_code", 0) == _CUDA_OUT_OF_MEMORY or "out of memory" in str(error))


def recover_memory(error: Exception, device: torch.device) -> None:
    """After a call has failed, so that the next finds as much as it would have alone."""
    # The failed call's frames hold its scratch space.
    traceback.clear_frames(error.__traceback__)
    # The CUDA runtime would report its own error once more, at the next launch.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
    # cudaMallocAsync's pool may not give that space to a block of another size.
    torch.cuda.empty_cache()
