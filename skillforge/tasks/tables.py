"""Question files as people save them: finding them, and reading their rows from JSON lines, tables or parquet."""

from __future__ import annotations

import ast
import csv
import functools
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.episodes import UserError

MAX_BYTES = 2 * 2**30  # of a question file
MAX_LINE = 16 * 2**20  # characters
SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")
TYPESET = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u202f", "\"\"''  ")

# Where each format keeps a field. Letter case, spaces and underscores do not count.
QUESTION = ("question", "problem", "env_kwargs.question", "question.stem", "prompt")
ANSWER = (
    "golden_answers",
    "final_answer",
    "correct_answer",
    "answers",
    "answer",
    "answer_key",
    "answer_index",
    "reward_model.ground_truth.target",
    "reward_model.ground_truth",
    "env_kwargs.ground_truth.target",
    "env_kwargs.ground_truth",
    "ground_truth",
    "solution",
)
WRONG = (
    "incorrect_answer_1",
    "incorrect_answer_2",
    "incorrect_answer_3",
    "distractor_1",
    "distractor_2",
    "distractor_3",
)
CHOICES = ("choices", "options", "answer_choices", "candidates", "choices.text", "question.choices")
CHOICE_COLUMN = re.compile(r"[a-z]|(?:choices?|options?)\.?(?:[a-z]|\d+)(?<!choices)(?<!options)|answer[a-h]")
CONTEXT = ("context", "passage", "body", "article")
IMAGES = ("image", "images")
DATASET = ("data_source", "env_kwargs.data_source")
SPLIT = ("split", "extra_info.split")
FIELDS = (*QUESTION, *ANSWER, *WRONG, *CHOICES, *DATASET, *SPLIT)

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


def named_field(row: Row, names: Iterable[str]) -> tuple[str, Any]:
    """The first of these names that has a value, and that value. Else "" and None."""
    for name in names:
        value = row.get(spelling(name))
        if value not in (None, "", []):
            return name, value
    return "", None


def field(row: Row, names: Iterable[str]) -> Any:
    return named_field(row, names)[1]


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal) and -math.inf < value < math.inf:
        return plain_number(f"{Decimal(str(value)):f}")  # never as 1e-07
    if not isinstance(value, str):
        raise ValueError(f"found {str(value)[:40]} where text belongs: write it in quotes")
    return one_spelling(value).replace("\r\n", "\n").strip()


def one_spelling(text: str) -> str:
    """Composed accents, straight quotes and plain spaces, whichever way an editor saved them."""
    return unicodedata.normalize("NFC", text).translate(TYPESET)


def plain_number(text: str) -> str:
    """25 for 025 and 70 for 70.0. Other text stays, and so does 70.000, whose point may mark thousands."""
    return re.sub(r"^(-?)0*(\d+)(?:\.00?)?$", r"\1\2", text)


def as_list(value: Any) -> Any:
    """The list in a cell, as JSON or as pandas writes it. Any other value stays as it is."""
    if not isinstance(value, str) or not re.fullmatch(r"\[.*\]", value.strip(), re.DOTALL):
        return value
    lacks_commas = re.search(r"""[^,]['"]\s+['"]""", value)  # as NumPy prints it. Python would join the texts
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return value if lacks_commas else ast.literal_eval(value.strip())
    return value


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


def _delimiter_in(heading: str) -> str:
    return max(",;\t", key=heading.count)


def has_decimal_commas(path: Path) -> bool:
    """A spreadsheet divides cells by semicolons where the comma is its decimal mark."""
    return path.suffix.lower() == ".csv" and _delimiter_in(_find_heading(read_lines(path))[1]) == ";"


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def table_rows(path: Path, own_columns: tuple[str, ...] = ()) -> Iterator[tuple[str, Row]]:
    lines = read_lines(path)
    heading_number, heading = _find_heading(lines)
    delimiter = _delimiter_in(heading)
    reader = csv.reader(itertools.chain([heading], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = heading_number  # of the line on which the current row starts: a quoted cell can span several
    try:
        header = next(reader)
        if not own_columns and not any(spelling(name) in QUESTION for name in header):
            raise csv.Error("no column is headed `question` (--env answers can take --env-options question=NAME)")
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


def _records(batch: Any) -> list[Row]:
    """A 32-bit 0.1 is read as text: as a Python float it would be 0.10000000149."""
    import pyarrow

    fields = [column.with_type(pyarrow.string()) if column.type == "float" else column for column in batch.schema]
    return batch.cast(pyarrow.schema(fields)).to_pylist()


def parquet_rows(path: Path, own_columns: tuple[str, ...] = ()) -> Iterator[tuple[str, Row]]:
    import pyarrow.parquet

    wanted = {spelling(name).split(".")[0] for name in (*FIELDS, *CONTEXT, *IMAGES, *own_columns)}
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names  # not all are read: DeepMath's solutions are gigabytes
            columns = [name for name in names if spelling(name) in wanted or CHOICE_COLUMN.fullmatch(spelling(name))]
            batches = file.iter_batches(4096, columns=columns)
            records = itertools.chain.from_iterable(map(_records, batches))
            for number, record in enumerate(records, 1):
                yield f"row {number}", flatten(record.items(), f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable parquet file ({error}): fetch it again") from None
