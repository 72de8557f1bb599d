"""The three games of self-play on a corpus: posing a question, checking it against its evidence, and solving it."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skillforge import files, ranks, stats
from skillforge.episodes import Episode, Step, Task, UserError, after_thinking
from skillforge.judge import Judge
from skillforge.tasks.equality import normalise
from skillforge.tasks.questions import digest
from skillforge.tasks.search.benchmark import Corpus
from skillforge.tasks.search.env import NO_MATCH, SearchEnv, as_plain, parse
from skillforge.tasks.search.retrievers import LocalIndex
from skillforge.text import LETTER

MOVE = re.compile(r"<(search|question)>((?:(?!</?(?:search|question)>).)*)</\1>", re.DOTALL)
MIN_WORDS = 10  # of a question
MAX_CHARACTERS = 1000
FAULTS = (
    "no_question",
    "too_short",
    "too_long",
    "leaks_answer",
    "no_search",
    "repeated_query",
    "too_few_hops",
    "unanswerable",
)


# --- A question, and what makes it valid ---


@dataclass(frozen=True)
class Question:
    text: str
    answer: str

    def task(self) -> Task:
        return Task(digest(f"{self.text}\n{self.answer}"), self.text)


@dataclass
class Posed:
    """One episode of the challenger."""

    episode: Episode
    question: Question
    fault: str | None  # None: the question is valid


def read_targets(corpus: Corpus, path: Path | None) -> list[str]:
    if path:
        names = files.read_text(path).splitlines()
    elif isinstance(corpus.retriever, LocalIndex):
        index = corpus.retriever
        # A title such as "Titanic (1997 film)" stands for the answer Titanic.
        names = [re.sub(r" \([^()]*\)$", "", index[place].title) for place in range(len(index))]
    else:
        raise UserError("a retrieval server does not list its titles: give --targets, a file with one answer a line")
    targets = list(dict.fromkeys(name.strip() for name in names if name.strip()))
    if not targets:
        raise UserError(f"{path or 'the corpus'} has no titles to ask about: give --targets, with one answer a line")
    return targets


def moves(episode: Episode, kind: str) -> list[str]:
    """What the episode's actions held inside this tag."""
    actions = [turn.action for turn in episode.turns if turn.action and turn.action.startswith(f"<{kind}>")]
    return [action.removeprefix(f"<{kind}>").removesuffix(f"</{kind}>") for action in actions]


def answered(episode: Episode) -> bool:
    return episode.error is None and bool(moves(episode, "answer"))


def evidence(episode: Episode) -> list[str]:
    """The distinct passages that its searches returned, a line each."""
    lines = []
    for turn in episode.turns:
        if turn.action and turn.action.startswith("<search>"):
            lines += turn.result.split("\n")[1:-1]  # without the tags around them
    return [line for line in dict.fromkeys(lines) if line != NO_MATCH]


def question_in(episode: Episode, target: str) -> Question:
    return Question(as_plain("".join(moves(episode, "question"))), target)


def rule_fault(episode: Episode, target: str, min_searches: int = 1) -> str | None:
    """The first rule that a challenger's episode breaks. All but the last are SSP's."""
    text = question_in(episode, target).text
    queries = [normalise(query) for query in moves(episode, "search")]

    def spelled(words: str) -> str:
        return " " + normalise(re.sub(r"[\W_]", " ", words)) + " "  # so that "Ines's" gives away "Ines"

    broken = {
        "no_question": not text,
        "too_short": len(LETTER.sub(r" \g<0> ", text).split()) < MIN_WORDS,
        "too_long": len(text) > MAX_CHARACTERS,
        "leaks_answer": spelled(target) in spelled(text) or f" {normalise(target)} " in f" {normalise(text)} ",
        "no_search": not queries,
        "repeated_query": len(set(queries)) < len(queries),
        "too_few_hops": len(queries) < min_searches,
    }
    return next((fault for fault in broken if broken[fault]), None)


def with_distractors(own: list[str], pool: Sequence[str], count: int, rng: random.Random) -> list[str]:
    others = [passage for passage in dict.fromkeys(pool) if passage not in own]
    passages = own + rng.sample(others, min(count, len(others)))
    return rng.sample(passages, len(passages))


# --- The games ---


class PosingEnv(SearchEnv):
    def reset(self) -> Step:
        return Step("Search, or ask.")

    def step(self, action: str) -> Step:
        return Step("Asked.", done=True) if action.startswith("<question>") else super().step(action)


class Game(Corpus):
    """On the retriever of a corpus that is already open."""

    def __init__(self, corpus: Corpus) -> None:
        self.retriever = corpus.retriever
        self.passages = corpus.passages


class Posing(Game):
    """The challenger's. It is never given a skill."""

    instructions = "Search backwards from the answer, then write a question that only it answers. Do not name it."

    @staticmethod
    def task(target: str, hops: int) -> Task:
        return Task(f"{hops}/{target}", f"The answer is {as_plain(target)}. Searches needed to find it: {hops}.")

    def start(self, task: Task) -> PosingEnv:
        return PosingEnv(self.retriever, [], self.passages)

    def reply_format(self, think: bool) -> str:
        return super().reply_format(think).replace("answer", "question")

    def read_action(self, reply: str, finished: bool = True) -> str | None:
        if not finished:  # its tags may be drafts, in reasoning that the chat template opened
            return None
        for kind, text in MOVE.findall(after_thinking(reply)):
            if text.strip():
                return f"<{kind}>{as_plain(text)}</{kind}>"
        return None


class Solving(Game):
    def __init__(self, corpus: Corpus, questions: Sequence[Question]) -> None:
        super().__init__(corpus)
        self.answers = {question.task().id: question.answer for question in questions}

    def start(self, task: Task) -> SearchEnv:
        return SearchEnv(self.retriever, [self.answers[task.id]], self.passages)


@dataclass
class Quiz:
    env: SearchEnv
    passages: list[str]

    def reset(self) -> Step:
        lines = ["<information>", *self.passages, "</information>", "Answer from this, without a search."]
        return Step("\n".join(lines))

    def step(self, action: str) -> Step:
        return self.env.step(action) if parse(action)[0] == "answer" else Step("Searching is not allowed.", done=True)


class Checking(Game):
    """The evidence check. A task's id is its question's place."""

    def __init__(self, corpus: Corpus, questions: Sequence[Question], passages: Sequence[list[str]]) -> None:
        super().__init__(corpus)
        self.questions = questions
        self.shown = passages

    def tasks(self, split: str = "") -> list[Task]:
        return [Task(str(place), question.text) for place, question in enumerate(self.questions)]

    def start(self, task: Task) -> Quiz:
        place = int(task.id)
        return Quiz(SearchEnv(self.retriever, [self.questions[place].answer]), self.shown[place])

    def step_all(self, envs: Sequence[Any], actions: Sequence[str]) -> list[Step | Exception]:
        return [env.step(action) for env, action in zip(envs, actions, strict=True)]


# --- A judge's second opinion on answers, in train_selfplay.py and in evaluate.py ---


def second_opinion(attempts: list[tuple[Question, Episode]], judge: Judge | None) -> None:
    """The judge may accept a well-formed answer that is no exact match."""
    if judge is None:
        return
    wrong = [(question, episode) for question, episode in attempts if answered(episode) and not episode.success]
    requests = [
        f"Question: {question.text}\nReference answer: {question.answer}\n"
        f"Given answer: {moves(episode, 'answer')[0]}\nDo the two answers mean the same?"
        for question, episode in wrong
    ]
    verdicts = judge.ask_on_all_ranks(requests)
    for (_, episode), verdict in zip(wrong, verdicts, strict=True):
        episode.success = bool(verdict)


def judge_answers(search: Any, episodes: Sequence[Episode], judge: Judge) -> dict[str, float]:
    """An evaluation's episodes of the search benchmark. Returns their success before the judge had its say."""
    exact_match = stats.success_rate(episodes)
    attempts = []
    for episode in episodes:
        answers = " or ".join(search.start(episode.task).answers)
        attempts.append((Question(episode.task.goal, answers), episode))
    second_opinion(attempts, judge)
    ranks.say(f"the judge's verdicts count below; by exact match alone, success is {exact_match:.1%}")
    return {"exact_match": exact_match}
