"""Reasoning: one turn and a boxed answer, on files of problems such as GSM8K, MATH, AIME, MMLU and GPQA."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skillforge.benchmark import Benchmark
from skillforge.episodes import Step, Task, Unavailable, UserError, after_thinking
from skillforge.tasks.equality import as_word, last_boxed, same_math, tidy, unwrapped
from skillforge.tasks.questions import Question, Questions, named_columns, ways_to_choose, with_choices
from skillforge.tasks.tables import SUFFIXES, find_files

GET_DATA = "hf download zwhe99/DeepMath-103K --repo-type dataset --local-dir data/reasoning/deepmath"


def _boxed(answer: str) -> str:
    return "\\boxed{" + answer + "}"


def shuffled_choices(question: Question) -> list[str]:
    """Shuffled by the question's own text, so that every run and rank sees the same order."""
    texts = sorted({question.answers[-1], *question.wrong})
    rng = random.Random(question.key())
    return rng.sample(texts, len(texts))


def goal(question: Question) -> str:
    return with_choices(question.text, shuffled_choices(question)) if question.wrong else question.text


@dataclass
class Problem:
    question: Question

    def reset(self) -> Step:
        has_choices = self.question.wrong or self.question.choices
        return Step("Answer with the letter of your choice." if has_choices else "Give your answer.")

    def step(self, action: str) -> Step:
        answer = last_boxed(action)
        right = answer is not None and self.accepts(answer, self.question.answers)
        return Step("Answered.", done=True, success=right, score=float(right))

    def accepts(self, answer: str, golds: Sequence[str]) -> bool:
        if self.question.wrong:
            listed = shuffled_choices(self.question)
            golds = ways_to_choose(listed, listed.index(golds[-1]))
        elif not self.question.choices:
            return tidy(answer) in self.question.as_written or any(same_math(answer, gold) for gold in golds)
        if re.fullmatch("[a-z]", as_word(answer)):
            return as_word(answer).upper() in golds
        return _as_choice(answer) in map(_as_choice, golds)


def _as_choice(text: str) -> str:
    """Two choices may be equal in value, or differ only in letter case, so they are compared as they are written."""
    return re.sub(r"^\(?([A-Z])[).:]", r"\1)", unwrapped(tidy(text))).replace(" ", "")


class Reasoning(Benchmark):
    name = "reasoning"
    instructions = "Solve the problem."
    max_turns = 1
    thread_safe = False
    seed_skills = Path(__file__).with_name("reasoning_skills.json")

    def __init__(
        self, data: Path | None = None, question: str = "", answer: str = "", choices: str = "", context: str = ""
    ) -> None:
        """The options name the columns to read, in place of the usual ones."""
        super().__init__(data)
        if data is None:
            raise Unavailable(
                f"reasoning needs --data: give your own questions (docs/reasoning.md), or run `{GET_DATA}`"
            )
        paths = find_files(data, SUFFIXES)
        if not paths:
            raise UserError(f"there are no questions in {data}: give --data a {', '.join(SUFFIXES)} file or its folder")
        named = named_columns(question=question, answer=answer, choices=choices, context=context)
        self.questions = Questions.read(paths, "reasoning", named)
        self.settings = {"questions": self.questions.sizes()} | self.questions.skipped | named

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
        text = after_thinking(reply)
        marked = re.search(r"#### *(-?\$?[\d,.]+)$", text)  # as verl's prompts for GSM8K ask
        answer = last_boxed(text) or (marked[1] if marked else None)
        return _boxed(answer) if answer else None

    def write_action(self, action: str, think: bool) -> str:
        return action
