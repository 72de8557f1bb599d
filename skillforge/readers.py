"""Reading text and JSON as people saved them, with a clear word on what is wrong."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skillforge.errors import UserError

MAX_BYTES = 64 * 2**20  # of a file that is read whole: a library of 10,000 skills is a tenth of this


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
