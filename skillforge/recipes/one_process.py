"""All stages of a recipe in one Python, so that torch and transformers load once. That takes 5 to 10 s each time."""

import contextlib
import gc
import io
import runpy
import subprocess
import sys
from types import ModuleType

from skillforge import hints

OPTION = "one_process"  # of `python -X`, by which run.py starts itself again


def is_on() -> bool:
    return OPTION in sys._xoptions


def _take_out_our_modules() -> dict[str, ModuleType]:
    ours = {"skillforge", *(script.stem for script in hints.SCRIPTS.glob("*.py"))}
    names = [name for name in sys.modules if name.partition(".")[0] in ours]
    return {name: sys.modules.pop(name) for name in names}


def execute(arguments: list[str], quiet: bool = False, keep_errors: bool = False) -> subprocess.CompletedProcess[str]:
    """As `python SCRIPT ARGUMENTS`. Our own code is imported anew, so a stage runs the files that it records."""
    runners_modules = _take_out_our_modules()
    runners_finders = list(sys.meta_path)  # importing skillforge adds one
    runners_arguments = sys.argv
    sys.argv = list(arguments)
    try:
        with contextlib.redirect_stdout(io.StringIO() if quiet else sys.stdout):
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code and not (keep_errors and isinstance(stop.code, str)):
            raise
        return subprocess.CompletedProcess(arguments, int(bool(stop.code)), stderr=str(stop.code or ""))
    finally:
        sys.argv = runners_arguments
        sys.meta_path[:] = runners_finders
        _take_out_our_modules()
        sys.modules.update(runners_modules)
        gc.collect()  # the stage's models, and the lock on its folder
        gc.freeze()  # what is left is mostly torch and transformers, which the next collection need not walk
    return subprocess.CompletedProcess(arguments, 0, stderr="")
