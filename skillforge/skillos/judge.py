"""Asking a model a question whose answer is yes or no."""

import re
from collections.abc import Sequence

from skillforge import chat, ranks
from skillforge.chat import ask_all
from skillforge.episodes import Chat, after_thinking
from skillforge.skillos.curation import final_answer
from skillforge.stream_flags import JudgeFlags

VERDICT = re.compile(r"\W*(?:(?:verdict|answer)\W+)?(yes|correct|no|not|incorrect)\b", re.IGNORECASE)
# What shows that a first word was no verdict, as in "Correct answer: ..."
NO_VERDICT = re.compile(r"\s*[?/]|\s+(?:or|answer)\b|\W*:\W*(?:no|false)\b", re.IGNORECASE)


def connect(flags: JudgeFlags) -> Chat | None:
    return chat.connect("judge", flags.judge, flags.judge_model, flags) if flags.judge else None


def verdict(reply: str) -> bool | None:
    """By the first word alone: "incorrect" and "not correct" both contain "correct". None if it is neither."""
    match = VERDICT.match(after_thinking(reply))
    if not match:
        return None
    if match[1].lower() not in ("yes", "correct"):
        return False
    return None if NO_VERDICT.match(match.string, match.end()) else True


def ask(judge: Chat, questions: Sequence[str], flags: JudgeFlags) -> list[bool | None]:
    """Greedy, so each distinct question is asked once. A failed call ends the run.

    A reply that was cut off is no verdict: a "Yes" at its start may be the first word of its reasoning.
    """
    distinct = list(dict.fromkeys(questions))
    requests = [f"{question}\nBegin your reply with yes or no." for question in distinct]
    replies = ask_all(judge, "judge", requests, [flags.seed] * len(requests), flags.judge_tokens, 0.0)
    verdicts = dict(zip(distinct, (verdict(final_answer(reply)) for reply in replies), strict=True))
    return [verdicts[question] for question in questions]


def warn_of_missing(verdicts: Sequence[bool | None]) -> None:
    if None in verdicts:
        count = f"{verdicts.count(None)} of {len(verdicts)}"
        ranks.say(f"warning: {count} verdicts were neither yes nor no, or were cut off at --judge-tokens: not used")
