"""Keeps the import paths of earlier releases working. Nothing else in SkillForge uses those paths, or this folder.

table.py says where each name went. An old name is looked up there when it is first asked for, so nothing loads early.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from skillforge.moved import lift_fields
from skillforge.moved.old_module import OldModule
from skillforge.moved.table import MOVED

_PACKAGE = Path(__file__).resolve().parents[1]


class _GoneLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code of its own."""


class _KeptLoader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return OldModule(spec.name)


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
            module.__class__ = OldModule
    lift_fields.keep_working()
