"""The ComfyUI side of the pack: the only code that imports comfy."""
