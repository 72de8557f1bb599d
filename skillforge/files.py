"""Reading text and JSON as people saved them, and writing files and folders that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from skillforge import ranks
from skillforge.episodes import UserError

MAX_BYTES = 64 * 2**20  # of a file that is read whole: a library of 10,000 skills is a tenth of this
LOCK = ".lock"




def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MB: check that it is the right file")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): check the path") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it again as UTF-8") from None


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for key, value in pairs:
            if key in record:
                raise UserError(f"{path} has the key {key!r} twice in one object: remove one")
            record[key] = value
        return record

    try:
        return json.loads(text, object_pairs_hook=no_repeats)
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{path}, {where}: not valid JSON ({error.msg}); mend that place") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to read: check that it is the right file") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_jsonl(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield parse_json(line, path, number)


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


def take_lock(folder: Path) -> BaseFileLock:
    """It is held for as long as the caller keeps the result. A process may take its own lock again."""
    lock = FileLock(folder.resolve() / LOCK, is_singleton=True, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"--out {folder} is in use by another process: let that end, or name a new folder") from None
    except OSError as error:  # a folder that is read-only, or a network drive without locks
        print(f"warning: cannot lock {folder} ({error.strerror}), so a second process there would go unnoticed")
    return lock
