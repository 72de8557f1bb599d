"""Keeps the import paths of earlier releases working. Nothing else in SkillForge uses those paths, or this folder.

table.py says where each name went. An old name is looked up there when it is first asked for, so nothing loads early.
"""

import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any

from skillforge.moved import lift_fields, loaders
from skillforge.moved.old_module import OldModule
from skillforge.moved.table import MOVED


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return loaders.spec_of(name, path) if name in MOVED else None


def keep_old_names_working() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in MOVED:  # the script that imports skillforge first is already under way
        module = sys.modules.get(name)
        if module and loaders.is_ours(getattr(module, "__file__", None)):
            module.__class__ = OldModule
    lift_fields.keep_working()
