"""Questions: making them from the rows of files, and dividing them into splits."""

from __future__ import annotations

import hashlib
import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skillforge.episodes import Task, UserError
from skillforge.tasks.equality import last_boxed
from skillforge.tasks.tables import (
    ANSWER,
    CHOICE_COLUMN,
    CHOICES,
    CONTEXT,
    DATASET,
    IMAGES,
    QUESTION,
    SPLIT,
    WRONG,
    Row,
    as_list,
    as_text,
    field,
    has_decimal_commas,
    named_field,
    plain_number,
    read_rows,
)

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
    return from_rows(path, read_rows(path), test_only, problems)


def from_rows(
    path: Path, rows: Iterable[tuple[str, Row]], test_only: Callable[[str], Any], problems: bool
) -> list[Question]:
    dataset, split = read_name(path)
    decimal_commas = problems and has_decimal_commas(path)
    read = []
    for place, row in rows:
        with _naming(path, place):
            name = as_text(field(row, DATASET)) or dataset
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
                right = right_place(found, fitting, column)
            question = replace(question, answers=ways_to_choose(question.choices, right))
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
    column, value = named_field(row, ["answer_index", *ANSWER])
    if len({plain_number(answer) for answer in question.answers}) > 1 and not isinstance(value, bool):
        raise ValueError(f"`{column}` names several of the `choices`: only one can be right")
    answer = question.answers[-1] if isinstance(value, list) else as_text(value)
    choices = read_choices(row, answer)
    return column, readings(answer, choices, is_index=column == "answer_index")


def _as_problem(question: Question, row: Row, decimal_commas: bool) -> Question:
    column, value = named_field(row, ANSWER)
    numbers = {plain_number(answer) for answer in question.answers if re.fullmatch(r"-?[\d.]+", answer)}
    if isinstance(value, list) and len(numbers) > 1 and column in ("answer", "final_answer"):
        raise ValueError(
            f'`{column}` lists numbers: write "2, 5" if all are needed, or call it `answers` if any will do'
        )
    if decimal_commas and not question.choices:
        question = replace(question, answers=tuple(map(_with_decimal_point, question.answers)))
    column, context = named_field(row, CONTEXT)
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
    text = _question_text(field(row, QUESTION))
    column, value = named_field(row, ANSWER)
    answers = as_answers(value)
    if not text:
        raise ValueError("the question is missing or empty: put it under `question`")
    if not answers:
        raise ValueError("the answer is missing or empty: put it under `answer`")
    if column == "solution" and answers[-1] == as_text(value) and len(answers[-1].split()) > _MAX_ANSWER_WORDS:
        raise ValueError("the `solution` has no \\boxed{} and no ####: put its result under `answer`")
    if field(row, IMAGES) or "image.bytes" in row:
        raise ValueError("it has an `image`, which the model cannot be shown: remove the row")
    named = as_text(field(row, SPLIT)).lower() or split
    if named not in SPLITS:
        raise ValueError(f"there is no split {named!r}: write train, valid or test")
    others = [as_text(field(row, [name])) for name in WRONG]
    wrong = tuple(choice for choice in others if choice)
    choices = tuple(read_choices(row, answers[0]).values())
    if choices:
        return Question(with_choices(text, choices), answers, dataset, SPLITS[named], choices=choices)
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


# --- Choices, as in MMLU and ARC ---


LETTERS = string.ascii_uppercase
_LABELLED = re.compile(r"\(?([A-Z])[).:] ?(.+)", re.DOTALL)

Readings = dict[str, int]  # a way to read an answer -> the place of the choice that it then names


def read_choices(row: Row, answer: str) -> dict[str, str]:
    """Their texts in the file's order, by the file's labels or else by letter. Empty if the row has none."""
    column, listed = named_field(row, CHOICES)
    labels = field(row, ["choices.label"])
    if listed is None:
        listed = _from_columns(row, answer)
    listed = as_list(listed)
    if not isinstance(listed, list) or len(listed) == 1 or len(listed) > len(LETTERS):
        raise ValueError(f'cannot read the choices under `{column}`: write 2 to 26 of them, as ["one", "two"]')
    if listed and all(isinstance(choice, dict) and "text" in choice for choice in listed):
        labels = [choice.get("label", letter) for letter, choice in zip(LETTERS, listed, strict=False)]
        listed = [choice["text"] for choice in listed]
    texts = [as_text(choice) for choice in listed]
    labelled = [match for match in map(_LABELLED.fullmatch, texts) if match]
    if "".join(match[1] for match in labelled) == LETTERS[: len(texts)]:
        texts = [match[2] for match in labelled]
    choices = dict(zip(map(as_text, labels or LETTERS), texts, strict=False))
    if len(choices) < len(texts):
        raise ValueError(f"the choices under `{column}` do not each have a label of their own: mend them")
    return choices


def _from_columns(row: Row, answer: str) -> list[Any]:
    """From `A`, `B`, or `option_1`, `option_2`. Numbers under `a` and `b` may just be those of a sum."""
    columns = sorted((name for name in row if CHOICE_COLUMN.fullmatch(name)), key=lambda name: (len(name), name))
    named = [name for name in columns if len(name) > 1]
    letters = [name for name, letter in zip(columns, LETTERS.lower(), strict=False) if name == letter]
    cells = [row[name] for name in named or letters]
    while cells and cells[-1] in (None, ""):  # this row has fewer choices than others
        cells.pop()
    has_words = any(re.search(r"[^\W\d]", str(cell)) for cell in [*cells, answer])
    return cells if len(cells) > 1 and (named or has_words or len(cells) > 3) else []


def readings(answer: str, choices: dict[str, str], is_index: bool = False) -> Readings:
    """An answer may be a choice's label, its text, or its place counted from 0."""
    labels = [label.upper() for label in choices]
    texts = [text.casefold() for text in choices.values()]
    found = {}
    if answer.isdecimal() and int(answer) < len(choices) and labels[0] == "A":
        found["place"] = int(answer)
    if is_index:
        return found
    labelled = _LABELLED.fullmatch(answer)
    label = answer.strip("().").upper()
    if labelled and (labelled[1], labelled[2]) in choices.items():
        label = labelled[1]
    if label in labels:
        found["label"] = labels.index(label)
    if answer.casefold() in texts and not (label in labels and label.isdecimal()):
        exact = answer in choices.values()
        found["text"] = list(choices.values()).index(answer) if exact else texts.index(answer.casefold())
    return found


def right_place(found: Readings, fitting: set[str], column: str) -> int:
    """Where 2 is both a choice and a place, the file decides: `fitting` are the ways that read all of its rows."""
    places = {place for way, place in found.items() if way in fitting} or set(found.values())
    if len(places) != 1:
        fault = "could name two of the `choices`" if places else "is no letter, text or place from 0 of the `choices`"
        raise ValueError(f"`{column}` {fault}: write the letter of the right one")
    return places.pop()


def with_choices(question: str, choices: Sequence[str]) -> str:
    listed = [f"{letter}) {text}" for letter, text in zip(LETTERS, choices, strict=False)]
    return "\n".join([question, "", *listed])


def ways_to_choose(choices: Sequence[str], place: int) -> tuple[str, ...]:
    """The letter, the text, and both. Not a text that is itself a letter. A repeated choice has two letters."""
    text = choices[place]
    letters = [letter for letter, other in zip(LETTERS, choices, strict=False) if other == text]
    is_letter = text.strip("().").upper() in list(LETTERS[: len(choices)])
    return (*letters, f"{LETTERS[place]}) {text}", *([text] if text and not is_letter else []))
