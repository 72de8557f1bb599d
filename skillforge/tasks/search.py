"""Search QA: answer a question after searching a corpus. Success is exact match, and the score is F1."""

from __future__ import annotations

import random
import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillforge.episodes import Benchmark, Expert, Step, Task, after_thinking
from skillforge.errors import UserError
from skillforge.tasks.questions import SUFFIXES, Questions, find_files, one_spelling
from skillforge.tasks.retrievers import LocalIndex, Passage, Retriever, Server, is_passage_file

if TYPE_CHECKING:
    from skillforge.skills import Skill

GET_DATA = "hf download PeterJinGo/nq_hotpotqa_train --repo-type dataset --local-dir data/search"
ACTION = re.compile(r"<(search|answer)>((?:(?!</?(?:search|answer)>).)*)</\1>", re.DOTALL)
TAG = re.compile(r"<(/?(?:information|search|answer|think))>", re.IGNORECASE)
NAME = re.compile(r"[A-Z]\w+(?: [A-Z]\w+)+")
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
NO_MATCH, GIVE_UP = "No passage matches.", "not found"
NAMES_TRIED = 20  # by the expert, for its second search


def normalise(text: str) -> str:
    text = one_spelling(text).lower().translate(NO_PUNCTUATION)
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text).split())


def exact_match(answer: str, gold: Sequence[str]) -> bool:
    return normalise(answer) in map(normalise, gold)


def f1(answer: str, gold: Sequence[str]) -> float:
    """Word overlap with the nearest gold answer."""
    given = Counter(normalise(answer).split())
    golds = [Counter(normalise(text).split()) for text in gold]
    overlaps = [2 * (given & words).total() / (given + words).total() if given or words else 1.0 for words in golds]
    return max(overlaps, default=0.0)


def parse(action: str) -> tuple[str, str] | tuple[None, None]:
    """The first search or answer. What a model writes after it rests on results that it has not seen."""
    return next(((kind, text.strip()) for kind, text in ACTION.findall(action) if text.strip()), (None, None))


def as_plain(text: str) -> str:
    """One line, on which a tag of the protocol can no longer pass for one."""
    return TAG.sub(r"[\1]", " ".join(text.split()))


def information(passages: Sequence[Passage]) -> str:
    lines = [as_plain(f"{passage.title}: {passage.text}" if passage.title else passage.text) for passage in passages]
    return "\n".join(["<information>", *(lines or [NO_MATCH]), "</information>"])


@dataclass
class SearchEnv:
    """One question. It needs no benchmark, so the question can be one that was made a moment ago."""

    retriever: Retriever
    answers: Sequence[str]
    passages: int = 3

    def reset(self) -> Step:
        return Step("Search, or answer.")

    def step(self, action: str) -> Step:
        kind, text = parse(action)
        if text is None:
            return Step("Write <search> </search> around a query, or <answer> </answer> around the answer.")
        if kind == "search":
            return Step(information(self.retriever.search([text], self.passages)[0]))
        return Step("Answered.", done=True, success=exact_match(text, self.answers), score=f1(text, self.answers))


def step_together(envs: Sequence[SearchEnv], actions: Sequence[str]) -> list[Step]:
    """One step in each, with a single call of the retriever that they share, and each distinct query asked once."""
    queries = [text if kind == "search" else None for kind, text in map(parse, actions)]
    distinct = list(dict.fromkeys(filter(None, queries)))
    results = envs[0].retriever.search(distinct, envs[0].passages) if distinct else []
    found = dict(zip(distinct, results, strict=True))
    turns = zip(envs, actions, queries, strict=True)
    return [Step(information(found[query])) if query else env.step(action) for env, action, query in turns]


@dataclass
class Reader:
    """The expert. It searches for the question, then for a name that it has read, and answers only what it has read."""

    question: str
    env: SearchEnv
    searches: int = 0

    def __call__(self, step: Step) -> str:
        if self.searches == 0:
            query: str | None = as_plain(self.question)
        elif answer := self.answer_in(step.observation):
            return f"<answer>{answer}</answer>"
        else:
            query = self.lead_in(step.observation) if self.searches == 1 else None
        self.searches += 1
        return f"<search>{query}</search>" if query else f"<answer>{GIVE_UP}</answer>"

    def answer_in(self, observation: str) -> str | None:
        """A gold answer that the passages spell out. A stray "no" in them is no evidence."""
        text = f" {normalise(TAG.sub('', observation).replace(NO_MATCH, ''))} "
        stated = (answer for answer in self.env.answers if normalise(answer) not in ("", "yes", "no"))
        return next((answer for answer in stated if f" {normalise(answer)} " in text), None)

    def lead_in(self, observation: str) -> str | None:
        """The first name in the passages whose own search brings up the answer."""
        names = list(dict.fromkeys(NAME.findall(observation)))[:NAMES_TRIED]
        results = zip(names, self.env.retriever.search(names, self.env.passages), strict=True)
        return next((name for name, passages in results if self.answer_in(information(passages))), None)


def whole_number(name: str, value: str | int, most: int) -> int:
    if not (str(value).isdecimal() and 1 <= int(value) <= most):
        raise UserError(f"the option {name} is {value!r}: give a whole number from 1 to {most}")
    return int(value)


def default_corpus(data: Path) -> Path:
    """A folder holds its corpus. A question file has it next door."""
    beside = [] if data.is_dir() else [data.with_name("corpus.jsonl"), data.with_name("documents")]
    return next((path for path in beside if path.exists()), data)


class Corpus(Benchmark):
    """Passages to search, and the way to reply. Self-play needs no more."""

    name = "search"
    instructions = "Answer the question in a few words. A search returns passages inside <information> </information>."
    max_turns = 4
    score_name = "F1"
    seed_skills = Path(__file__).parent.parent / "seeds" / "search.json"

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
        self.passages, seconds = whole_number("passages", passages, 100), whole_number("timeout", timeout, 3600)
        self.settings = self.read_questions() | {"passages": self.passages}  # first, since an index takes long
        self.retriever: Retriever
        if retriever:
            self.retriever = server = Server(retriever, protocol, seconds)
            self.settings |= {"retriever": server.url, "protocol": protocol}
        elif source := Path(corpus).expanduser() if corpus else data and default_corpus(data):
            self.retriever = index = LocalIndex(source)
            self.settings |= {"retriever": "bm25", "corpus": str(source), "corpus_passages": len(index)}
        else:
            raise UserError("there is nothing to search: give --data, a folder of documents")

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
    def read_questions(self) -> dict[str, Any]:
        if (data := self.data) is None:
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
