"""Reading rows from files as people save them: JSON Lines, CSV, TSV, Excel and Parquet.

What a column means is the caller's business. It says which names it wants, and by those we find a table's headings.
"""

import ast
import csv
import datetime
import functools
import io
import itertools
import json
import math
import re
import sys
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from skillforge import files, saved
from skillforge.episodes import UserError

MAX_BYTES = 2 * 2**30  # of a question file
MAX_LINE = 16 * 2**20  # bytes
MAX_TITLE_ROWS = 50  # above the headings
SUFFIXES = (".jsonl", ".csv", ".tsv", ".xlsx", ".parquet")
TYPESET = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u202f", "\"\"''  ")

Wanted = Callable[[str], bool]  # whether the caller reads the column of this `spelling`


@dataclass
class Record:
    """One row of a file."""

    place: str  # such as "line 7", for messages
    cells: dict[str, Any]  # by the `spelling` of their column
    sheet: str = ""  # of a workbook
    decimal_comma: bool = False  # a spreadsheet divides cells by semicolons where the comma is its decimal mark

    def has(self, column: str) -> bool:
        return spelling(column) in self.cells

    def get(self, column: str) -> Any:
        return self.cells.get(spelling(column)) if column else None


def find_files(data: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The file itself, or a folder's files of these kinds at any depth. Not hidden ones, Excel's locks or our runs."""
    if not data.exists():
        raise UserError(f"there is no file or folder {data}: check the path")
    if not data.is_dir():
        return [data]
    runs = {config.parent for config in data.glob("*/**/config.json") if saved.config_of(config.parent)}
    found = []
    for path in data.rglob("*"):
        if path.suffix.lower() not in suffixes or not path.is_file():
            continue
        hidden = any(part.startswith((".", "~$")) for part in path.relative_to(data).parts)
        in_a_run = not runs.isdisjoint(path.parents)
        if not hidden and not in_a_run:
            found.append(path)
    return sorted(found)


def read_records(path: Path, wanted: Wanted) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path} is not a question file: save it as one of {', '.join(SUFFIXES)}")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 30} GB: check that it is a question file")
    read = {".jsonl": read_jsonl, ".xlsx": _read_xlsx, ".parquet": _read_parquet}.get(suffix, _read_csv)
    return read(path, wanted)


# --- Names and cells ---


@functools.lru_cache(maxsize=1024)
def spelling(name: str) -> str:
    """A column's name without what does not count: letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", one_spelling(name).lower())


def one_spelling(text: str) -> str:
    """Composed accents, straight quotes and plain spaces, whichever way an editor saved them."""
    return unicodedata.normalize("NFC", text).translate(TYPESET)


def as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is how pandas leaves a cell empty
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal) and -math.inf < value < math.inf:
        return plain_number(f"{Decimal(str(value)):f}")  # never as 1e-07
    if isinstance(value, datetime.date | datetime.time):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, str):
        raise ValueError(f"found {str(value)[:40]} where text belongs: write it in quotes")
    return one_spelling(value).replace("\r\n", "\n").strip()


def plain_number(text: str) -> str:
    """25 for 025 and 70 for 70.0. Other text stays, and so does 70.000, whose point may mark thousands."""
    number = re.fullmatch(r"(-?)(\d+)(?:\.00?)?", text)
    return number[1] + (number[2].lstrip("0") or "0") if number else text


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


def _flatten(pairs: Iterable[tuple[str, Any]], wanted: Wanted, where: str, prefix: str = "") -> dict[str, Any]:
    """{"A": {"b_c": 1}} becomes {"a.bc": 1}."""
    cells: dict[str, Any] = {}
    for name, value in pairs:
        key = prefix + spelling(name)
        if key in cells and wanted(key):
            raise UserError(f"{where}: {name!r} is there twice; remove one")
        if isinstance(value, dict):
            cells |= _flatten(value.items(), wanted, where, f"{key}.")
        else:
            cells[key] = value
    return cells


# --- JSON Lines ---


def _read_lines(path: Path) -> Iterator[str]:
    if path.stat().st_size <= files.MAX_BYTES:
        yield from io.StringIO(files.read_text(path))
        return
    with path.open("rb") as file:  # a corpus need not fit into memory
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), b""), 1):
            if len(line) == MAX_LINE:
                raise UserError(f"{path}, line {number}: over the limit of {MAX_LINE >> 20} MB; check the file")
            yield files.decode(line, path)


def read_jsonl(path: Path, wanted: Wanted = lambda name: False) -> Iterator[Record]:
    for number, line in enumerate(_read_lines(path), 1):
        if not line.strip():
            continue
        value = files.parse_json(line.rstrip(), path, number)
        where = f"{path}, line {number}"
        if not isinstance(value, dict):
            raise UserError(f"{where}: not a JSON object; write one {{...}} on each line")
        yield Record(f"line {number}", _flatten(value.items(), wanted, where))


# --- CSV, Excel and Parquet ---


def _is_blank(cells: Sequence[Any]) -> bool:
    return all(cell is None or not str(cell).strip() for cell in cells)


def _heading_score(cells: Sequence[Any], wanted: Wanted) -> int:
    """The headings are the first row that names two wanted columns. Failing that, the nearest serves for a message."""
    if _is_blank(cells):
        return -1
    return min(2, sum(wanted(spelling(cell)) for cell in cells if isinstance(cell, str)))


def _under_headings(path: Path, rows: Iterable[tuple[str, Sequence[Any]]], wanted: Wanted) -> Iterator[Record]:
    """`rows` are places with their cells, and the first holds the headings."""
    filled = ((place, cells) for place, cells in rows if not _is_blank(cells))
    top, headings = next(filled, ("", []))
    for place, cells in filled:
        if not _is_blank(cells[len(headings) :]):
            raise UserError(f"{path}, {place}: more cells than headings; put quotes around text that holds a delimiter")
        if cells != headings:  # they come again where two files were joined
            named = [(str(name), cell) for name, cell in itertools.zip_longest(headings, cells) if name]
            yield Record(place, _flatten(named, wanted, f"{path}, {top}"))


def _read_csv(path: Path, wanted: Wanted) -> Iterator[Record]:
    """The delimiter is the one that brings out the headings. Sniffers are misled by cells that hold code or lists."""
    lines = list(io.StringIO(files.read_text(path, MAX_BYTES)))

    def score(choice: tuple[int, str]) -> int:
        line = lines[choice[0]][: csv.field_size_limit()]
        return _heading_score(next(csv.reader([line], delimiter=choice[1], skipinitialspace=True)), wanted)

    choices = itertools.product(range(min(len(lines), MAX_TITLE_ROWS)), ",;\t|")
    top, delimiter = max(choices, key=score, default=(0, ","))
    for record in _under_headings(path, _split_lines(path, lines, top, delimiter), wanted):
        record.decimal_comma = delimiter == ";"
        yield record


def _split_lines(path: Path, lines: list[str], top: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    is_unquoted = delimiter == "\t" and _has_no_quoting(lines[top:])
    quotes = None if is_unquoted else '"'
    reader = csv.reader(lines[top:], delimiter=delimiter, quotechar=quotes, skipinitialspace=True, strict=True)
    start = top  # of the current row, which a quoted cell can spread over several lines
    try:
        for cells in reader:
            end = top + reader.line_num
            if _are_rows(lines[start:end], delimiter, len(cells)):
                doubt = f"a quote opens here and closes on line {end}, so that several rows become one"
                if end - start > 2 or delimiter == "\t":
                    raise csv.Error(doubt)
                # Two lines of code or numbers in one cell look just the same, so the file may be right.
                print(f"{path}, line {start + 1}: {doubt}. If it is a stray one, remove it.", file=sys.stderr)
            yield f"line {start + 1}", cells
            start = end
    except csv.Error as error:
        raise UserError(f"{path}, line {start + 1}: {error}; fix that row") from None


def _has_no_quoting(lines: list[str]) -> bool:
    """Many programs write a TSV so: each line is a row, and a cell may begin with a quote that encloses nothing."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    is_a_row_a_line = all(len(row) == len(rows[0]) and row[0] for row in rows[1:])
    opening = (cell for row in rows for cell in row if cell.startswith('"'))
    return is_a_row_a_line and not all(re.fullmatch(r'"(?:[^"]|"")*+"', cell) for cell in opening)


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether the lines of one row each look like a row themselves. In running text, a space follows a comma."""
    if len(lines) < 2 or "".join(lines).count(delimiter) < width:
        return False
    rows = [line.rstrip("\n").split(delimiter) for line in lines if line.strip()]
    is_running_text = any(cell.startswith(" ") for row in rows for cell in row)
    are_whole = len(rows[0]) == width == len(rows[-1])  # else the quoted cell's own lines have split a row
    return are_whole and not is_running_text and all(len(row) <= width and row[0] and any(row[1:]) for row in rows)


def _read_xlsx(path: Path, wanted: Wanted) -> Iterator[Record]:
    """Every visible sheet that has the headings. A formula gives the value that was saved with it."""
    import openpyxl

    sheets = {}
    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some programs record a wrong size, and the rows beyond it would be lost
                if sheet.sheet_state == "visible":
                    sheets[sheet.title] = [[None if c.data_type == "e" else c.value for c in row] for row in sheet]
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not a readable Excel file ({error}): save it again, as .xlsx or CSV") from None

    scores = {title: [_heading_score(row, wanted) for row in rows[:MAX_TITLE_ROWS]] for title, rows in sheets.items()}
    best = max(itertools.chain(*scores.values()), default=0)
    for title, rows in sheets.items():
        if best in scores[title]:
            top = scores[title].index(best)
            width = len(rows[top])  # beyond it are only notes in the margin
            placed = ((f"sheet {title!r}, row {n}", row[:width]) for n, row in enumerate(rows[top:], top + 1))
            for record in _under_headings(path, placed, wanted):
                record.sheet = title
                yield record


def _read_parquet(path: Path, wanted: Wanted) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            columns = [name for name in names if wanted(spelling(name))]  # DeepMath's solutions are gigabytes
            rows = itertools.chain.from_iterable(map(_rows_in, file.iter_batches(4096, columns=columns)))
            for number, row in enumerate(rows, 1):
                place = f"row {number}"
                yield Record(place, _flatten((dict.fromkeys(names) | row).items(), wanted, f"{path}, {place}"))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable parquet file ({error}): fetch it again") from None


def _rows_in(batch: Any) -> list[dict[str, Any]]:
    """A 32-bit 0.1 is read as text: as a Python float it would be 0.10000000149."""
    import pyarrow

    fields = [column.with_type(pyarrow.string()) if column.type == "float" else column for column in batch.schema]
    return batch.cast(pyarrow.schema(fields)).to_pylist()
