"""Text-to-SQL: answer a question about a SQLite database with one query. See docs/sql.md.

A reply wins if it returns the rows of the gold query, in any order and with any repeats. The gold query is run once,
as the data loads, and only its rows are kept. So it cannot reach the agent, the teacher or a skill.
"""

import random
import re
import sqlite3
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from skillforge import files, ranks
from skillforge.benchmark import Benchmark, Expert
from skillforge.episodes import Step, Task, Unavailable, UserError, after_thinking
from skillforge.skills import Library, Skill
from skillforge.tasks.tables import SUFFIXES, as_text, read_records
from skillforge.text import shorten

DEFAULT_DATA = Path("~/.cache/skillforge/geoquery")
SPLITS = ("train", "valid", "test")

# The bounds on one query
SECONDS = 5.0
MAX_CELL = 100_000  # bytes. It also keeps any one step of SQLite short, and only between steps can a query be stopped
MAX_RESULT = 10_000_000  # characters of all rows
MAX_HEAP = 512 * 2**20  # bytes, for sorting. SQLite has one such limit for the whole process
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)

NAMED_ROWS = 10_000  # of each table, in which the warm-up looks for the names that questions use
REMEMBERED = 40  # questions, from which a warm-up task's examples are retrieved
UNFIT = 0.15  # the share of those tasks that the examples have nothing to do with

Rows = set[tuple[Any, ...]]


def connect(database: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro", uri=True)
    connection.text_factory = lambda content: content.decode(errors="replace")
    return connection


def run_query(database: Path, query: str) -> Rows:
    """It can only read this database. Raises sqlite3.Error with what went wrong."""
    deadline = time.monotonic() + SECONDS
    with closing(connect(database)) as connection:
        connection.executescript(f"PRAGMA temp_store = MEMORY; PRAGMA hard_heap_limit = {MAX_HEAP}")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CELL)
        connection.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 20)
        rows = set()
        size = 0
        try:
            for row in connection.execute(query):
                size += len(repr(row))
                if size > MAX_RESULT:
                    raise sqlite3.DataError(f"the result is over {MAX_RESULT:,} characters")
                rows.add(tuple(map(_rounded, row)))
        except (MemoryError, UnicodeError) as error:
            raise sqlite3.DataError(str(error) or "the query takes too much memory") from None
    return rows


def _rounded(value: Any) -> Any:
    """Sums in another order differ in their last digits."""
    return float(f"{value:.12g}") if isinstance(value, float) and not value.is_integer() else value


def describe_rows(rows: Rows) -> str:
    shown = sorted(", ".join(map(str, row)) for row in rows)[:10]
    more = f" and {len(rows) - len(shown)} more" if len(rows) > len(shown) else ""
    return shorten("; ".join(shown), 400) + more if rows else "no rows"


class Table(NamedTuple):
    name: str
    columns: list[str]
    rows: list[tuple[Any, ...]]


def read_tables(database: Path, max_rows: int) -> list[Table]:
    tables = []
    with closing(connect(database)) as connection:
        listing = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        for (name,) in connection.execute(listing).fetchall():
            cursor = connection.execute(f"SELECT * FROM {quoted(name)} LIMIT {max_rows}")
            tables.append(Table(name, [column[0] for column in cursor.description], cursor.fetchall()))
    return tables


def quoted(name: str) -> str:
    """Of a table or column, and only if SQLite needs it, as for a keyword. A model would learn needless quotes."""
    if name.isidentifier():
        with closing(sqlite3.connect(":memory:")) as connection, suppress(sqlite3.Error):
            connection.execute(f"CREATE TABLE {name} ({name})")
            return name
    return '"{}"'.format(name.replace('"', '""'))


def describe_tables(database: Path) -> str:
    """Each table with its columns and its first row, which shows how values are written."""
    lines = []
    for name, columns, rows in read_tables(database, 1):
        values = ", ".join(shorten(repr(value), 60) for row in rows for value in row)
        lines.append(f"{name}({', '.join(columns)})" + (f", such as ({values})" if values else ""))
    return "\n".join(lines)


# --- The warm-up: adapting an example to another question, and looking up one cell ---


def named_in(question: str, names: set[str]) -> list[str]:
    longest_first = sorted((name for name in names if name in question), key=len, reverse=True)
    return re.findall(rf"\b(?:{'|'.join(map(re.escape, longest_first))})\b", question) if longest_first else []


def nameless(question: str, names: set[str]) -> str:
    for name in named_in(question, names):
        question = question.replace(name, "name")
    return question


def closest(examples: Sequence[Skill], question: str, names: set[str]) -> Skill:
    words = nameless(question, names).split()
    return max(examples, key=lambda each: SequenceMatcher(None, nameless(each.title, names).split(), words).ratio())


def literal(name: str) -> str:
    return "'{}'".format(name.replace("'", "''"))


def adapted(example: Skill, question: str, names: set[str]) -> str:
    """Its query, with the names of its own question swapped in order for those of this one."""
    pairs = zip(named_in(example.title, names), named_in(question, names), strict=False)
    swaps = {literal(old): literal(new) for old, new in pairs}
    return re.sub(r"(?:'[^']*')+", lambda found: swaps.get(found[0], found[0]), example.principle)


def made_up_query(table: Table, names: list[str], rng: random.Random) -> str:
    """It uses the names, and is otherwise random. So it gives away nothing of what a question means."""
    columns = list(map(quoted, table.columns))
    selected = rng.choice(["{}", "{}", "COUNT({})", "MAX({})"]).format(rng.choice(columns))
    conditions = " AND ".join(f"{rng.choice(columns)} = {literal(name)}" for name in names)
    order = rng.choice(["", "", f" ORDER BY {rng.choice(columns)} DESC LIMIT 1"])
    return f"SELECT {selected} FROM {quoted(table.name)}{' WHERE ' if names else ''}{conditions}{order}"


def lookup(table: Table, rng: random.Random) -> tuple[str, str]:
    """A question about one cell, and its query. The first column names the row."""
    key = table.columns[0]
    column = rng.choice(table.columns[1:] or [key])
    name = str(rng.choice(table.rows)[0])
    query = f"SELECT {quoted(column)} FROM {quoted(table.name)} WHERE {quoted(key)} = {literal(name)}"
    return f"what is the {column.replace('_', ' ')} of {name}", query


@dataclass
class Asking:
    database: Path
    question: str
    expected: Rows

    def reset(self) -> Step:
        return Step(f"Question: {self.question}")

    def step(self, action: str) -> Step:
        try:
            rows = run_query(self.database, action)
        except sqlite3.Error as error:
            return Step("The query failed.", done=True, feedback=f"SQLite says: {error}")
        if rows == self.expected:
            return Step("The query ran.", done=True, success=True)
        feedback = f"It returned {describe_rows(rows)}. The expected rows are {describe_rows(self.expected)}."
        return Step("The query ran.", done=True, feedback=feedback)


class Sql(Benchmark):
    name = "sql"
    max_turns = 1
    # The question comes once, and last. Questions that retrieve the same skill then share all the tokens before it.
    prompt_template = "$instructions\n$format\n\n$skills\n\n$history\n\n$observation"

    def __init__(self, data: Path | None = None) -> None:
        super().__init__(data)
        self.folder = (data or DEFAULT_DATA).expanduser()
        self.database = self._only_file("*", (".sqlite", ".sqlite3", ".db"), "SQLite file")
        try:
            tables = describe_tables(self.database)
        except sqlite3.Error as error:
            raise UserError(f"cannot read {self.database} ({error}): give a SQLite database") from None
        self.instructions = f"Answer the question with one SQLite query on these tables:\n{tables}"
        self.splits: dict[str, list[Task]] = {}  # each is read when it is first asked for
        self.expected: dict[str, Rows] = {}  # by the task's id
        self.drills: dict[str, str] = {}  # the query of each warm-up task

    def _only_file(self, stem: str, suffixes: tuple[str, ...], what: str) -> Path:
        found = [path for path in self.folder.glob("[!.]*") if path.suffix.lower() in suffixes]
        found = [path for path in found if stem in ("*", path.stem.lower())]
        if len(found) != 1:
            raise (UserError if self.folder.exists() else Unavailable)(
                f"{self.folder} must hold one {what} ({', '.join(suffixes)}), and has {len(found)}: "
                "give your folder as --data, or run `python envs.py download --env sql`"
            )
        return found[0]

    def tasks(self, split: str) -> list[Task]:
        if split not in SPLITS:
            raise UserError(f"there is no split {split!r}: choose train, valid or test")
        if split not in self.splits:
            self.splits[split] = self._read(split)
        return self.splits[split]

    def _read(self, split: str) -> list[Task]:
        """A gold query without rows is skipped too: any query that finds nothing would win."""
        path = self._only_file(split, SUFFIXES, f"file named {split}")
        tasks = []
        skipped = []
        for number, record in enumerate(read_records(path, lambda name: name in ("question", "sql"))):
            question = as_text(str(record.get("question") or ""))
            try:
                rows = run_query(self.database, str(record.get("sql") or ""))
            except sqlite3.Error:  # its message may quote the query, so it is not shown
                rows = set()
            if question and rows:
                table = re.search(r"(?i)\bFROM\s+[\"`[]?(\w+)", str(record.get("sql")))  # it makes tasks related
                tasks.append(Task(f"{split}/{number}", question, table[1].lower() if table else None))
                self.expected[tasks[-1].id] = rows
            else:
                skipped.append(record.place)
        fault = "a `question`, or an `sql` that runs and returns rows"
        if not tasks and not skipped:
            raise UserError(f"{path} holds no questions: add some")
        if len(skipped) >= len(tasks):
            raise UserError(f"{path}: {len(skipped)} of {len(skipped) + len(tasks)} rows lack {fault}: check the file")
        if skipped:
            ranks.say(f"warning: {path}: skipped {len(skipped)} rows that lack {fault}, the first at {skipped[0]}")
        return tasks

    def start(self, task: Task) -> Asking:
        return Asking(self.database, task.goal, self.expected[task.id])

    @cached_property
    def tables(self) -> list[Table]:
        return [table for table in read_tables(self.database, NAMED_ROWS) if table.rows]

    @cached_property
    def names(self) -> set[str]:
        return {cell for table in self.tables for row in table.rows for cell in row if isinstance(cell, str) and cell}

    def practice(self, rng: random.Random) -> tuple[Task, list[Skill]]:
        """A training question with its nearest examples, whose queries are made up. To win is to adapt the closer one.

        Other tasks look up one cell, with no example that fits. Without them, a model is helpless on its own.
        """
        question, *others = (task.goal for task in rng.choices(self.tasks("train"), k=1 + REMEMBERED))
        memory = Library([Skill(f"example-{number}", other, "") for number, other in enumerate(others)])
        examples = memory.nearest(question, rng.choice([0, 1, 2, 2]))
        for example in examples:
            example.principle = made_up_query(rng.choice(self.tables), named_in(example.title, self.names), rng)
        if examples and rng.random() > UNFIT:
            query = adapted(closest(examples, question, self.names), question, self.names)
        else:
            question, query = lookup(rng.choice(self.tables), rng)
        task = Task(f"practice/{len(self.drills)}", question)
        self.drills[task.id] = query
        self.expected[task.id] = set()
        with suppress(sqlite3.Error):  # it is over a limit. The expert then fails too, and is not imitated
            self.expected[task.id] = run_query(self.database, query)
        return task, examples

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        if task.id not in self.drills:
            raise UserError("sql's expert knows only the warm-up's made-up queries: give an --executor")
        return lambda step: self.drills[task.id]

    def reply_format(self, think: bool) -> str:
        if think:
            return "Reason inside <think> </think>, then give the query alone inside <action> </action>."
        return "Reply with the query alone."

    def read_action(self, reply: str, finished: bool = True) -> str | None:
        """The query may be tagged, fenced or bare, and span lines. One that was cut off could mean something else."""
        answer = after_thinking(reply)
        for pattern in (r"<action>(.*?)</action>", r"```(?:\w*[ \t]*\n|sql )?(.*?)```"):
            closed = re.findall(pattern, answer, re.DOTALL)
            if closed:
                answer = closed[-1]
                finished = True
        for end in re.finditer(";", answer):
            if sqlite3.complete_statement(answer[: end.end()].encode(errors="replace").decode().replace("\0", " ")):
                return answer[: end.start()].strip() or None
        return answer.strip() if finished and answer.strip() else None


# --- GeoQuery (Zelle and Mooney, 1996), with the SQL of Iyer et al. (2017) as Finegan-Dollak et al. (2018) corrected it

GEOQUERY_URL = "https://raw.githubusercontent.com/jkkummerfeld/text2sql-data/5050bad/data"
GEOQUERY_FILES = {  # with their SHA-256
    "geography.json": "b20ad8ed357029c9efa49aa64434729f624591850f66b1137cabcc0e45273c1b",
    "geography-db.added-in-2020.sqlite": "98955372123cd9a8e761b00c2c67fbf221f1b8699927add538b53154c702dd3c",
}


def convert(entries: list[dict[str, Any]], database: Path) -> dict[str, list[dict[str, str]]]:
    """The official split by question. An entry is one query with variables, and the sentences that ask it."""
    splits: dict[str, list[dict[str, str]]] = {split: [] for split in SPLITS}
    for entry in entries:
        examples = {variable["name"]: variable["example"] for variable in entry["variables"]}
        for sentence in entry["sentences"]:
            question = sentence["text"]
            query = entry["sql"][0].replace('"', "'")
            for name, value in (examples | sentence["variables"]).items():
                question = question.replace(name, value)
                query = query.replace(name, (value or examples[name]).replace("'", "''"))
            try:
                has_rows = bool(run_query(database, query))
            except sqlite3.Error:  # a few were written for MySQL
                has_rows = False
            if has_rows:
                splits[sentence["question-split"].replace("dev", "valid")].append({"question": question, "sql": query})
    return splits


def download(data: Path | None = None, url: str | None = None) -> Path:
    """Fetch GeoQuery and convert it, unless the folder has a database already. Returns the folder."""
    import pooch

    folder = (data or DEFAULT_DATA).expanduser().resolve()
    if folder.is_dir() and any(folder.iterdir()):
        Sql(folder).tasks("train")  # a folder that holds something else is refused, and left as it is
        return folder
    url = (url or GEOQUERY_URL).rstrip("/")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            questions, database = (
                Path(pooch.retrieve(f"{url}/{name}", digest, name, scratch)) for name, digest in GEOQUERY_FILES.items()
            )
        except (OSError, ValueError) as error:
            raise UserError(f"could not download GeoQuery from {url} ({error}): try again, or give --url") from None
        with files.whole_folder(folder) as staged:
            (staged / "database.sqlite").write_bytes(database.read_bytes())
            for split, rows in convert(files.read_json(questions), database).items():
                files.write_jsonl(staged / f"{split}.jsonl", rows)
    return folder
