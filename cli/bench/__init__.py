"""`attention-patch bench`: every mode beside torch's kernels and the peers that can be imported."""
