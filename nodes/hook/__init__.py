"""The way of an attention call from ComfyUI to the library."""
