"""Asking a teacher for skills: what it is shown, and how its reply is read.

Small models write poor JSON, so the teacher answers in a sentence, with a title and a condition if it can manage them.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from skillforge import chat
from skillforge.chat import Chat, Messages
from skillforge.episodes import Episode
from skillforge.errors import UserError
from skillforge.flags import Compute
from skillforge.prompts import shorten
from skillforge.rollout import Reply
from skillforge.skills import Skill, words

LABELS = {
    "title": "title",
    "rule": "principle",
    "principle": "principle",
    "when": "when_to_apply",
    "when to apply": "when_to_apply",
}
LABELLED = re.compile(rf"^[\W\d]*({'|'.join(LABELS)})[*_\"]*:[*_ ]*(.+)$", re.IGNORECASE)
MIN_WORDS, MAX_CHARACTERS = 3, 800  # of a usable principle
ASK = "Write one better rule for the agent, as one short sentence that says what to do."
FORM = "Answer as `Rule: ...`. You may add lines `Title: ...` and `When: ...`."
FIRST_WORDS = "Rule: The agent should"  # without them a small model just continues the list of failures


@dataclass(kw_only=True)
class TeacherFlags(Compute):
    teacher: str = "policy"
    """Who writes skills: policy, a local model, or an OpenAI-compatible URL (with its key in OPENAI_API_KEY)."""
    teacher_model: str | None = None
    """The model's name at that URL. Default: the only one that it serves."""
    teacher_tokens: int = 1024
    """Limit of a teacher's reply."""
    teacher_temperature: float = 0.7
    """Of the teacher's sampling."""


def connect(flags: TeacherFlags) -> Chat:
    if flags.teacher == "policy":
        raise UserError("there is no policy here to teach: give --teacher (a URL or a model), or --max-mutations 0")
    return chat.connect("teacher", flags.teacher, flags.teacher_model, flags)


def describe_episode(episode: Episode) -> str:
    """Goal, every action, the outcome and the last observations. Whatever is shortened says so."""
    actions = "; ".join(shorten(turn.action or "(no action)", 200) for turn in episode.turns)
    last = " / ".join(shorten(turn.result, 400) for turn in episode.turns[-2:])
    outcome = "Won with" if episode.success else "Failed with"
    return f"Task: {shorten(episode.task.goal, 1000)}\nActions: {shorten(actions, 3000)}\n{outcome}: {last}"


def mutation_request(environment: str, parent: Skill, fitness: float, failures: Sequence[str]) -> str:
    record = f"It won {parent.successes} of the {parent.uses} episodes that showed it (fitness {fitness:.2f})."
    skill = f'"{parent.title}": {parent.principle}' + (f" When: {parent.when_to_apply}" if parent.when_to_apply else "")
    lost = ["Some episodes that it lost:", *failures] if failures else []
    return "\n\n".join(
        [
            f"An agent plays {environment}.",
            *lost,
            f"Its rule is {skill}\n{record}",
            f"{ASK} {FORM} The rule to improve: {parent.principle}",
        ]
    )


def growth_request(environment: str, task_type: str | None, failures: Sequence[str]) -> str:
    opening = f"An agent plays {environment}, and often loses tasks of the type {task_type or 'general'}:"
    return "\n\n".join([opening, *failures, f"{ASK} {FORM}"])


def seed_request(environment: str, task_type: str | None, episodes: Sequence[Episode]) -> str:
    opening = f"An agent plays {environment}. Some of its tasks" + (f" of the type {task_type}:" if task_type else ":")
    lesson = "Find what decided these tasks, and would decide others like them."
    return "\n\n".join([opening, *map(describe_episode, episodes), f"{lesson} {ASK} {FORM}"])


def conversation(request: str) -> Messages:
    return [{"role": "user", "content": request}, {"role": "assistant", "content": FIRST_WORDS}]


def read_skill(reply: Reply) -> dict[str, str]:
    """The fields in a reply: JSON, labelled lines, or just a sentence. Raises ValueError with what is wrong."""
    text = reply.text.rpartition("</think>")[2].strip()
    if "<think>" in text:
        raise ValueError("it never left its reasoning")
    lines = text.splitlines()
    with suppress(ValueError, RecursionError):
        record: dict[str, Any] = json.loads(text[text.index("{") : text.rindex("}") + 1])
        lines = [
            f"{key.replace('_', ' ')}: {' '.join(value.split())}"
            for key, value in record.items()
            if isinstance(value, str)
        ]
        lines = [line for line in lines if LABELLED.match(line)]
    matches = [match for line in reversed(lines) if (match := LABELLED.match(line))]
    fields = {LABELS[match[1].lower()]: match[2] for match in matches}
    prose = [line for line in lines if words(line) and not LABELLED.match(line) and not line.rstrip("* ").endswith(":")]
    fields.setdefault("principle", prose[0] if prose else "")
    if not reply.finished and text.endswith(fields["principle"]):  # cut off: keep its whole sentences
        fields["principle"] = fields["principle"][: fields["principle"].rfind(".") + 1]
    fields = {name: value.strip(' \t"`*-') for name, value in fields.items()}
    principle = fields["principle"]
    if len(words(principle)) < MIN_WORDS or principle.startswith(("{", "[", "<")):
        raise ValueError("it holds no rule")
    if max(map(len, fields.values())) > MAX_CHARACTERS:
        raise ValueError(f"it is over {MAX_CHARACTERS} characters")
    if " ".join(words(principle)) in " ".join(words(f"{ASK} {FORM} {FIRST_WORDS}")) or principle.startswith(
        ("Task:", "Actions:", "Won with:", "Failed with:")
    ):
        raise ValueError("it repeats the request")
    return {name: value for name, value in fields.items() if words(value)}
