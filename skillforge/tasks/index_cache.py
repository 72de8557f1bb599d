"""Search indexes on disk: one is built once, appears whole or not at all, and gives way when its data changes.

Each corpus or shop has a folder of its own, its home. The index is the one folder in that home, and is named after the
state of the data files, so that an outdated index is never found.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def index_home(benchmark: str, name: str) -> Path:
    return cache_home() / "skillforge" / benchmark / name


@contextmanager
def locked(home: Path) -> Iterator[None]:
    """Of ranks that start together, one builds and the others wait for it."""
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        yield


def find_or_build(home: Path, name: Callable[[], str], build: Callable[[Path], None]) -> Path:
    """The index's folder, which `build` fills if it is not there. Call this while the home is `locked`.

    `name` is asked again after a build, because a build may add to the data files.
    """
    folder = home / name()
    if folder.is_dir():
        return folder
    shutil.rmtree(home, ignore_errors=True)  # an outdated index, or a build that was killed
    partial = home / "partial"
    partial.mkdir(parents=True)
    build(partial)
    return partial.rename(home / name())
