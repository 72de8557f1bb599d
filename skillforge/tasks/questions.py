"""Question files for search QA and reasoning: finding them, reading them as people save them, and splitting them."""

from __future__ import annotations

import csv
import functools
import hashlib
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.episodes import Task
from skillforge.errors import UserError

MAX_BYTES = 2 * 2**30  # of a question file
MAX_LINE = 16 * 2**20  # characters
MAX_HELD_OUT = 1000  # of a split that has to be taken from the training questions
TYPESET = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u202f", "\"\"''  ")
SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")
SPLITS = {"train": "train", "dev": "dev", "val": "valid", "valid": "valid", "validation": "valid", "test": "test"}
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


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]  # any one of them is right
    dataset: str
    split: str = "train"
    wrong: tuple[str, ...] = ()  # the other choices of a multiple-choice question

    def key(self) -> str:
        """Equal for two copies of a question, though one was lower-cased or given a question mark."""
        return digest(" ".join(self.text.casefold().split()).rstrip("?. "))

    def id(self) -> str:
        answers = sorted({plain_number(answer) for answer in self.answers})
        return f"{self.dataset}/{digest(json.dumps([self.key(), answers]))}"


class Questions:
    """The questions of some files, by task id and by split."""

    def __init__(self, paths: Iterable[Path], test_only: Callable[[str], Any] = lambda dataset: False) -> None:
        found = divide([question for path in paths for question in read_questions(path, test_only)])
        self.by_id = {question.id(): question for question in sorted(found, key=repr)}

    def tasks(self, split: str, goal: Callable[[Question], str] = lambda question: question.text) -> list[Task]:
        if split not in ("train", "valid", "test", "all"):
            raise UserError(f"there is no split {split!r}: choose train, valid, test or all")
        tasks = [Task(id, goal(x), x.dataset) for id, x in sorted(self.by_id.items()) if split in (x.split, "all")]
        if not tasks:
            sizes = ", ".join(f"{size} {name}" for name, size in self.sizes().items())
            raise UserError(f"the split {split!r} is empty ({sizes}): add questions, or evaluate with --split all")
        return tasks

    def sizes(self) -> dict[str, int]:
        return {name: sum(x.split == name for x in self.by_id.values()) for name in ("train", "valid", "test")}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def divide(questions: list[Question]) -> list[Question]:
    """Give every question one of three splits. Only the files and the questions' text decide which."""
    tested = {x.dataset for x in questions if x.split == "test"}
    keys = [x.key() for x in questions]
    named: dict[str, set[str]] = {"train": set(), "valid": set(), "test": set()}
    for key, x in zip(keys, questions, strict=True):
        dev = "valid" if x.dataset in tested else "test"  # HotpotQA and others publish no test answers
        named[dev if x.split == "dev" else x.split].add(key)
    test, valid = named["test"], named["valid"] - named["test"]
    test = test or hold_out(named["train"] - valid, tenth=0)
    valid = valid or hold_out(named["train"] - test, tenth=1)
    splits = dict.fromkeys(valid, "valid") | dict.fromkeys(test, "test")
    return [replace(x, split=splits.get(key, "train")) for key, x in zip(keys, questions, strict=True)]


def hold_out(keys: set[str], tenth: int) -> set[str]:
    """About one key in ten. Of a tiny set at least one, and never over half."""
    ordered = sorted(keys)
    chosen = [key for key in ordered if int(key, 16) % 10 == tenth] or ordered[:1]
    return set(chosen[: min(MAX_HELD_OUT, len(keys) // 2)])


def find_files(data: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The file itself, or a folder's files of these kinds at any depth, without hidden ones and our runs' logs."""
    if not data.exists():
        raise UserError(f"there is no file or folder {data}: check the path")
    if not data.is_dir():
        return [data]
    paths = (path for path in data.rglob("*") if path.suffix.lower() in suffixes and path.is_file())
    runs = {path.parent for path in data.glob("*/**/config.json") if b'"model_step":' in path.read_bytes()}
    paths = (path for path in paths if runs.isdisjoint(path.parents))
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(data).parts))


def read_questions(path: Path, test_only: Callable[[str], Any]) -> list[Question]:
    dataset, split = read_name(path)
    questions = []
    for place, row in read_rows(path):
        try:
            name = as_text(field(row, DATASET)) or dataset
            questions.append(read_question(row, name, "test" if test_only(name) else split))
        except ValueError as error:
            raise UserError(f"{path}, {place}: {error}") from None
    if not questions:
        raise UserError(f"{path} holds no questions: add some, or remove the file")
    return questions


def read_name(path: Path) -> tuple[str, str]:
    """The data set and split in a name such as nq_test.jsonl, nq/test.jsonl or nq/data/test-00000-of-00002.parquet."""
    dataset, split = "", ""
    for name in (re.sub(r"-\d+-of-\d+.*", "", path.stem), *reversed(path.absolute().parent.parts)):
        words = re.findall(r"[^\W_]+", name.lower())
        split = split or next((SPLITS[word] for word in words if word in SPLITS), "")
        dataset = "_".join(word for word in words if word not in SPLITS)
        if dataset not in ("", "data"):
            break
    return dataset or "questions", split or SPLITS.get(path.parent.name.lower(), "train")


def read_question(row: Row, dataset: str, split: str) -> Question:
    text, answers = as_text(field(row, QUESTION)), as_answers(field(row, ANSWER))
    if not text:
        raise ValueError("the question is missing or empty: put it under `question`")
    if not answers:
        raise ValueError("the answer is missing or empty: put it under `answer`")
    named = as_text(field(row, SPLIT)).lower() or split
    if named not in SPLITS:
        raise ValueError(f"there is no split {named!r}: write train, valid or test")
    wrong = tuple(filter(None, (as_text(field(row, [name])) for name in WRONG)))
    return Question(text, answers, dataset, SPLITS[named], wrong)


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if type(value) in (int, float) and -math.inf < value < math.inf:
        return plain_number(str(value))
    if not isinstance(value, str):
        raise ValueError(f"found {str(value)[:40]} where text belongs: write it in quotes")
    return one_spelling(value).replace("\r\n", "\n").strip()


def one_spelling(text: str) -> str:
    """Composed accents, straight quotes and plain spaces, whichever way an editor saved them."""
    return unicodedata.normalize("NFC", text).translate(TYPESET)


def as_answers(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and re.fullmatch(r"""\[\s*["'].*["']\s*\]""", value.strip(), re.DOTALL):
        try:
            value = json.loads(value)
        except ValueError:
            raise ValueError(f'cannot read the answers {value[:40]}: write a list as ["one", "two"]') from None
    written = [as_text(answer) for answer in (value if isinstance(value, list) else [value])]
    return tuple(dict.fromkeys(form for answer in written if answer for form in (plain_number(answer), answer)))


def plain_number(text: str) -> str:
    """25 for 025 and 70 for 70.0. Other text stays, and so does 70.000, whose point may mark thousands."""
    return re.sub(r"^(-?)0*(\d+)(?:\.00?)?$", r"\1\2", text)


@functools.lru_cache(maxsize=1024)
def spelling(name: str) -> str:
    return "".join(name.lower().replace("_", "").replace("-", "").split())


def field(row: Row, names: Iterable[str]) -> Any:
    return next((row[key] for key in map(spelling, names) if row.get(key) not in (None, "")), None)


def flatten(pairs: Iterable[tuple[str, Any]], where: str, prefix: str = "") -> Row:
    """{"A": {"b_c": 1}} becomes {"a.bc": 1}."""
    row: Row = {}
    for name, value in pairs:
        key = prefix + spelling(name)
        if key in row and key in map(spelling, FIELDS):
            raise UserError(f"{where}: {name!r} is there twice; remove one")
        row |= flatten(value.items(), where, f"{key}.") if isinstance(value, dict) else {key: value}
    return row


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each row that is not blank, with its place in the file."""
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path} is not a question file: save it as one of {', '.join(SUFFIXES)}")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 30} GB: check that it is a question file")
    return {".jsonl": json_rows, ".parquet": parquet_rows}.get(path.suffix.lower(), table_rows)(path)


def read_lines(path: Path) -> Iterator[str]:
    try:
        # Bad bytes pass the decoder, which reads ahead, so that the check below can name their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise UserError(f"{path}, line {number}: over the limit of {MAX_LINE >> 20} MB; check the file")
                line.encode()
                yield line
    except UnicodeEncodeError:
        raise UserError(f"{path}, line {number}: not UTF-8 text; save the file again as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): check the path") from None


def json_rows(path: Path) -> Iterator[tuple[str, Row]]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            record, where = files.parse_json(line.rstrip(), path, number), f"{path}, line {number}"
            if not isinstance(record, dict):
                raise UserError(f"{where}: not a JSON object; write one {{...}} on each line")
            yield f"line {number}", flatten(record.items(), where)


def table_rows(path: Path) -> Iterator[tuple[str, Row]]:
    lines = read_lines(path)
    first, heading = next(((n, line) for n, line in enumerate(lines, 1) if line.strip().strip(',;\t"')), (1, ""))
    delimiter = max(",;\t", key=heading.count)
    reader = csv.reader(itertools.chain([heading], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first
    try:
        header = next(reader)
        if not {spelling(name) for name in header} & set(QUESTION):
            raise csv.Error("no column is headed `question`")
        number = first + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"more cells than headings, so text with {delimiter!r} in it needs quotes")
                named = [(name, cell) for name, cell in zip(header, cells, strict=False) if name.strip()]
                yield f"line {number}", flatten(named, f"{path}, line {first}")
            number = first + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}; mend that row") from None


def parquet_rows(path: Path) -> Iterator[tuple[str, Row]]:
    import pyarrow.parquet

    wanted = {spelling(name).split(".")[0] for name in FIELDS}
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if spelling(name) in wanted]  # not DeepMath's solutions
            records = (record for batch in file.iter_batches(4096, columns=columns) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"row {number}", flatten(record.items(), f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable parquet file ({error}): fetch it again") from None
