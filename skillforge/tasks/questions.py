"""Questions for search QA and reasoning: making them from the rows of files, and dividing them into splits."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skillforge.episodes import Task, UserError
from skillforge.tasks import question_choices, question_files
from skillforge.tasks.notation import last_boxed
from skillforge.tasks.question_choices import Readings
from skillforge.tasks.question_files import Row, as_list, as_text, field, named_field, plain_number

_MAX_ANSWER_WORDS = 8  # a longer `solution` is working
MAX_HELD_OUT = 1000  # of a split that has to be taken from the training questions
SPLITS = {"train": "train", "dev": "dev", "val": "valid", "valid": "valid", "validation": "valid", "test": "test"}


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]  # any one of them is right
    dataset: str
    split: str = "train"
    wrong: tuple[str, ...] = ()  # the other choices, where a file gives them apart from the right one, as GPQA does
    choices: tuple[str, ...] = ()  # where a file lists them all. `text` then ends in them, and `answers` has the letter

    def key(self) -> str:
        """Equal for two copies of a question, though one was lower-cased or given a question mark."""
        text = " ".join(self.text.casefold().split())
        return digest(text.rstrip("?. "))

    def id(self) -> str:
        answers = sorted({plain_number(answer) for answer in self.answers})
        content = json.dumps([self.key(), answers])
        return f"{self.dataset}/{digest(content)}"


def as_posed(question: Question) -> str:
    if not question.wrong:
        return question.text
    return f"{question.text}\n\nChoose from: {'; '.join(sorted({question.answers[-1], *question.wrong}))}"


class Questions:
    """The questions of some files, by task id and by split.

    `problems` are solved from the row alone, with nothing to search. They are posed with their passage, if any.
    """

    def __init__(
        self, paths: Iterable[Path], test_only: Callable[[str], Any] = lambda dataset: False, problems: bool = False
    ) -> None:
        found = []
        for path in paths:
            found += read_questions(path, test_only, problems)
        found = divide(found)
        self.by_id = {question.id(): question for question in sorted(found, key=repr)}

    def tasks(self, split: str, goal: Callable[[Question], str] = as_posed) -> list[Task]:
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


def read_questions(path: Path, test_only: Callable[[str], Any], problems: bool = False) -> list[Question]:
    return from_rows(path, question_files.read_rows(path), test_only, problems)


def from_rows(
    path: Path, rows: Iterable[tuple[str, Row]], test_only: Callable[[str], Any], problems: bool
) -> list[Question]:
    dataset, split = read_name(path)
    decimal_commas = problems and question_files.has_decimal_commas(path)
    read = []
    for place, row in rows:
        with _naming(path, place):
            name = as_text(field(row, question_files.DATASET)) or dataset
            question = read_question(row, name, "test" if test_only(name) else split)
            if problems:
                question = _as_problem(question, row, decimal_commas)
            read.append((place, question, *_read_choice(question, row)))
    if not read:
        raise UserError(f"{path} holds no questions: add some, or remove the file")

    all_readings = [found for _, question, _, found in read if question.choices]
    fitting = {way for way in ("label", "text", "place") if all(way in found for found in all_readings)}
    questions = []
    for place, question, column, found in read:
        if question.choices:
            with _naming(path, place):
                right = question_choices.right_place(found, fitting, column)
            question = replace(question, answers=question_choices.ways_to_choose(question.choices, right))
        questions.append(question)
    return questions


@contextmanager
def _naming(path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"{path}, {place}: {error}") from None


def _read_choice(question: Question, row: Row) -> tuple[str, Readings]:
    """The answer's column, and the choices that it may name."""
    if not question.choices:
        return "", {}
    column, value = named_field(row, ["answer_index", *question_files.ANSWER])
    if len({plain_number(answer) for answer in question.answers}) > 1 and not isinstance(value, bool):
        raise ValueError(f"`{column}` names several of the `choices`: only one can be right")
    answer = question.answers[-1] if isinstance(value, list) else as_text(value)
    choices = question_choices.read_choices(row, answer)
    return column, question_choices.readings(answer, choices, is_index=column == "answer_index")


def _as_problem(question: Question, row: Row, decimal_commas: bool) -> Question:
    column, value = named_field(row, question_files.ANSWER)
    numbers = {plain_number(answer) for answer in question.answers if re.fullmatch(r"-?[\d.]+", answer)}
    if isinstance(value, list) and len(numbers) > 1 and column in ("answer", "final_answer"):
        raise ValueError(
            f'`{column}` lists numbers: write "2, 5" if all are needed, or call it `answers` if any will do'
        )
    if decimal_commas and not question.choices:
        question = replace(question, answers=tuple(map(_with_decimal_point, question.answers)))
    column, context = named_field(row, question_files.CONTEXT)
    if not isinstance(context, str | None):
        raise ValueError(f"`{column}` is not text, and cannot be posed: make it one text, or remove it")
    if as_text(context) in question.text:
        return question
    return replace(question, text=f"{as_text(context)}\n\n{question.text}")


def _with_decimal_point(answer: str) -> str:
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", answer):
        raise ValueError(f"{answer} may be thousands or a decimal: drop the mark, or add a 0 after the decimals")
    if re.fullmatch(r"-?(\d+|\d{1,3}([. ]\d{3})+),\d+([eE][-+]\d+| \D+|%)?|-?\d{1,3}(\.\d{3}){2,}", answer):
        return answer.replace(".", "").replace(",", ".")
    return answer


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
    """If it has `choices`, its answer is still as the file wrote it: only the whole file says what that means."""
    text = _question_text(field(row, question_files.QUESTION))
    column, value = named_field(row, question_files.ANSWER)
    answers = as_answers(value)
    if not text:
        raise ValueError("the question is missing or empty: put it under `question`")
    if not answers:
        raise ValueError("the answer is missing or empty: put it under `answer`")
    if column == "solution" and answers[-1] == as_text(value) and len(answers[-1].split()) > _MAX_ANSWER_WORDS:
        raise ValueError("the `solution` has no \\boxed{} and no ####: put its result under `answer`")
    if field(row, question_files.IMAGES) or "image.bytes" in row:
        raise ValueError("it has an `image`, which the model cannot be shown: remove the row")
    named = as_text(field(row, question_files.SPLIT)).lower() or split
    if named not in SPLITS:
        raise ValueError(f"there is no split {named!r}: write train, valid or test")
    others = [as_text(field(row, [name])) for name in question_files.WRONG]
    wrong = tuple(choice for choice in others if choice)
    choices = tuple(question_choices.read_choices(row, answers[0]).values())
    if choices:
        return Question(question_choices.with_choices(text, choices), answers, dataset, SPLITS[named], choices=choices)
    return Question(text, answers, dataset, SPLITS[named], wrong)


def _question_text(value: Any) -> str:
    """A text, or verl's chat messages. Their roles are named only if an assistant speaks among them."""
    messages = as_list(value)
    if not isinstance(messages, list) or not all(isinstance(entry, dict) and "content" in entry for entry in messages):
        return as_text(value)
    is_dialogue = any(message.get("role") == "assistant" for message in messages)
    paragraphs = []
    for message in messages:
        parts = message["content"] if isinstance(message["content"], list) else [message["content"]]
        texts = [as_text(part.get("text") or part if isinstance(part, dict) else part) for part in parts]
        speaker = f"{message.get('role')}: " if is_dialogue else ""
        paragraphs.append(speaker + "\n".join(texts))
    return "\n\n".join(paragraphs).strip()


def as_answers(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and re.fullmatch(r"""\[\s*["'].*["']\s*\]""", value.strip(), re.DOTALL):
        value = as_list(value)  # but [1, 2] is an interval
        if isinstance(value, str):
            raise ValueError(f'cannot read the answers {value[:40]}: write a list as ["one", "two"]')
    if isinstance(value, bool):
        return ("yes", "true") if value else ("no", "false")
    answers = value if isinstance(value, list) else [value]
    forms = []
    for answer in answers:
        written = _result_of(as_text(answer))
        if written:
            forms += [plain_number(written), written]
    return tuple(dict.fromkeys(forms))  # each once, in order


def _result_of(working: str) -> str:
    """What follows GSM8K's ####, or stands in MATH's last box. Any other text is its own result."""
    _, marks, ending = working.rpartition("####")
    result, _, rest = ending.strip().partition("\n")
    if marks and (not rest or rest.lstrip().startswith("The answer is")):
        working = result.strip()
    braced = re.sub(r"\\boxed +([^\s{$]+)", r"\\boxed{\1}", working.replace(r"\fbox", r"\boxed"))
    return last_boxed(braced) or working
