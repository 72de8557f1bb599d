"""A judge is a model that is asked questions whose answer is yes or no. SkillOS, SESA and free answers use one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from skillforge import ranks
from skillforge.api import Keeper, Meter, Role
from skillforge.chat import ask_all, connect
from skillforge.config import AtLeastOne, ModelFlags
from skillforge.episodes import Chat, after_thinking, final_answer

VERDICT = re.compile(r"\W*(?:(?:verdict|answer)\W+)?(yes|correct|no|not|incorrect)\b", re.IGNORECASE)
# What shows that a first word was no verdict, as in "Correct answer: ..."
NO_VERDICT = re.compile(r"\s*[?/]|\s+(?:or|answer)\b|\W*:\W*(?:no|false)\b", re.IGNORECASE)


@dataclass(kw_only=True)
class JudgeFlags:
    """The model that judges. Each script says what it is asked."""

    judge: str | None = None
    """Who judges: a local model, or an OpenAI-compatible URL."""
    judge_model: str | None = None
    """When --judge is a URL, the model's name there. Default: the only one that it serves."""
    judge_key_variable: str | None = None
    """When --judge is a URL, the environment variable that holds its key. Default: the agent's, on its server."""
    judge_tokens: AtLeastOne = 1024
    """The judge's reply is cut off after this many tokens."""


@dataclass
class Judge:
    chat: Chat
    max_tokens: int = 1024
    seed: int = 0

    def ask(self, questions: Sequence[str]) -> list[bool | None]:
        """Greedy, so each distinct question is asked once. A failed call ends the run.

        A reply that was cut off is no verdict: a "Yes" at its start may be the first word of its reasoning.
        """
        distinct = list(dict.fromkeys(questions))
        requests = [f"{question}\nBegin your reply with yes or no." for question in distinct]
        replies = ask_all(self.chat, "judge", requests, [self.seed] * len(requests), self.max_tokens, 0.0)
        verdicts = dict(zip(distinct, (verdict(final_answer(reply)) for reply in replies), strict=True))
        return [verdicts[question] for question in questions]

    def ask_on_all_ranks(self, questions: list[str]) -> list[bool | None]:
        """Each rank asks its share, and all get every verdict."""
        verdicts = ranks.spread(self.ask, questions)
        warn_of_missing(verdicts)
        return verdicts


def connect_judge(
    flags: JudgeFlags, model_flags: ModelFlags, keeper: Keeper | None = None, meter: Meter | None = None
) -> Judge | None:
    if not flags.judge:
        return None
    role = Role("judge", flags.judge, flags.judge_model, flags.judge_tokens, 0.0, flags.judge_key_variable)
    return Judge(connect(role, model_flags, keeper=keeper, meter=meter), flags.judge_tokens, model_flags.seed)


def verdict(reply: str) -> bool | None:
    """By the first word alone: "incorrect" and "not correct" both contain "correct". None if it is neither."""
    match = VERDICT.match(after_thinking(reply))
    if not match:
        return None
    if match[1].lower() not in ("yes", "correct"):
        return False
    return None if NO_VERDICT.match(match.string, match.end()) else True


def warn_of_missing(verdicts: Sequence[bool | None]) -> None:
    if None in verdicts:
        count = f"{verdicts.count(None)} of {len(verdicts)}"
        ranks.say(f"warning: {count} verdicts were neither yes nor no, or were cut off at --judge-tokens: not used")
