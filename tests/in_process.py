"""The commands of a recipe or an ablation, run in the tests' own process: loading torch for each would take long."""

import contextlib
import io
import runpy
import subprocess
import sys
from unittest import mock

import pytest

from skillforge.recipes import runner


def run_script(arguments, capture=False):
    """As `python ARGUMENTS`."""
    output = io.StringIO()
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(output if capture else sys.stdout):
        runpy.run_path(arguments[0], run_name="__main__")
    return output.getvalue()


@pytest.fixture
def commands_run_here(monkeypatch):
    class PopenHere(subprocess.Popen):
        """ablate.py starts its own commands, as `python -u SCRIPT ...`."""

        def __init__(self, command, **options):
            if command[:2] == [sys.executable, "-u"]:
                run_script(command[2:])
                command = ["true"]
            super().__init__(command, **options)

    monkeypatch.setattr(subprocess, "Popen", PopenHere)
    monkeypatch.setattr(runner, "execute", lambda command, capture=False: run_script(command[1:], capture))
