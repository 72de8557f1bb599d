"""The records that every method passes around."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


class UserError(ValueError):
    """Something that the user can fix. The message is one line: the cause, then the remedy."""


class Unavailable(UserError):
    """This machine lacks something that another may have. A recipe's plan lists that, and goes on."""


@dataclass(frozen=True)
class Task:
    id: str
    goal: str
    type: str | None = None
    family: str | None = field(default=None, compare=False)  # rewordings of one problem share it: one trial in all


@dataclass
class Step:
    """What an environment answers to a reset or an action."""

    observation: str
    actions: list[str] = field(default_factory=list)  # the admissible ones, where the benchmark has them
    done: bool = False
    success: bool = False
    score: float = 0.0  # of the episode so far, and not of this step alone
    feedback: str = ""  # why it went as it did. The teacher is told, and the agent never
    reward: float = 0.0  # for this turn alone. It is added to the episode's reward in training, and to no score
    metrics: dict[str, float] = field(default_factory=dict)  # your own. The last value of each is averaged and logged


@dataclass
class Outcome:
    """What your own agent returns to `skillforge.measure` and `skillforge.evolve`."""

    score: float  # a bool, or from 0 to 1
    trace: str | list[dict[str, Any]] = ""  # what it did, as text or chat messages. The teacher reads it
    feedback: str = ""  # why it went as it did


@dataclass
class Turn:
    observation: str  # what the agent saw
    reply: str
    action: str | None  # None when the reply was malformed
    result: str = ""  # what it saw next
    finished: bool = True  # False when the token limit cut the reply off
    reward: float = 0.0  # what the environment gave for it


@dataclass
class Row:
    """One token sequence to train on. Every list but `ids` has one entry per sampled token."""

    ids: list[int]
    sampled: list[int] = field(default_factory=list)  # positions in `ids`
    logprobs: list[float] = field(default_factory=list)  # the sampler's
    turns: list[int] = field(default_factory=list)  # the turn that each token belongs to
    advantages: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)  # each token's share of the whole batch's loss


@dataclass
class Episode:
    task: Task
    skill_ids: list[str] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    success: bool = False
    score: float = 0.0
    cuts: int = 0  # prompts that had to be shortened
    error: str | None = None  # the environment or the API failed: neither a win nor a loss
    withheld_ids: list[str] = field(default_factory=list)  # retrieved but not shown, to measure their lift
    dropped_ids: list[str] = field(default_factory=list)  # retrieved but not shown, since they did not fit the prompt
    feedback: str = ""
    traceback: str = ""  # of the error
    graded: bool = False  # played under --reward score
    metrics: dict[str, float] = field(default_factory=dict)  # the environment's own
    last_offer: list[str] = field(default_factory=list)  # the admissible actions of its last turn
    seen: list[Step] = field(default_factory=list, compare=False)  # before each turn, to build other prompts from

    @property
    def outcome(self) -> float:
        """What it counts for, from 0 to 1: in advantages, fitness, lift, contests and comparisons."""
        return self.score if self.graded else self.success

    def readable(self) -> dict[str, Any]:
        """Everything but the tokens and the steps that were seen, ready for JSON."""
        record = vars(self) | {"task": vars(self.task), "turns": [vars(turn) for turn in self.turns]}
        del record["rows"], record["seen"]
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Episode:
        episode = cls(**record)
        episode.task = Task(**record["task"])
        episode.turns = [Turn(**turn) for turn in record["turns"]]
        episode.rows = [Row(**row) for row in record.get("rows", [])]
        return episode


# --- What a model is asked, and what it answers ---


@dataclass
class Reply:
    text: str
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = True  # False when the token limit cut it off
    usage: tuple[int, int] = (0, 0)  # tokens of the prompt and of the reply; an API may not say
    prompt: list[int] = field(default_factory=list)  # from a local chat, for training on the reply
    learnt: bool = True  # False for an expert's slip
    message: dict[str, Any] = field(default_factory=dict)  # as an API gave it, with its reasoning and tool calls


Messages = list[dict[str, Any]]
# (conversations, a seed for each, reply limit, temperature) -> for each, its reply or why there is none
# A conversation may end with the assistant's first words. A local model goes on from them. An API is not sent them.
Chat = Callable[[Sequence[Messages], Sequence[int], int, float], Sequence[Reply | Exception]]


def still_thinking(reply: str) -> bool:
    return reply.rfind("<think>") > reply.rfind("</think>")


def after_thinking(reply: str) -> str:
    """What follows the reasoning: nothing, if the reply never left it."""
    return "" if still_thinking(reply) else reply.rpartition("</think>")[2].strip()


def final_answer(reply: Reply) -> str:
    """Nothing if the reply was cut off: all of it may be reasoning, whose opening tag was in the prompt."""
    return after_thinking(reply.text) if reply.finished else ""
