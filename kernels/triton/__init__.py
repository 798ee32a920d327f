"""The portable back end: INT8 queries and keys, 16-bit weights and values. It needs Triton, and no NVRTC."""
