"""`replace_sageattention()`: the stand-in at a program's own request, even over a real installation."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

from ..kernels import sageattention
from ..kernels.asked import Asked
from . import finder, packages

PACKAGE = "sageattention"


def replace_sageattention() -> None:
    """Makes every later `import sageattention` in this process give our functions, as version 2.2."""
    Asked.always = True
    ours = finder.register(__name__.removesuffix(".standin.replace"), str(Path(__file__).parent.parent))
    for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
        del sys.modules[name]
    modules = {name: importlib.util.module_from_spec(ours.spec_for(name)) for name in (PACKAGE, f"{PACKAGE}.core")}
    sys.modules.update(modules)
    for module in modules.values():
        packages.fill(module)
    _tell_diffusers()


def _tell_diffusers() -> None:
    """diffusers looks for the package once, as it is imported, and most programs have imported it by now."""
    if import_utils := sys.modules.get("diffusers.utils.import_utils"):
        vars(import_utils).update(_sageattention_available=True, _sageattention_version=finder.VERSIONS[PACKAGE])
    if dispatch := sys.modules.get("diffusers.models.attention_dispatch"):
        vars(dispatch).update({name: getattr(sageattention, name) for name in sageattention.__all__})
        vars(dispatch).update(_CAN_USE_SAGE_ATTN=True)
