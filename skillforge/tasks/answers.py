"""Your own file of inputs and right answers: labels to choose from, or short free answers. See docs/evolve.md."""

from dataclasses import dataclass, replace
from pathlib import Path

from skillforge.benchmark import Benchmark
from skillforge.episodes import Step, Task, UserError
from skillforge.tasks.equality import as_label, same_answer
from skillforge.tasks.questions import Question, Questions, as_posed, named_columns, read_name, read_questions
from skillforge.tasks.tables import SUFFIXES, find_files

MAX_LABELS = 100
FORMATS = "a CSV, Excel, JSONL or Parquet file, or a folder of them"


@dataclass
class Asking:
    question: Question
    labels: list[str]

    def reset(self) -> Step:
        return Step("Which label fits the task?" if self.labels else "What is your answer?")

    def step(self, action: str) -> Step:
        question = self.question
        right = same_answer(action, question.answers + question.as_written, [*self.labels, *question.choices])
        feedback = f"The right answer is {question.answers[-1]}." if question.split == "train" else ""
        return Step("Answered.", done=True, success=right, feedback=feedback)


def _read(data: Path, named: dict[str, str]) -> Questions:
    """The names of a folder's files say their split. One file is split, whatever it is called."""
    asked = []
    skipped = 0
    for path in find_files(data, SUFFIXES):
        found, gaps = read_questions(path, "answers", named)
        if path == data and {question.split for question in found} == {read_name(path)[1]}:
            found = [replace(question, split="train") for question in found]
        asked += [replace(question, dataset="answers") for question in found]
        skipped += gaps
    if not asked:
        raise UserError(f"{data} holds no questions: give {FORMATS}")
    return Questions(asked, skipped)


def _labels_of(asked: list[Question]) -> list[str]:
    """The answers, if they are few and come again and again. Each is spelled as it was first met."""
    if any(question.choices or question.wrong for question in asked):
        return []
    spellings: dict[str, str] = {}
    for question in asked:
        spellings.setdefault(as_label(question.answers[-1]), question.answers[-1])
    return sorted(spellings.values()) if len(spellings) <= min(MAX_LABELS, len(asked) / 2) else []


class Answers(Benchmark):
    name = "answers"
    max_turns = 1

    def __init__(
        self, data: Path | None = None, question: str = "", answer: str = "", choices: str = "", context: str = ""
    ) -> None:
        """The options name the columns to read, in place of the usual ones."""
        super().__init__(data)
        if data is None:
            raise UserError(f"--env answers needs --data: {FORMATS}")
        named = named_columns(question=question, answer=answer, choices=choices, context=context)
        questions = _read(data, named)
        self.labels = _labels_of(questions.all)
        self.by_id = questions.by_id
        self.settings = named | questions.skipped
        self.instructions = "Answer the task."
        if self.labels:
            self.instructions = f"Give the task the one label that fits it best. The labels: {', '.join(self.labels)}."

    def tasks(self, split: str) -> list[Task]:
        """They have no type: by a label as its type, a task would retrieve its own answer."""
        if split not in ("train", "valid", "test"):
            raise UserError(f"there is no split {split!r}: choose train, valid or test")
        in_split = [(task_id, entry) for task_id, entry in sorted(self.by_id.items()) if entry.split == split]
        return [Task(task_id, as_posed(entry)) for task_id, entry in in_split]

    def start(self, task: Task) -> Asking:
        return Asking(self.by_id[task.id], self.labels)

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
        return next((label for label in self.labels if as_label(label) == as_label(answer)), answer)
