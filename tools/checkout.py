"""This checkout: where it is, and how to import it whatever its folder is called."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".work"
"""Everything that the two commands download or build."""


def import_as_attention_patch() -> None:
    """Makes `import attention_patch` give this checkout, even where another copy is installed."""
    if "attention_patch" not in sys.modules:
        spec = importlib.util.spec_from_file_location("attention_patch", ROOT / "__init__.py")
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
