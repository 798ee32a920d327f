"""What the demo, the tests and the benchmarks share. Not part of the installed package."""

from .checkout import import_as_attention_patch

import_as_attention_patch()
