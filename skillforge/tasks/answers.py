"""Your own file of inputs and right answers: labels to choose from, or short free answers. See docs/evolve.md."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from skillforge.benchmark import Benchmark
from skillforge.episodes import Step, Task, UserError
from skillforge.tasks.questions import Question, as_posed, divide, from_rows, read_name
from skillforge.tasks.tables import ANSWER, QUESTION, SUFFIXES, Row, find_files, plain_number, read_rows, spelling

MAX_LABELS = 100
_LEAD_IN = re.compile(r"^(?:the )?(?:right |correct |final )?(?:answer|label|category)(?: is:?|:)\W*?(?=[\w(+-])")


def normal(answer: str) -> str:
    """Without what does not count: letter case, quotes, a full stop, and underscores in place of spaces."""
    text = " ".join(unicodedata.normalize("NFKC", answer).casefold().replace("_", " ").split())
    bare = text.lstrip("\"'`* ").rstrip("\"'`*.。 ")
    return plain_number(bare or text)


def is_right(reply: str, answers: tuple[str, ...]) -> bool:
    """The reply must be the answer. One that only mentions it could mention every other too."""
    said = normal(reply)
    return not {said, normal(_LEAD_IN.sub("", said))}.isdisjoint(map(normal, answers))


class _Asking:
    def __init__(self, question: Question, request: str) -> None:
        self.question = question
        self.request = request

    def reset(self) -> Step:
        return Step(self.request)

    def step(self, action: str) -> Step:
        right = is_right(action, self.question.answers)
        feedback = f"The right answer is {self.question.answers[-1]}." if self.question.split == "train" else ""
        return Step("Answered.", done=True, success=right, feedback=feedback)


def _renamed_rows(path: Path, columns: dict[str, str]) -> Iterator[tuple[str, Row]]:
    """A column that the user names takes the place of all that we would otherwise read for it."""
    usual = {"question": QUESTION, "answer": ANSWER}
    replaced = {spelling(name) for ours, theirs in columns.items() for name in (theirs, *usual[ours])}
    for place, row in read_rows(path, tuple(columns.values())):
        renamed = {name: value for name, value in row.items() if name not in replaced}
        for ours, theirs in columns.items():
            if spelling(theirs) not in row:
                raise UserError(f"{path}, {place}: there is no column {theirs!r}; check --env-options {ours}=")
            renamed[ours] = row[spelling(theirs)]
        for ours, names in usual.items():
            if not any(spelling(name) in renamed for name in (ours, *names)):
                raise UserError(f"{path}, {place}: there is no column `{ours}`; name yours with --env-options {ours}=")
        yield place, renamed


def _read(data: Path, columns: dict[str, str]) -> list[Question]:
    """The names of a folder's files say their split. One file is split, whatever it is called."""
    asked = []
    for path in find_files(data, SUFFIXES):
        named_as = read_name(path)[1] if path == data else None
        found = from_rows(path, _renamed_rows(path, columns), lambda dataset: False, problems=True)
        if all(question.split == named_as for question in found):
            found = [replace(question, split="train") for question in found]
        asked += [replace(question, dataset="answers") for question in found]
    if not asked:
        raise UserError(f"{data} holds no questions: give a CSV, JSONL or Parquet file, or a folder of them")
    return sorted(divide(asked), key=repr)


def _labels_of(asked: list[Question]) -> list[str]:
    """The answers, if they are few and come again and again. Each is spelled as it was first met."""
    if any(question.choices or question.wrong for question in asked):
        return []
    spellings: dict[str, str] = {}
    for question in asked:
        spellings.setdefault(normal(question.answers[-1]), question.answers[-1])
    return sorted(spellings.values()) if len(spellings) <= min(MAX_LABELS, len(asked) / 2) else []


class Answers(Benchmark):
    name = "answers"
    max_turns = 1

    def __init__(self, data: Path | None = None, question: str = "", answer: str = "") -> None:
        """`question` and `answer` name the columns, where they are not called that."""
        super().__init__(data)
        if data is None:
            raise UserError("--env answers needs --data: a CSV, JSONL or Parquet file, or a folder of them")
        columns = {ours: theirs for ours, theirs in (("question", question), ("answer", answer)) if theirs}
        asked = _read(data, columns)
        self.labels = _labels_of(asked)
        self.by_id = {entry.id(): entry for entry in asked}
        self.settings = columns
        self.instructions = "Answer the task."
        if self.labels:
            self.instructions = f"Give the task the one label that fits it best. The labels: {', '.join(self.labels)}."

    def tasks(self, split: str) -> list[Task]:
        """They have no type: by a label as its type, a task would retrieve its own answer."""
        if split not in ("train", "valid", "test"):
            raise UserError(f"there is no split {split!r}: choose train, valid or test")
        in_split = [(task_id, entry) for task_id, entry in sorted(self.by_id.items()) if entry.split == split]
        return [Task(task_id, as_posed(entry)) for task_id, entry in in_split]

    def start(self, task: Task) -> _Asking:
        return _Asking(self.by_id[task.id], "Which label fits the task?" if self.labels else "What is your answer?")

    def reply_format(self, think: bool) -> str:
        what = "label" if self.labels else "answer"
        if think:
            return f"Reason inside <think> </think>, then give the {what} alone inside <action> </action>."
        return f"Reply with the {what} alone."

    def right_answer(self, task: Task) -> str | None:
        question = self.by_id[task.id]
        if question.split != "train":
            return None
        answer = question.answers[-1]
        return next((label for label in self.labels if normal(label) == normal(answer)), answer)
