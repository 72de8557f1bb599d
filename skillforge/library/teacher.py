"""Asking a teacher for skills, and reading its replies.

Small models write poor JSON, so the teacher answers in a sentence, with a title and a condition if it can manage them.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from skillforge.flags import TeacherFlags
from skillforge.replies import Chat, Messages, Reply, after_thinking, still_thinking
from skillforge.text import words

LABELS = {
    "title": "title",
    "rule": "principle",
    "principle": "principle",
    "when": "when_to_apply",
    "when to apply": "when_to_apply",
}
LABELLED = re.compile(rf"^[\W\d]*({'|'.join(LABELS)})[*_\"]*:[*_ ]*(.+)$", re.IGNORECASE)
MIN_WORDS = 3  # of a usable principle
MAX_CHARACTERS = 800
ASK = "Write one better rule for the agent, as one short sentence that says what to do."
FORM = "Answer as `Rule: ...`. You may add lines `Title: ...` and `When: ...`."
FIRST_WORDS = "Rule: The agent should"  # without them a small model just continues the list of failures

Record = dict[str, Any]


@dataclass
class Request:
    text: str
    seed: int
    use: Callable[[Reply], Record]  # acts on the reply, and gives its `outcome`. A ValueError makes it unusable
    about: Record = field(default_factory=dict)  # for the log
    first_words: str = FIRST_WORDS
    error: Exception | None = None  # set if the call failed


def conversation(request: str, first_words: str = FIRST_WORDS) -> Messages:
    return [{"role": "user", "content": request}, {"role": "assistant", "content": first_words}]


def consult(chat: Chat, requests: Sequence[Request], flags: TeacherFlags) -> list[Record]:
    """Ask, and use each reply. Returns what came of each request: a failed call or an unusable reply is only noted."""
    if not requests:
        return []
    conversations = [conversation(request.text, request.first_words) for request in requests]
    seeds = [request.seed for request in requests]
    replies = chat(conversations, seeds, flags.teacher_tokens, flags.teacher_temperature)
    exchanges = []
    for request, reply in zip(requests, replies, strict=True):
        if isinstance(reply, Exception):
            request.error = reply
        exchanges.append({"request": request.text} | request.about | outcome_of(reply, request.use))
    return exchanges


def outcome_of(reply: Reply | Exception, use: Callable[[Reply], Record]) -> Record:
    if isinstance(reply, Exception):
        return {"outcome": "failed", "cause": str(reply)}
    try:
        return {"reply": reply.text} | use(reply)
    except ValueError as error:
        return {"reply": reply.text, "outcome": "unusable", "cause": str(error)}


def answer_in(reply: Reply) -> str:
    if still_thinking(reply.text):
        raise ValueError("it never left its reasoning")
    return after_thinking(reply.text)


def _lines_of(text: str) -> list[str]:
    """A JSON object in the text is read as labelled lines."""
    try:
        record = json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):
        return text.splitlines()
    texts = {key: value for key, value in record.items() if isinstance(value, str)}
    lines = [f"{key.replace('_', ' ')}: {' '.join(value.split())}" for key, value in texts.items()]
    return [line for line in lines if LABELLED.match(line)]


def read_skill(reply: Reply) -> dict[str, str]:
    """The fields in a reply: JSON, labelled lines, or just a sentence. Raises ValueError with what is wrong."""
    text = answer_in(reply)
    fields: dict[str, str] = {}
    prose = []
    for line in _lines_of(text):
        labelled = LABELLED.match(line)
        if labelled:
            fields.setdefault(LABELS[labelled[1].lower()], labelled[2])
        elif words(line) and not line.rstrip("* ").endswith(":"):
            prose.append(line)
    fields.setdefault("principle", prose[0] if prose else "")
    if not reply.finished and text.endswith(fields["principle"]):  # cut off: keep its whole sentences
        fields["principle"] = fields["principle"][: fields["principle"].rfind(".") + 1]
    fields = {name: value.strip(' \t"`*-') for name, value in fields.items()}

    principle = fields["principle"]
    if len(words(principle)) < MIN_WORDS or principle.startswith(("{", "[", "<")):
        raise ValueError("it holds no rule")
    if max(map(len, fields.values())) > MAX_CHARACTERS:
        raise ValueError(f"it is over {MAX_CHARACTERS} characters")
    our_words = " ".join(words(f"{ASK} {FORM} {FIRST_WORDS}"))
    quotes_an_episode = principle.startswith(("Task:", "Actions:", "Won with:", "Failed with:"))
    if quotes_an_episode or " ".join(words(principle)) in our_words:
        raise ValueError("it repeats the request")
    return {name: value for name, value in fields.items() if words(value)}
