"""Questions with known answers: making them from the rows of files, and dividing them into splits.

A file of your own has these columns. Any other is left unread.

    question   what is asked
    answer     the right answer; or `answers`, a list of which any one is right
    choices    optional: a list. It may also be called `options`, or be the columns A, B, ... or option_1, option_2, ...
    split      optional: train, valid or test

Published data sets have names of their own, which LAYOUTS lists. Or the user names the columns, and then those and
`split` are the only ones.
"""

import hashlib
import json
import re
import string
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from skillforge.episodes import Task, UserError
from skillforge.tasks.equality import last_boxed
from skillforge.tasks.tables import Record, as_list, as_text, plain_number, read_records, spelling

MAX_HELD_OUT = 1000  # of a split that has to be taken from the training questions
MAX_ANSWER_WORDS = 8  # a longer `solution` is working
SPLITS = {"train": "train", "dev": "dev", "val": "valid", "valid": "valid", "validation": "valid", "test": "test"}
LETTERS = string.ascii_uppercase

Kind = Literal["answers", "reasoning", "search"]  # the benchmark that reads


@dataclass(frozen=True)
class Layout:
    """The columns that hold the parts of a question. A dot leads into a nested object."""

    question: str = "question"
    answer: str = "answer"
    choices: str = ""
    context: str = ""  # posed before the question
    is_named: bool = False  # by the user

    def columns(self) -> list[str]:
        return [column for column in (self.question, self.answer, self.choices, self.context) if column]


# A row is read by the first layout whose columns it has.
LAYOUTS = {
    "BoolQ": Layout(context="passage"),  # only reasoning poses these three passages
    "RACE": Layout(context="article"),
    "SVAMP": Layout(context="body"),
    "your own, GSM8K, MMLU": Layout(),
    "FlashRAG": Layout(answer="golden_answers"),
    "DeepMath": Layout(answer="final_answer"),
    "GPQA, SciQ": Layout(answer="correct_answer"),
    "your own, with several answers": Layout(answer="answers"),
    "ARC": Layout(answer="answerKey"),
    "ARC's first release": Layout("question.stem", "answerKey", choices="question.choices"),
    "MMLU-Pro": Layout(answer="answer_index"),
    "AIME, MATH-500": Layout("problem"),
    "MATH": Layout("problem", "solution"),
    "s1K": Layout(answer="solution"),
    "Search-R1": Layout(answer="reward_model.ground_truth.target"),
    "SkillRL": Layout("env_kwargs.question", "env_kwargs.ground_truth.target"),
    "SkillRL, with bare answers": Layout("env_kwargs.question", "env_kwargs.ground_truth"),
    "verl's search tasks": Layout("prompt", "reward_model.ground_truth.target"),
    "verl": Layout("prompt", "reward_model.ground_truth"),
}
# What these data sets may have besides
CHOICES = ("choices", "options", "choices.text")
CHOICE_COLUMN = re.compile(r"[a-z]|(?:choices?|options?)\.?(?:[a-z]|\d+)(?<!choices)(?<!options)|answer[a-h]")
WRONG = tuple(f"{name}_{number}" for name in ("incorrect_answer", "distractor") for number in (1, 2, 3))
DATASET = ("data_source", "env_kwargs.data_source")
SPLIT = ("split", "extra_info.split")
IMAGES = ("image", "images", "image.bytes")
TEST_ONLY = re.compile(r"(?<![a-z])(aime|gpqa)(?![a-z])", re.IGNORECASE)  # their only split is often called "train"


@dataclass(frozen=True)
class Question:
    text: str
    answers: tuple[str, ...]  # any one of them is right
    dataset: str
    split: str = "train"
    wrong: tuple[str, ...] = ()  # the other choices, where a file gives them apart from the right one, as GPQA does
    choices: tuple[str, ...] = ()  # where a file lists them all. `text` then ends in them, and `answers` has the letter
    as_written: tuple[str, ...] = ()  # the answers, where the file gave them a decimal comma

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


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class Questions:
    """Questions by task id and by split."""

    def __init__(self, questions: list[Question], skipped: int = 0) -> None:
        self.all = sorted(divide(questions), key=repr)  # so that the order of the rows changes nothing
        self.by_id = {question.id(): question for question in self.all}
        self.skipped = {"skipped_rows": skipped} if skipped else {}  # for the benchmark's settings

    @classmethod
    def read(cls, paths: Iterable[Path], kind: Kind, named: dict[str, str]) -> "Questions":
        read = [read_questions(path, kind, named) for path in paths]
        return cls([question for found, _ in read for question in found], sum(skipped for _, skipped in read))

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


# --- Splits ---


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


# --- Reading a file ---


def named_columns(**options: str) -> dict[str, str]:
    return {part: column for part, column in options.items() if column}


def read_questions(path: Path, kind: Kind, named: dict[str, str]) -> tuple[list[Question], int]:
    """Also the number of rows that were skipped. `named` has the user's names for the fields of a Layout."""
    layouts = [layout for layout in LAYOUTS.values() if kind == "reasoning" or not layout.context]
    besides = [*CHOICES, *WRONG, *DATASET, *SPLIT, *IMAGES]
    if named:
        answers = [{"answer": column} for column in ("answer", "answers")]  # unless that is named too
        layouts = [Layout(**(answer | named), is_named=True) for answer in answers]
        besides = ["split"]
    columns = [*besides, *(column for layout in layouts for column in layout.columns())]
    outermost = {spelling(column).split(".")[0] for column in columns}

    def wanted(name: str) -> bool:
        return name.split(".")[0] in outermost or bool(not named and CHOICE_COLUMN.fullmatch(name))

    dataset, split = read_name(path)
    read = []
    skipped = []
    for record in read_records(path, wanted):
        layout = next((layout for layout in layouts if all(map(record.has, layout.columns()))), None)
        with _naming(path, record.place):
            question = _read_question(record, layout, kind, dataset, split) if layout else None
            if layout and question:
                read.append((record.place, question, _readings(record, layout, question)))
            else:
                skipped.append((record, layout))
    _report_skipped(path, len(read), skipped, layouts[0] if named else Layout())
    if not named and kind != "search" and record.has("context"):
        print(f"{path}: the column `context` is not posed. To pose it: --env-options context=context", file=sys.stderr)
    return _with_right_choices(path, read), len(skipped)


@contextmanager
def _naming(path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"{path}, {place}: {error}") from None


def _report_skipped(path: Path, kept: int, skipped: list[tuple[Record, Layout | None]], expected: Layout) -> None:
    """A few rows without a question or an answer are gaps in the data. More than half are a fault of the file."""
    if not skipped:
        if not kept:
            raise UserError(f"{path} holds no questions: add some, or remove the file")
        return
    first, layout = skipped[0]
    if not kept and layout is None:
        part = next(part for part, column in vars(expected).items() if column and not first.has(column))
        found = ", ".join(first.cells)
        remedy = f"rename one, or with --env answers or reasoning give --env-options {part}=NAME"
        raise UserError(f"{path} has no column {getattr(expected, part)!r}, only {found!r:.200}: {remedy}")
    count = f"{len(skipped)} of {len(skipped) + kept} rows have no question or no answer"
    if len(skipped) > kept:
        hint = " (the `solution` has no \\boxed{} and no ####)" if layout and layout.answer == "solution" else ""
        raise UserError(f"{path}, {first.place}: {count}{hint}; fill them in, or remove them")
    print(f"{path}: {count}, and are skipped. The first is at {first.place}.", file=sys.stderr)


def _first_of(record: Record, columns: Iterable[str]) -> Any:
    """The first value that is not empty, if any."""
    return next((value for value in map(record.get, columns) if value not in (None, "", [])), None)


def _read_question(record: Record, layout: Layout, kind: Kind, dataset: str, split: str) -> Question | None:
    """If it has choices, its answer is still as the file wrote it: only the whole file says what that means."""
    text = _question_text(record.get(layout.question))
    written = _read_answers(record, layout, kind)
    if not text or not written:
        return None
    context = as_text(record.get(layout.context))
    choices = tuple(_read_choices(record, layout, written[-1]).values())
    if choices:
        text = with_choices(text, choices)
    if context not in text:
        text = f"{context}\n\n{text}"

    wrong: tuple[str, ...] = ()
    if not layout.is_named:
        if _first_of(record, IMAGES):
            raise ValueError("it has an `image`, which the model cannot be shown: remove the row or the column")
        wrong = () if choices else tuple(filter(None, (as_text(record.get(column)) for column in WRONG)))
        dataset = as_text(_first_of(record, DATASET)) or dataset
    if kind == "reasoning" and TEST_ONLY.search(dataset):
        split = "test"
    split = as_text(_first_of(record, SPLIT)).lower() or SPLITS.get(record.sheet.lower(), split)
    if split not in SPLITS:
        raise ValueError(f"there is no split {split!r}: write train, valid or test, or rename the column `split`")

    has_decimal_commas = record.decimal_comma and kind != "search" and not choices
    answers = tuple(map(_with_decimal_point, written)) if has_decimal_commas else written
    return Question(text, answers, dataset, SPLITS[split], wrong, choices, written if answers != written else ())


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


def _read_answers(record: Record, layout: Layout, kind: Kind) -> tuple[str, ...]:
    value = record.get(layout.answer)
    if isinstance(value, bool):
        return ("yes", "true") if value else ("no", "false")
    if isinstance(value, str) and re.fullmatch(r"""\[\s*["'].*["']\s*\]""", value.strip(), re.DOTALL):
        value = as_list(value)  # but [1, 2] is an interval
        if isinstance(value, str):
            raise ValueError(f'cannot read the answers {value[:40]}: write a list as ["one", "two"]')
    answers = list(map(as_text, value if isinstance(value, list) else [value]))
    if kind == "reasoning":
        answers = [_result_of(answer, is_solution=layout.answer == "solution") for answer in answers]
    numbers = {plain_number(answer) for answer in answers if re.fullmatch(r"-?[\d.]+", answer)}
    if len(numbers) > 1 and kind != "search" and layout.answer in ("answer", "final_answer"):
        remedy = 'write "2, 5" if all are needed, or call it `answers` if any will do'
        raise ValueError(f"`{layout.answer}` lists numbers: {remedy}")
    return tuple(dict.fromkeys(filter(None, answers)))  # each once, in order


def _result_of(working: str, is_solution: bool) -> str:
    """The number after GSM8K's ####, or what stands in MATH's last box. Any other text is its own result."""
    marked = re.search(r"#### *(-?\$?[\d,./]+)\s*(?:The answer is.*)?$", working)
    if marked and working.count("####") == 1:
        return marked[1]
    boxed = last_boxed(re.sub(r"\\boxed +([^\s{$]+)", r"\\boxed{\1}", working.replace(r"\fbox", r"\boxed")))
    if is_solution and not boxed and len(working.split()) > MAX_ANSWER_WORDS:
        return ""  # it marks no result, so its row has no answer
    return boxed or working


def _with_decimal_point(answer: str) -> str:
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", answer):
        raise ValueError(f"{answer} may be thousands or a decimal: drop the mark, or add a 0 after the decimals")
    if re.fullmatch(r"-?(\d+|\d{1,3}([. ]\d{3})+),\d+([eE][-+]\d+| \D+|%)?|-?\d{1,3}(\.\d{3}){2,}", answer):
        return answer.replace(".", "").replace(",", ".")
    return answer


# --- Choices, as in MMLU and ARC ---

_LABELLED = re.compile(r"\(?([A-Z])[).:] ?(.+)", re.DOTALL)

Readings = dict[str, int]  # a way to read an answer -> the place of the choice that it then names


def _read_choices(record: Record, layout: Layout, answer: str) -> dict[str, str]:
    """Their texts in the file's order, by the file's labels or else by letter. Empty if the row has none."""
    if layout.choices or layout.is_named:
        listed, labels = record.get(layout.choices) or [], None
    else:
        listed, labels = _first_of(record, CHOICES) or _from_columns(record, answer), record.get("choices.label")
    listed = as_list(listed)
    if not isinstance(listed, list) or len(listed) == 1 or len(listed) > len(LETTERS):
        raise ValueError(f'cannot read the choices {listed!r:.40}: write 2 to 26 of them, as ["one", "two"]')
    if listed and all(isinstance(choice, dict) and "text" in choice for choice in listed):
        labels = [choice.get("label", letter) for letter, choice in zip(LETTERS, listed, strict=False)]
        listed = [choice["text"] for choice in listed]
    texts = [as_text(choice) for choice in listed]
    labelled = [match for match in map(_LABELLED.fullmatch, texts) if match]
    if "".join(match[1] for match in labelled) == LETTERS[: len(texts)]:
        texts = [match[2] for match in labelled]
    choices = dict(zip(map(as_text, labels or LETTERS), texts, strict=False))
    if len(choices) < len(texts):
        raise ValueError("the choices do not each have a label of their own: fix them")
    return choices


def _from_columns(record: Record, answer: str) -> list[Any]:
    """From `A`, `B`, or `option_1`, `option_2`. Numbers under `a` and `b` may just be those of a sum."""
    columns = sorted(filter(CHOICE_COLUMN.fullmatch, record.cells), key=lambda name: (len(name), name))
    named = [name for name in columns if len(name) > 1]
    letters = [name for name, letter in zip(columns, LETTERS.lower(), strict=False) if name == letter]
    cells = [record.cells[name] for name in named or letters]
    while cells and cells[-1] in (None, ""):  # this row has fewer choices than others
        cells.pop()
    has_words = any(re.search(r"[^\W\d]", str(cell)) for cell in [*cells, answer])
    return cells if len(cells) > 1 and (named or has_words or len(cells) > 3) else []


def _readings(record: Record, layout: Layout, question: Question) -> Readings:
    """An answer may be a choice's label, its text, or its place counted from 0."""
    if not question.choices:
        return {}
    if len(set(map(plain_number, question.answers))) > 1 and not isinstance(record.get(layout.answer), bool):
        raise ValueError(f"`{layout.answer}` names several of the choices: only one can be right")
    answer = question.answers[-1]
    choices = _read_choices(record, layout, answer)
    labels = [label.upper() for label in choices]
    texts = [text.casefold() for text in question.choices]
    found = {}
    if answer.isdecimal() and int(answer) < len(choices) and labels[0] == "A":
        found["place"] = int(answer)
    if layout.answer == "answer_index":
        return found
    labelled = _LABELLED.fullmatch(answer)
    label = answer.strip("().").upper()
    if labelled and (labelled[1], labelled[2]) in choices.items():
        label = labelled[1]
    if label in labels:
        found["label"] = labels.index(label)
    if answer.casefold() in texts and not (label in labels and label.isdecimal()):
        is_exact = answer in question.choices
        found["text"] = question.choices.index(answer) if is_exact else texts.index(answer.casefold())
    return found


def _with_right_choices(path: Path, read: list[tuple[str, Question, Readings]]) -> list[Question]:
    """Where 2 is both a choice and a place, the file decides: the way that reads all of its rows counts."""
    all_readings = [found for _, question, found in read if question.choices]
    fitting = {way for way in ("label", "text", "place") if all(way in found for found in all_readings)}
    questions = []
    for place, question, found in read:
        if question.choices:
            named = {choice for way, choice in found.items() if way in fitting} or set(found.values())
            if len(named) != 1:
                fault = "could name two" if named else "is no letter, text or place from 0"
                raise UserError(f"{path}, {place}: the answer {fault} of the choices; write the right one's letter")
            question = replace(question, answers=ways_to_choose(question.choices, named.pop()))
        questions.append(question)
    return questions


def with_choices(question: str, choices: Sequence[str]) -> str:
    listed = [f"{letter}) {text}" for letter, text in zip(LETTERS, choices, strict=False)]
    return "\n".join([question, "", *listed])


def ways_to_choose(choices: Sequence[str], place: int) -> tuple[str, ...]:
    """The letter, the text, and both. Not a text that is itself a letter. A repeated choice has two letters."""
    text = choices[place]
    letters = [letter for letter, other in zip(LETTERS, choices, strict=False) if other == text]
    is_letter = text.strip("().").upper() in list(LETTERS[: len(choices)])
    return (*letters, f"{LETTERS[place]}) {text}", *([text] if text and not is_letter else []))
