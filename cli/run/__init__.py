"""`attention-patch run`: a workflow on a ComfyUI server, without a browser."""
