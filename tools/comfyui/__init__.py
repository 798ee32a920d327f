"""A real ComfyUI for the demo, the benchmarks and the tests: where it comes from, its server, and a small Wan."""
