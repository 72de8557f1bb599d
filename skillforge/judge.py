"""Asking a model a question whose answer is yes or no."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from skillforge import chat
from skillforge.chat import Chat
from skillforge.episodes import after_thinking
from skillforge.flags import Compute

VERDICT = re.compile(r"\W*(?:(?:verdict|answer)\W+)?(yes|correct|no|not|incorrect)\b", re.IGNORECASE)
NO_VERDICT = re.compile(
    r"\s*[?/]|\s+(?:or|answer)\b|\W*:\W*(?:no|false)\b", re.IGNORECASE
)  # as in "Correct answer: ..."


@dataclass(kw_only=True)
class JudgeFlags(Compute):
    judge: str | None = None
    """A local model, or an OpenAI-compatible URL (with its key in OPENAI_API_KEY)."""
    judge_model: str | None = None
    """The model's name at that URL. Default: the only one that it serves."""
    judge_tokens: int = 1024
    """Limit of a judge's reply."""


def connect(flags: JudgeFlags) -> Chat | None:
    return chat.connect("judge", flags.judge, flags.judge_model, flags) if flags.judge else None


def verdict(reply: str) -> bool | None:
    """By the first word alone: "incorrect" and "not correct" both contain "correct". None if it is neither."""
    match = VERDICT.match(after_thinking(reply))
    if match and match[1].lower() in ("yes", "correct"):
        return None if NO_VERDICT.match(match.string, match.end()) else True
    return False if match else None


def ask(judge: Chat, questions: Sequence[str], flags: JudgeFlags) -> list[bool | None]:
    """Greedy, so each distinct question is asked once. A failed call ends the run."""
    distinct = list(dict.fromkeys(questions))
    requests = [f"{question}\nBegin your reply with yes or no." for question in distinct]
    replies = chat.ask_all(judge, "judge", requests, [flags.seed] * len(requests), flags.judge_tokens, 0.0)
    verdicts = {question: verdict(reply.text) for question, reply in zip(distinct, replies, strict=True)}
    return [verdicts[question] for question in questions]
