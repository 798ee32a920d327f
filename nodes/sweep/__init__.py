"""Attention Sweep: renders a workflow without the patch and with each candidate setting, and compares the videos."""
