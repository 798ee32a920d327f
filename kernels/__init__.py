"""The attention library. It knows nothing of ComfyUI."""

from .api import attention
from .errors import KernelError
from .record import Run, last_run

__all__ = ["KernelError", "Run", "attention", "last_run"]
