"""Writing files and folders that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from skillforge import ranks
from skillforge.errors import UserError


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}): check the folder and the disk") from None


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, default=str) + "\n")


def as_lines(records: Iterable[Any]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write_jsonl(path: Path, records: Iterable[Any]) -> None:
    write_text(path, as_lines(records))


def append_jsonl(path: Path, records: Iterable[Any]) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(as_lines(records))


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """All ranks fill a hidden folder, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name}.partial")
    old = path.with_name(f".{path.name}.old")

    def begin() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    def commit() -> None:
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        partial.rename(path)
        shutil.rmtree(old, ignore_errors=True)

    try:
        ranks.on_first(begin)
        yield partial
        ranks.gather("written")
        ranks.on_first(commit)
    except (OSError, UserError) as error:
        shutil.rmtree(partial, ignore_errors=True)  # it may be what has filled the disk
        if isinstance(error, UserError):
            raise
        raise UserError(f"cannot write {path} ({error.strerror}): check the folder and the disk") from None
