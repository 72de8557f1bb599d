"""The play of one question: the tags that a player writes, and the passages that it reads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from skillforge.episodes import Step
from skillforge.tasks.equality import exact_match, f1
from skillforge.tasks.search.retrievers import Passage, Retriever

ACTION = re.compile(r"<(search|answer)>((?:(?!</?(?:search|answer)>).)*)</\1>", re.DOTALL)
TAG = re.compile(r"<(/?(?:information|search|answer|think))>", re.IGNORECASE)
NO_MATCH = "No passage matches."


def parse(action: str) -> tuple[str, str] | tuple[None, None]:
    """The first search or answer. What a model writes after it rests on results that it has not seen."""
    for kind, text in ACTION.findall(action):
        if text.strip():
            return kind, text.strip()
    return None, None


def as_plain(text: str) -> str:
    """One line, on which a tag of the protocol can no longer pass for one."""
    return TAG.sub(r"[\1]", " ".join(text.split()))


def information(passages: Sequence[Passage]) -> str:
    lines = []
    for passage in passages:
        text = f"{passage.title}: {passage.text}" if passage.title else passage.text
        lines.append(as_plain(text))
    if not lines:
        lines.append(NO_MATCH)
    return "\n".join(["<information>", *lines, "</information>"])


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
            results = self.retriever.search([text], self.passages)
            return Step(information(results[0]))
        return Step("Answered.", done=True, success=exact_match(text, self.answers), score=f1(text, self.answers))


def step_together(envs: Sequence[SearchEnv], actions: Sequence[str]) -> list[Step]:
    """One step in each, with a single call of the retriever that they share, and each distinct query asked once."""
    queries = []  # None for an action that is no search
    for action in actions:
        kind, text = parse(action)
        queries.append(text if kind == "search" else None)

    distinct = list(dict.fromkeys(query for query in queries if query))
    found = {}
    if distinct:
        results = envs[0].retriever.search(distinct, envs[0].passages)
        found = dict(zip(distinct, results, strict=True))

    steps = []
    for env, action, query in zip(envs, actions, queries, strict=True):
        if query:
            steps.append(Step(information(found[query])))
        else:
            steps.append(env.step(action))
    return steps
