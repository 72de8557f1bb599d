"""Questions for search QA and reasoning: making them from the rows of files, and dividing them into splits."""

from __future__ import annotations

import hashlib
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skillforge.episodes import Task
from skillforge.errors import UserError
from skillforge.tasks.question_files import ANSWER, DATASET, QUESTION, SPLIT, WRONG, Row, field, read_rows

MAX_HELD_OUT = 1000  # of a split that has to be taken from the training questions
TYPESET = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u202f", "\"\"''  ")
SPLITS = {"train": "train", "dev": "dev", "val": "valid", "valid": "valid", "validation": "valid", "test": "test"}


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]  # any one of them is right
    dataset: str
    split: str = "train"
    wrong: tuple[str, ...] = ()  # the other choices of a multiple-choice question

    def key(self) -> str:
        """Equal for two copies of a question, though one was lower-cased or given a question mark."""
        text = " ".join(self.text.casefold().split())
        return digest(text.rstrip("?. "))

    def id(self) -> str:
        answers = sorted({plain_number(answer) for answer in self.answers})
        content = json.dumps([self.key(), answers])
        return f"{self.dataset}/{digest(content)}"


class Questions:
    """The questions of some files, by task id and by split."""

    def __init__(self, paths: Iterable[Path], test_only: Callable[[str], Any] = lambda dataset: False) -> None:
        found = []
        for path in paths:
            found += read_questions(path, test_only)
        found = divide(found)
        self.by_id = {question.id(): question for question in sorted(found, key=repr)}

    def tasks(self, split: str, goal: Callable[[Question], str] = lambda question: question.text) -> list[Task]:
        if split not in ("train", "valid", "test", "all"):
            raise UserError(f"there is no split {split!r}: choose train, valid, test or all")
        tasks = []
        for task_id, question in sorted(self.by_id.items()):
            if split in (question.split, "all"):
                tasks.append(Task(task_id, goal(question), question.dataset))
        if not tasks:
            sizes = ", ".join(f"{size} {name}" for name, size in self.sizes().items())
            raise UserError(f"the split {split!r} is empty ({sizes}): add questions, or evaluate with --split all")
        return tasks

    def sizes(self) -> dict[str, int]:
        counts = Counter(question.split for question in self.by_id.values())
        return {name: counts[name] for name in ("train", "valid", "test")}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def divide(questions: list[Question]) -> list[Question]:
    """Give every question one of three splits. Only the files and the questions' text decide which."""
    tested = {question.dataset for question in questions if question.split == "test"}
    keys = [question.key() for question in questions]
    named: dict[str, set[str]] = {"train": set(), "valid": set(), "test": set()}
    for key, question in zip(keys, questions, strict=True):
        split = question.split
        if split == "dev":
            split = "valid" if question.dataset in tested else "test"  # HotpotQA and others publish no test answers
        named[split].add(key)

    test = named["test"]
    valid = named["valid"] - test
    if not test:
        test = hold_out(named["train"] - valid, tenth=0)
    if not valid:
        valid = hold_out(named["train"] - test, tenth=1)

    held_out = dict.fromkeys(valid, "valid") | dict.fromkeys(test, "test")
    divided = []
    for key, question in zip(keys, questions, strict=True):
        divided.append(replace(question, split=held_out.get(key, "train")))
    return divided


def hold_out(keys: set[str], tenth: int) -> set[str]:
    """About one key in ten. Of a tiny set at least one, and never over half."""
    ordered = sorted(keys)
    chosen = [key for key in ordered if int(key, 16) % 10 == tenth]
    if not chosen:
        chosen = ordered[:1]
    most = min(MAX_HELD_OUT, len(keys) // 2)
    return set(chosen[:most])


def read_questions(path: Path, test_only: Callable[[str], Any]) -> list[Question]:
    dataset, split = read_name(path)
    questions = []
    for place, row in read_rows(path):
        try:
            name = as_text(field(row, DATASET)) or dataset
            default_split = "test" if test_only(name) else split
            questions.append(read_question(row, name, default_split))
        except ValueError as error:
            raise UserError(f"{path}, {place}: {error}") from None
    if not questions:
        raise UserError(f"{path} holds no questions: add some, or remove the file")
    return questions


def read_name(path: Path) -> tuple[str, str]:
    """The data set and split in a name such as nq_test.jsonl, nq/test.jsonl or nq/data/test-00000-of-00002.parquet."""
    stem = re.sub(r"-\d+-of-\d+.*", "", path.stem)
    folders = reversed(path.absolute().parent.parts)
    dataset = ""
    splits = []
    for name in (stem, *folders):
        words = re.findall(r"[^\W_]+", name.lower())
        splits += [SPLITS[word] for word in words if word in SPLITS]
        dataset = "_".join(word for word in words if word not in SPLITS)
        if dataset not in ("", "data"):
            break
    split = splits[0] if splits else SPLITS.get(path.parent.name.lower(), "train")
    return dataset or "questions", split


def read_question(row: Row, dataset: str, split: str) -> Question:
    text = as_text(field(row, QUESTION))
    answers = as_answers(field(row, ANSWER))
    if not text:
        raise ValueError("the question is missing or empty: put it under `question`")
    if not answers:
        raise ValueError("the answer is missing or empty: put it under `answer`")
    named = as_text(field(row, SPLIT)).lower() or split
    if named not in SPLITS:
        raise ValueError(f"there is no split {named!r}: write train, valid or test")
    choices = [as_text(field(row, [name])) for name in WRONG]
    wrong = tuple(choice for choice in choices if choice)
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
    answers = value if isinstance(value, list) else [value]
    forms = []
    for answer in answers:
        written = as_text(answer)
        if written:
            forms += [plain_number(written), written]
    return tuple(dict.fromkeys(forms))  # each once, in order


def plain_number(text: str) -> str:
    """25 for 025 and 70 for 70.0. Other text stays, and so does 70.000, whose point may mark thousands."""
    return re.sub(r"^(-?)0*(\d+)(?:\.00?)?$", r"\1\2", text)
