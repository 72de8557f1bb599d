"""The search benchmark: its options, its questions, the way to reply, and an expert for the warm-up to imitate."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillforge.benchmark import Benchmark, Expert
from skillforge.episodes import Step, Task, Unavailable, UserError, after_thinking
from skillforge.tasks.equality import normalise
from skillforge.tasks.questions import Questions
from skillforge.tasks.search.env import NO_MATCH, TAG, SearchEnv, as_plain, information, parse, step_together
from skillforge.tasks.search.retrievers import LocalIndex, Retriever, Server, is_passage_file
from skillforge.tasks.tables import SUFFIXES, find_files, plain_number

if TYPE_CHECKING:
    from skillforge.skills import Skill


# --- The expert ---

NAME = re.compile(r"[A-Z]\w+(?: [A-Z]\w+)+")
GIVE_UP = "not found"
NAMES_TRIED = 20  # for the second search


@dataclass
class Reader:
    """The expert. It searches for the question, then for a name that it has read, and answers only what it has read."""

    question: str
    env: SearchEnv
    searches: int = 0

    def __call__(self, step: Step) -> str:
        if self.searches > 0:
            answer = self.answer_in(step.observation)
            if answer:
                return f"<answer>{answer}</answer>"
        query = None
        if self.searches == 0:
            query = as_plain(self.question)
        elif self.searches == 1:
            query = self.lead_in(step.observation)
        self.searches += 1
        if query:
            return f"<search>{query}</search>"
        return f"<answer>{GIVE_UP}</answer>"

    def answer_in(self, observation: str) -> str | None:
        """A gold answer that the passages spell out. A stray "no" in them is no evidence."""
        passages = TAG.sub("", observation).replace(NO_MATCH, "")
        text = f" {normalise(passages)} "  # the spaces let only whole words match
        for answer in self.env.answers:
            wanted = normalise(answer)
            if wanted not in ("", "yes", "no") and f" {wanted} " in text:
                return answer
        return None

    def lead_in(self, observation: str) -> str | None:
        """The first name in the passages whose own search brings up the answer."""
        distinct = dict.fromkeys(NAME.findall(observation))
        names = list(distinct)[:NAMES_TRIED]
        results = self.env.retriever.search(names, self.env.passages)
        for name, passages in zip(names, results, strict=True):
            if self.answer_in(information(passages)):
                return name
        return None


# --- The benchmark ---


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
    raise Unavailable("there is nothing to search: give --data, a folder of documents")


class Corpus(Benchmark):
    """Passages to search, and the way to reply. Self-play needs no more."""

    name = "search"
    instructions = "Answer the question in a few words. A search returns passages inside <information> </information>."
    max_turns = 4
    score_name = "F1"
    seed_skills = Path(__file__).with_name("skills.json")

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
            raise Unavailable(f"search needs --data: give your own questions (docs/search.md), or run `{GET_DATA}`")
        paths = [path for path in find_files(data, SUFFIXES) if not is_passage_file(path)]
        if not paths:
            raise UserError(f"there are no questions in {data}: give --data a {', '.join(SUFFIXES)} file or its folder")
        self.questions = Questions.read(paths, "search", {})
        return {"questions": self.questions.sizes()} | self.questions.skipped

    def tasks(self, split: str) -> list[Task]:
        return self.questions.tasks(split)

    def start(self, task: Task) -> SearchEnv:
        written = self.questions.by_id[task.id].answers
        answers = dict.fromkeys(form for answer in written for form in (plain_number(answer), answer))
        return SearchEnv(self.retriever, tuple(answers), self.passages)

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        if self.questions.by_id[task.id].split != self.train_split:
            raise UserError(f"the expert knows the answers, and {task.id} is held out: give it training tasks only")
        return Reader(task.goal, self.start(task))
