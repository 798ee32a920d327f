"""Measurements on a GPU. docs/benchmarks.md has their commands and results."""

from tools.checkout import import_as_attention_patch

import_as_attention_patch()
