"""Compiles programs with NVRTC, keeps the cubins on disk, and launches them through the driver."""
