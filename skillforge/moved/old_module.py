"""A module that answers for the names that have left it."""

import importlib
from types import ModuleType
from typing import Any

from skillforge.moved.table import MOVED

_UNPATCHED: dict[tuple[str, str], Any] = {}


def new_homes(old_module: str) -> dict[str, tuple[str, str]]:
    """Old name -> its module and its name today."""
    homes = {}
    for new_module, names in MOVED[old_module].items():
        for entry in names.split():
            old_name, _, new_name = entry.partition("=")
            homes[old_name] = (new_module, new_name or old_name)
    return homes


class OldModule(ModuleType):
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
