"""Reasoning: one turn and a boxed answer, on AIME, DeepMath and GPQA files."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import math_verify

from skillforge.benchmark import Benchmark
from skillforge.episodes import Step, Task
from skillforge.errors import UserError
from skillforge.replies import after_thinking
from skillforge.tasks.question_files import SUFFIXES, find_files
from skillforge.tasks.questions import Question, Questions

GET_DATA = "hf download zwhe99/DeepMath-103K --repo-type dataset --local-dir data/reasoning/deepmath"
TEST_ONLY = re.compile(r"(?<![a-z])(aime|gpqa)(?![a-z])", re.IGNORECASE)  # their only split is often called "train"
LETTERS = "ABCD"
WORDS = ("yes", "no", "true", "false")


def last_boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds. None if there is none, or it is empty or never closed."""
    openings = list(re.finditer(r"\\boxed\s*\{", text))
    if not openings:
        return None
    inside = text[openings[-1].end() :]
    depth = 1
    for mark in re.finditer(r"\\.|[{}]", inside):  # an escaped brace opens and closes nothing
        if mark[0] == "{":
            depth += 1
        elif mark[0] == "}":
            depth -= 1
        if depth == 0:
            return inside[: mark.start()].strip() or None
    return None


def _boxed(answer: str) -> str:
    return "\\boxed{" + answer + "}"


def _without_dollars(text: str) -> str:
    return re.sub(r"^\$+(.*?)\$+$", r"\1", text)


def as_word(answer: str) -> str:
    """`b` for \\text{(B)}, and `yes` for Yes."""
    return re.sub(r"\\(text|math)[a-z]*|[\s{}().$]", "", answer).lower()


def is_right(answer: str, gold: str) -> bool:
    if as_word(gold) in WORDS:  # math-verify would read a word as a product of letters
        return as_word(answer) == as_word(gold)
    gold = _without_dollars(gold)
    answer = _without_dollars(answer)
    if "".join(answer.split()) == "".join(gold.split()):  # also for notation that math-verify cannot read
        return True
    parsed_gold = math_verify.parse(_boxed(gold))
    parsed_answer = math_verify.parse(_boxed(answer))
    return math_verify.verify(parsed_gold, parsed_answer)


def choices(question: Question) -> list[str]:
    """Shuffled by the question's own text, so that every run and rank sees the same order."""
    texts = sorted({question.answers[-1], *question.wrong})
    rng = random.Random(question.key())
    return rng.sample(texts, len(texts))


def goal(question: Question) -> str:
    if not question.wrong:
        return question.text
    listed = [f"{letter}) {text}" for letter, text in zip(LETTERS, choices(question), strict=False)]
    return "\n".join([question.text, "", *listed])


@dataclass
class Problem:
    question: Question

    def reset(self) -> Step:
        return Step("Answer with the letter of your choice." if self.question.wrong else "Give your answer.")

    def step(self, action: str) -> Step:
        answer = last_boxed(action)
        right = answer is not None and self.accepts(answer, self.question.answers)
        return Step("Answered.", done=True, success=right, score=float(right))

    def accepts(self, answer: str, golds: Sequence[str]) -> bool:
        if self.question.wrong:
            place = choices(self.question).index(golds[-1])
            return as_word(answer) == LETTERS[place].lower()
        return any(is_right(answer, gold) for gold in golds)


class Reasoning(Benchmark):
    name = "reasoning"
    instructions = "Solve the problem."
    max_turns = 1
    seed_skills = Path(__file__).parents[1] / "seeds" / "reasoning.json"

    def __init__(self, data: Path | None = None) -> None:
        super().__init__(data)
        if data is None:
            raise UserError(f"reasoning needs --data: give your own questions (docs/reasoning.md), or run `{GET_DATA}`")
        paths = find_files(data, SUFFIXES)
        if not paths:
            raise UserError(f"there are no questions in {data}: give --data a {', '.join(SUFFIXES)} file or its folder")
        self.questions = Questions(paths, TEST_ONLY.search)
        self.settings = {"questions": self.questions.sizes()}

    def tasks(self, split: str) -> list[Task]:
        return self.questions.tasks(split, goal)

    def start(self, task: Task) -> Problem:
        return Problem(self.questions.by_id[task.id])

    def reply_format(self, think: bool) -> str:
        opening = "Reason step by step, then put" if think else "Put"
        return opening + " the final answer inside \\boxed{}."

    def read_action(self, reply: str, finished: bool = True) -> str | None:
        if not finished and "</think>" not in reply:  # a box in reasoning that was cut off is not yet the answer
            return None
        answer = last_boxed(after_thinking(reply))
        if answer is None:
            return None
        return _boxed(answer)

    def write_action(self, action: str, think: bool) -> str:
        return action
