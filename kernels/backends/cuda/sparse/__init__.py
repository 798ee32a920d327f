"""Sparse attention on gathered units: launches csrc/sparse/."""
