"""Question files as people save them: finding them, and reading their rows from JSON lines, tables or parquet."""

from __future__ import annotations

import csv
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.errors import UserError

MAX_BYTES = 2 * 2**30  # of a question file
MAX_LINE = 16 * 2**20  # characters
SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")

# Where each format keeps a field. Letter case, spaces and underscores do not count.
QUESTION = ("question", "problem", "env_kwargs.question")
ANSWER = (
    "golden_answers",
    "final_answer",
    "correct_answer",
    "answers",
    "answer",
    "reward_model.ground_truth.target",
    "env_kwargs.ground_truth.target",
    "env_kwargs.ground_truth",
)
WRONG = ("incorrect_answer_1", "incorrect_answer_2", "incorrect_answer_3")
DATASET = ("data_source", "env_kwargs.data_source")
SPLIT = ("split", "extra_info.split")
FIELDS = (*QUESTION, *ANSWER, *WRONG, *DATASET, *SPLIT)

Row = dict[str, Any]


def find_files(data: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The file itself, or a folder's files of these kinds at any depth, without hidden ones and our runs' logs."""
    if not data.exists():
        raise UserError(f"there is no file or folder {data}: check the path")
    if not data.is_dir():
        return [data]
    configs = data.glob("*/**/config.json")
    runs = {config.parent for config in configs if b'"model_step":' in config.read_bytes()}
    found = []
    for path in data.rglob("*"):
        if path.suffix.lower() not in suffixes or not path.is_file():
            continue
        hidden = any(part.startswith(".") for part in path.relative_to(data).parts)
        in_a_run = not runs.isdisjoint(path.parents)
        if not hidden and not in_a_run:
            found.append(path)
    return sorted(found)


@functools.lru_cache(maxsize=1024)
def spelling(name: str) -> str:
    letters = name.lower().replace("_", "").replace("-", "")
    return "".join(letters.split())


def field(row: Row, names: Iterable[str]) -> Any:
    """The value under the first of these names that has one, or None."""
    for name in names:
        value = row.get(spelling(name))
        if value not in (None, ""):
            return value
    return None


def flatten(pairs: Iterable[tuple[str, Any]], where: str, prefix: str = "") -> Row:
    """{"A": {"b_c": 1}} becomes {"a.bc": 1}."""
    row: Row = {}
    for name, value in pairs:
        key = prefix + spelling(name)
        if key in row and key in map(spelling, FIELDS):
            raise UserError(f"{where}: {name!r} is there twice; remove one")
        if isinstance(value, dict):
            row |= flatten(value.items(), where, f"{key}.")
        else:
            row[key] = value
    return row


def read_rows(path: Path, own_columns: tuple[str, ...] = ()) -> Iterator[tuple[str, Row]]:
    """Each row that is not blank, with its place in the file. `own_columns` are those that the user has named."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path} is not a question file: save it as one of {', '.join(SUFFIXES)}")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 30} GB: check that it is a question file")
    if suffix == ".jsonl":
        return json_rows(path)
    if suffix == ".parquet":
        return parquet_rows(path, own_columns)
    return table_rows(path, own_columns)


def read_lines(path: Path) -> Iterator[str]:
    try:
        # Bad bytes pass the decoder, which reads ahead, so that the check below can name their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = iter(lambda: file.readline(MAX_LINE), "")
            for number, line in enumerate(lines, 1):
                if len(line) == MAX_LINE:
                    raise UserError(f"{path}, line {number}: over the limit of {MAX_LINE >> 20} MB; check the file")
                line.encode()  # fails on a bad byte
                yield line
    except UnicodeEncodeError:
        raise UserError(f"{path}, line {number}: not UTF-8 text; save the file again as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): check the path") from None


def json_rows(path: Path) -> Iterator[tuple[str, Row]]:
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        record = files.parse_json(line.rstrip(), path, number)
        where = f"{path}, line {number}"
        if not isinstance(record, dict):
            raise UserError(f"{where}: not a JSON object; write one {{...}} on each line")
        yield f"line {number}", flatten(record.items(), where)


def _find_heading(lines: Iterator[str]) -> tuple[int, str]:
    """Reads up to the first line that holds more than empty cells, and returns its number and text."""
    for number, line in enumerate(lines, 1):
        if line.strip().strip(',;\t"'):
            return number, line
    return 1, ""


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def table_rows(path: Path, own_columns: tuple[str, ...] = ()) -> Iterator[tuple[str, Row]]:
    lines = read_lines(path)
    heading_number, heading = _find_heading(lines)
    delimiter = max(",;\t", key=heading.count)
    reader = csv.reader(itertools.chain([heading], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = heading_number  # of the line on which the current row starts: a quoted cell can span several
    try:
        header = next(reader)
        if not own_columns and not any(spelling(name) in QUESTION for name in header):
            raise csv.Error("no column is headed `question`")
        number = heading_number + reader.line_num
        for cells in reader:
            if _has_text(cells[len(header) :]):
                raise csv.Error(f"more cells than headings, so text with {delimiter!r} in it needs quotes")
            if _has_text(cells):
                named = [(name, cell) for name, cell in zip(header, cells, strict=False) if name.strip()]
                yield f"line {number}", flatten(named, f"{path}, line {heading_number}")
            number = heading_number + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}; mend that row") from None


def parquet_rows(path: Path, own_columns: tuple[str, ...] = ()) -> Iterator[tuple[str, Row]]:
    import pyarrow.parquet

    wanted = {spelling(name).split(".")[0] for name in (*FIELDS, *own_columns)}
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if spelling(name) in wanted]  # not DeepMath's solutions
            batches = file.iter_batches(4096, columns=columns)
            records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, record in enumerate(records, 1):
                yield f"row {number}", flatten(record.items(), f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable parquet file ({error}): fetch it again") from None
