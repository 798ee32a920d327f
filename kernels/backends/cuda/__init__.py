"""The CUDA kernels: compiled by NVRTC at first use, cached on disk and launched through the driver."""
