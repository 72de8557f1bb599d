"""Keeps the import paths of earlier releases working. Nothing else in SkillForge uses those paths, or this folder.

table.py says where each name went. An old name is looked up there when it is first asked for, so nothing loads early.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from skillforge.moved import lift_fields
from skillforge.moved.table import MOVED

_PACKAGE = Path(__file__).resolve().parents[1]
_UNPATCHED: dict[tuple[str, str], Any] = {}


def new_homes(old_module: str) -> dict[str, tuple[str, str]]:
    """Old name -> its module and its name today."""
    homes = {}
    for new_module, names in MOVED[old_module].items():
        for entry in names.split():
            old_name, _, new_name = entry.partition("=")
            homes[old_name] = (new_module, new_name or old_name)
    return homes


class _OldModule(ModuleType):
    """Reads a moved name from its new home, and sets it there too, so that patching it still takes effect."""

    def __getattr__(self, name: str) -> Any:
        homes = new_homes(self.__name__)
        if name == "__all__":  # for `import *`
            return [*homes, *(own for own in vars(self) if not own.startswith("_"))]
        if name in homes:
            module, new_name = homes[name]
            return getattr(importlib.import_module(module), new_name)
        if f"{self.__name__}.{name}" in MOVED:  # as in `import skillforge`, then `skillforge.skills.Library`
            return importlib.import_module(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        homes = new_homes(self.__name__)
        if name in homes:
            _UNPATCHED.setdefault((self.__name__, name), getattr(self, name))
            module, new_name = homes[name]
            setattr(importlib.import_module(module), new_name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """pytest and unittest.mock undo a patch in this way, since the name was never in this module's own vars()."""
        if (self.__name__, name) in _UNPATCHED:
            setattr(self, name, _UNPATCHED[self.__name__, name])
            del _UNPATCHED[self.__name__, name]
        else:
            super().__delattr__(name)


class _GoneLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code of its own."""


class _KeptLoader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)


def _is_ours(file: str | None) -> bool:
    """Another project's `evaluate` or `envs` is left alone."""
    if not file:
        return False
    path = Path(file).resolve()
    return path.is_relative_to(_PACKAGE) or (path.parent == _PACKAGE.parent and (path.parent / "forge.py").exists())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and _is_ours(spec.origin):
            spec.loader = _KeptLoader(name, spec.origin)
            return spec
        return ModuleSpec(name, _GoneLoader()) if name.startswith("skillforge.") else None


def keep_old_names_working() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in MOVED:  # the script that imports skillforge first is already under way
        module = sys.modules.get(name)
        if module and _is_ours(getattr(module, "__file__", None)):
            module.__class__ = _OldModule
    lift_fields.keep_working()
