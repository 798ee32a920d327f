"""What the demo, the tests and the benchmarks share. Not part of the installed package."""
