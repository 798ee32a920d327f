"""What a newly added Attention Patch starts with. `python -m tools.comfyui.templates` writes it into the templates."""

SPARSITY = 0.8
SPARSE_START = 0.0
REFERENCES = "sparse"
