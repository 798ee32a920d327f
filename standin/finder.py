"""Answers for SageAttention's packages where they are not installed: to `import`, and to `importlib.metadata`.

This file is also run by its path, as ComfyUI or Python itself starts. So it imports nothing of the pack at first, and
leaves the slower parts of the standard library until they are needed.
"""

from __future__ import annotations

import importlib.util
import os
import pkgutil
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

SWITCH = "ATTENTION_PATCH_SAGEATTENTION"
VERSIONS = {
    "sageattention": "2.2.0",
    "sageattn3": "1.0.0",
    "spas_sage_attn": "0.1.0",
    "sparse_sageattn": "0.1.0",
}
"""The packages, with the releases whose interface we have."""
SECOND_CHOICES = {"sageattn3": "sageattention", "spas_sage_attn": "sparse_sageattn"}
"""Packs try the first of each pair first, so standing in for it would hide a real installation of the second."""
_asking = threading.local()


def register(pack_name: str, pack_folder: str) -> StandInFinder:
    """Takes the place of any other copy's finder, as the nodes of the last copy that ComfyUI loads do."""
    finder = StandInFinder(pack_name, pack_folder)
    # It goes first, to give its version for a real package that `replace_sageattention()` has replaced.
    sys.meta_path[:] = [finder, *_other_finders()]
    return finder


def is_switched_off() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() in ("0", "false", "no", "off")


def is_stand_in(module: ModuleType | None) -> bool:
    return _is_ours(getattr(module, "__loader__", None))


def real_location(package: str) -> str | None:
    """Where the package itself is installed, whether or not it works. It is not imported."""
    _asking.others = True
    try:
        # Metadata without files is an installation too, which should fail under its own name.
        return _location_of_files(package) or _location_in_metadata(package)
    finally:
        _asking.others = False


def _location_of_files(package: str) -> str | None:
    for finder in _other_finders():
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec is None or _is_ours(spec.loader):
            continue
        if spec.origin or not spec.submodule_search_locations:
            return str(spec.origin or package)
        # Python takes any folder for a package, even the empty one that an uninstall may leave.
        for folder in spec.submodule_search_locations:
            if any(pkgutil.iter_modules([folder])):
                return str(folder)
    return None


def _location_in_metadata(package: str) -> str | None:
    from importlib.metadata import DistributionFinder

    for finder in _other_finders():
        if hasattr(finder, "find_distributions"):
            for distribution in finder.find_distributions(DistributionFinder.Context(name=package)):
                return str(distribution.locate_file(package))
    return None


def _distribution(package: str, version: str, folder: str) -> Distribution:
    from importlib.metadata import Distribution
    from pathlib import Path

    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\nSummary: A stand-in\n",
        "top_level.txt": f"{package}\n",
    }

    class StandInDistribution(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(folder, path)

    return StandInDistribution()


def _is_ours(finder: object) -> bool:
    # Each copy of the pack has a class of its own.
    return getattr(finder, "is_attention_patch", False) is True


def _other_finders() -> list[Any]:
    return [finder for finder in sys.meta_path if not _is_ours(finder)]


class StandInFinder:
    """A finder for `sys.meta_path`, and the loader of what it finds."""

    is_attention_patch = True

    def __init__(self, pack_name: str, pack_folder: str) -> None:
        self._pack_name = pack_name
        self._pack_folder = pack_folder
        self._has_logged = False

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package not in VERSIONS or not self._serves(package):
            return None
        return self.spec_for(name) if name == package or self._packages().knows(name) else None

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        # pip asks about one folder at a time. If it saw ours, it would not install the real package.
        if context.path != sys.path:
            return
        wanted = context.name and context.name.lower().replace("-", "_")
        for package, version in VERSIONS.items():
            if wanted in (None, package) and self._serves(package):
                yield _distribution(package, version, self._pack_folder)

    def spec_for(self, name: str) -> ModuleSpec:
        origin = os.path.join(self._pack_folder, "standin", "packages.py")
        spec = ModuleSpec(name, self, origin=origin, is_package="." not in name)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        import logging

        self._packages().fill(module)
        if not self._has_logged:
            self._has_logged = True
            logging.getLogger("attention_patch").info(
                "Attention Patch stands in for %s, which is not installed. %s=0 turns this off.",
                module.__name__.partition(".")[0],
                SWITCH,
            )

    def _serves(self, package: str) -> bool:
        """Decided at each request, because a pack may install the real package or add to `sys.path` as it loads."""
        if getattr(_asking, "others", False):
            # Some finders pass the question on to all the rest.
            return False
        if package in sys.modules:
            return is_stand_in(sys.modules[package])
        if is_switched_off() or real_location(package):
            return False
        return package not in SECOND_CHOICES or real_location(SECOND_CHOICES[package]) is None

    def _packages(self) -> ModuleType:
        try:
            self._import_pack()
            return importlib.import_module(".standin.packages", self._pack_name)
        except Exception as error:
            # ComfyUI imports sageattention as it starts, and survives no other error.
            raise ImportError(f"Attention Patch cannot stand in for sageattention: {error!r}") from error

    def _import_pack(self) -> None:
        """By its folder, where its name is not enough: ComfyUI's packs are not on `sys.path`."""
        if self._pack_name in sys.modules or importlib.util.find_spec(self._pack_name):
            return
        spec = importlib.util.spec_from_file_location(self._pack_name, os.path.join(self._pack_folder, "__init__.py"))
        assert spec and spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
