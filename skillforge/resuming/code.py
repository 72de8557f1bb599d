"""The code that a command runs: which files it is, and the part of it that no commit holds."""

import ast
import difflib
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from skillforge.flags import Common

_PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = _PACKAGE.parent


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """At any depth. Expressions are most of a file, and hold no import."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)


@functools.cache
def _imports(source: bytes) -> set[str]:
    """Each as a path without a suffix, from the importing file's folder if it starts with a dot."""
    try:
        nodes = list(_statements(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return set()  # importing it will say what is wrong
    paths = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            paths |= {alias.name.replace(".", "/") for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            start = "./" + "../" * (node.level - 1) if node.level else ""
            module = start + (node.module or "").replace(".", "/")
            paths |= {module, *(f"{module}/{alias.name}" for alias in node.names)}
    return paths


def _with_imports(first: Iterable[Path], folder: Path) -> set[Path]:
    """These files, and those in `folder` that they import at any depth, inside functions too."""
    found = set()
    tried = set()
    waiting = [str(path) for path in first]  # as text: most of these names are no file, and a Path is slow to make
    while waiting:
        name = waiting.pop()
        is_new_file = name not in tried and os.path.isfile(name)
        tried.add(name)
        if not is_new_file:
            continue
        path = Path(name).resolve()
        if path not in found:
            found.add(path)
            for module in _imports(path.read_bytes()):
                start = path.parent if module.startswith(".") else folder
                waiting += [f"{start}/{module}.py", f"{start}/{module}/__init__.py"]
    return found


def environment_files(flags: Common) -> list[Path]:
    """Your own --env file and the modules that it imports from beside it. Nothing for a built-in benchmark."""
    path = Path(flags.env).expanduser().resolve()
    if not flags.env.endswith(".py"):
        return []
    return sorted(file for file in _with_imports([path], path.parent) if not file.is_relative_to(_PACKAGE))


def script_files(flags: Common) -> list[Path]:
    """The command's script, its benchmark, and what they import. An installed SkillForge is not your code."""
    if (_PACKAGE / "scripts").is_dir():
        return []
    modules = [sys.modules.get(kind.__module__) for kind in type(flags).__mro__]
    first = [Path(getattr(module, "__file__", "")) for module in modules]
    if flags.env.isidentifier():
        first += [_PACKAGE / "tasks" / f"{flags.env}.py", _PACKAGE / "tasks" / flags.env / "benchmark.py"]
    return list(_checkout_files(*first))


@functools.cache
def _checkout_files(*first: Path) -> list[Path]:
    """Once a process. A file that gains an import meanwhile shows that in its own fingerprint."""
    return sorted(_with_imports(first, CHECKOUT))


def git(*arguments: str) -> str:
    """What git says of the checkout. Nothing where there is no git, or no repository."""
    if not ((CHECKOUT / ".git").exists() and shutil.which("git")):
        return ""
    result = subprocess.run(["git", "-C", str(CHECKOUT), *arguments], capture_output=True, check=False)
    return result.stdout.decode(errors="replace")


def uncommitted_diff(flags: Common) -> str:
    """The checkout's changes, and as new files any code of this command that the checkout does not track."""
    tracked = {CHECKOUT / name for name in git("ls-files", "-z").split("\0") if name}
    used = environment_files(flags) + (script_files(flags) if tracked else [])
    diff = git("diff", "HEAD", "--no-color", "--no-ext-diff")
    for path in sorted(set(used) - tracked):
        name = path.relative_to(CHECKOUT if path.is_relative_to(CHECKOUT) else path.anchor)
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
        diff += "".join(f"{line}\n" for line in difflib.unified_diff([], lines, "/dev/null", f"b/{name}", lineterm=""))
    return _without_keys(diff, flags)


def _without_keys(text: str, flags: Common) -> str:
    """People paste keys into code while they try things out, and share run folders."""
    named = {value for name, value in vars(flags).items() if name.endswith("key_variable")}
    for variable, value in os.environ.items():
        is_key = variable in named or variable.endswith(("KEY", "TOKEN", "SECRET", "PASSWORD"))
        if is_key and len(value.strip()) >= 8:  # a shorter one is a placeholder, such as EMPTY
            text = text.replace(value.strip(), "[key]")
    return re.sub(r"\b(sk-|hf_)[\w-]{30,}", "[key]", text)
