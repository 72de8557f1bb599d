"""The search benchmark: its options, its retriever, its questions and the way to reply."""

from __future__ import annotations

import random
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillforge.benchmark import Benchmark, Expert
from skillforge.episodes import Step, Task, UserError, after_thinking
from skillforge.tasks.question_files import SUFFIXES, find_files
from skillforge.tasks.questions import Questions
from skillforge.tasks.search.env import SearchEnv, parse, step_together
from skillforge.tasks.search.expert import Reader
from skillforge.tasks.search.passages import is_passage_file
from skillforge.tasks.search.retrievers import LocalIndex, Retriever
from skillforge.tasks.search.server import Server

if TYPE_CHECKING:
    from skillforge.skills import Skill

GET_DATA = "hf download PeterJinGo/nq_hotpotqa_train --repo-type dataset --local-dir data/search"


def whole_number(name: str, value: str | int, most: int) -> int:
    if not (str(value).isdecimal() and 1 <= int(value) <= most):
        raise UserError(f"the option {name} is {value!r}: give a whole number from 1 to {most}")
    return int(value)


def default_corpus(data: Path) -> Path:
    """A folder holds its corpus. A question file has it next door."""
    if data.is_dir():
        return data
    for name in ("corpus.jsonl", "documents"):
        beside = data.with_name(name)
        if beside.exists():
            return beside
    return data


def _chosen_corpus(corpus: str | Path | None, data: Path | None) -> Path:
    if corpus:
        return Path(corpus).expanduser()
    if data:
        return default_corpus(data)
    raise UserError("there is nothing to search: give --data, a folder of documents")


class Corpus(Benchmark):
    """Passages to search, and the way to reply. Self-play needs no more."""

    name = "search"
    instructions = "Answer the question in a few words. A search returns passages inside <information> </information>."
    max_turns = 4
    score_name = "F1"
    seed_skills = Path(__file__).parents[2] / "seeds" / "search.json"

    def __init__(
        self,
        data: Path | None = None,
        corpus: str | Path | None = None,
        retriever: str | None = None,
        protocol: str = "search-r1",
        passages: str | int = 3,
        timeout: str | int = 60,
    ) -> None:
        super().__init__(data)
        if corpus and retriever:
            raise UserError("the options corpus and retriever exclude each other: give one")
        self.passages = whole_number("passages", passages, 100)
        seconds = whole_number("timeout", timeout, 3600)
        self.settings = self.read_questions() | {"passages": self.passages}  # first, since an index takes long
        self.retriever: Retriever
        if retriever:
            self.retriever = Server(retriever, protocol, seconds)
            self.settings |= {"retriever": self.retriever.url, "protocol": protocol}
        else:
            source = _chosen_corpus(corpus, data)
            self.retriever = LocalIndex(source)
            self.settings |= {"retriever": "bm25", "corpus": str(source), "corpus_passages": len(self.retriever)}

    def read_questions(self) -> dict[str, Any]:
        return {}

    def step_all(self, envs: Sequence[Any], actions: Sequence[str]) -> list[Step | Exception]:
        return list(step_together(envs, actions))

    def reply_format(self, think: bool) -> str:
        opening = "Reason inside <think> </think>, then give" if think else "Reply with"
        return f"{opening} either a query inside <search> </search> or the answer inside <answer> </answer>."

    def read_action(self, reply: str, finished: bool = True) -> str | None:
        kind, text = parse(after_thinking(reply))
        return f"<{kind}>{text}</{kind}>" if kind else None

    def write_action(self, action: str, think: bool) -> str:
        return action


class Search(Corpus):
    """A corpus with questions about it."""

    def read_questions(self) -> dict[str, Any]:
        data = self.data
        if data is None:
            raise UserError(f"search needs --data: give your own questions (docs/search.md), or run `{GET_DATA}`")
        paths = [path for path in find_files(data, SUFFIXES) if not is_passage_file(path)]
        if not paths:
            raise UserError(f"there are no questions in {data}: give --data a {', '.join(SUFFIXES)} file or its folder")
        self.questions = Questions(paths)
        return {"questions": self.questions.sizes()}

    def tasks(self, split: str) -> list[Task]:
        return self.questions.tasks(split)

    def start(self, task: Task) -> SearchEnv:
        return SearchEnv(self.retriever, self.questions.by_id[task.id].answers, self.passages)

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        if self.questions.by_id[task.id].split != self.train_split:
            raise UserError(f"the expert knows the answers, and {task.id} is held out: give it training tasks only")
        return Reader(task.goal, self.start(task))
