"""Loading a module of an earlier release: one that is gone, or one that some names have left."""

from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from skillforge.moved.old_module import OldModule

_PACKAGE = Path(__file__).resolve().parents[1]


class _GoneLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code of its own."""


class _KeptLoader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return OldModule(spec.name)


def is_ours(file: str | None) -> bool:
    """Another project's `evaluate` or `envs` is left alone."""
    if not file:
        return False
    path = Path(file).resolve()
    return path.is_relative_to(_PACKAGE) or (path.parent == _PACKAGE.parent and (path.parent / "forge.py").exists())


def spec_of(name: str, path: Any) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path)
    if spec and spec.origin and is_ours(spec.origin):
        spec.loader = _KeptLoader(name, spec.origin)
        return spec
    return ModuleSpec(name, _GoneLoader()) if name.startswith("skillforge.") else None
