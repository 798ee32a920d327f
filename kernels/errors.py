"""The library's own exception."""


class KernelError(RuntimeError):
    """A mode's kernel does not exist for this call or card, or it failed to compile or launch."""
