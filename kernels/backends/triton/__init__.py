"""The portable back end, with INT8 queries and keys, and SLA's training kernels. They need Triton, and no NVRTC."""
