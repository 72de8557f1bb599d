"""Reading text and JSON as people saved them, and writing files and folders that appear whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import charset_normalizer
from filelock import BaseFileLock, FileLock, Timeout

from skillforge import ranks
from skillforge.episodes import UserError

MAX_BYTES = 64 * 2**20  # of a file that is read whole: a library of 10,000 skills is a tenth of this
LOCK = ".lock"
PARTIAL = ".partial"  # ends the hidden name of what is still being written


# --- Reading ---


def decode(content: bytes, path: Path) -> str:
    """UTF-8, or what Windows saves: cp1252, or UTF-16 with its byte-order mark.

    Valid UTF-8 is never guessed at. Among all encodings a short text is guessed wrong, so the others are refused.
    """
    if b"\0" not in content[:2]:  # UTF-16 without its mark would pass for UTF-8
        with suppress(UnicodeDecodeError):
            return content.decode("utf-8-sig")
    guess = charset_normalizer.from_bytes(content, cp_isolation=["utf_16", "utf_32", "cp1252"], threshold=0.5).best()
    if guess is None:
        raise UserError(f"{path} is not text in an encoding that can be recognised: save it again as UTF-8")
    return str(guess)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Its lines end in \\n, whatever the file has."""
    try:
        if path.stat().st_size > max_bytes:
            raise UserError(f"{path} is over the limit of {max_bytes >> 20} MB: check that it is the right file")
        return decode(path.read_bytes(), path).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): check the path") from None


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
        raise UserError(f"{path}, {where}: not valid JSON ({error.msg}); fix that place") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to read: check that it is the right file") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_jsonl(path: Path) -> Iterator[Any]:
    """Of a file that we wrote, which may be too large to read whole."""
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield parse_json(line, path, number)


def walk(top: Path, is_skipped: Callable[[Path], bool]) -> Iterator[Path]:
    """The files at any depth, always in the same order, but for those in skipped folders."""
    seen = set()  # links can lead in a circle
    for parent, folders, names in os.walk(top, followlinks=True):
        place = Path(parent)
        if place.resolve() in seen:
            folders.clear()
            continue
        seen.add(place.resolve())
        folders[:] = sorted(name for name in folders if not is_skipped(place / name))
        yield from (place / name for name in sorted(names))


# --- Writing ---


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full disk or a closed folder is the user's to fix."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}): check the folder and the disk") from None


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one. A symbolic link is followed, and a file keeps its mode and owner."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL}")  # each writer has its own
    with writing(path):
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise UserError(f"cannot write {path} (it is read-only, or no plain file): name another file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("x", encoding="utf-8", errors="backslashreplace") as file:
                if target.exists():
                    _copy_permissions(target, partial)
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # only root may give a file away, and some drives have no modes
        shutil.copymode(old, new)
        os.chown(new, old.stat().st_uid, old.stat().st_gid)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, default=str) + "\n")


def as_lines(records: Iterable[Any]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write_jsonl(path: Path, records: Iterable[Any]) -> None:
    write_text(path, as_lines(records))


def append_jsonl(path: Path, records: Iterable[Any]) -> None:
    with writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(as_lines(records))


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """All ranks fill a hidden folder, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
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
        with writing(path):
            ranks.on_first(begin)
            yield partial
            ranks.gather("written")
            ranks.on_first(commit)
    except UserError:
        shutil.rmtree(partial, ignore_errors=True)  # it may be what has filled the disk
        raise


def take_lock(folder: Path) -> BaseFileLock:
    """It is held for as long as the caller keeps the result. A process may take its own lock again."""
    lock = FileLock(folder.resolve() / LOCK, is_singleton=True, thread_local=False)
    with writing(folder / LOCK):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"--out {folder} is in use by another process: let that end, or name a new one") from None
    return lock
