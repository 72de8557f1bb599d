"""A scripted searcher for the warm-up to imitate."""

import re
from dataclasses import dataclass

from skillforge.episodes import Step
from skillforge.tasks.search.answers import normalise
from skillforge.tasks.search.env import NO_MATCH, TAG, SearchEnv, as_plain, information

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
