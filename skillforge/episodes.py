"""The records that every method passes around."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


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


@dataclass
class Turn:
    observation: str  # what the agent saw
    reply: str
    action: str | None  # None when the reply was malformed
    result: str = ""  # what it saw next
    finished: bool = True  # False when the token limit cut the reply off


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

    @property
    def outcome(self) -> float:
        """What it counts for, from 0 to 1: in advantages, fitness, lift, contests and comparisons."""
        return self.score if self.graded else self.success

    def readable(self) -> dict[str, Any]:
        """Everything but the tokens, ready for JSON."""
        record = vars(self) | {"task": vars(self.task), "turns": [vars(turn) for turn in self.turns]}
        del record["rows"]
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Episode:
        episode = cls(**record)
        episode.task = Task(**record["task"])
        episode.turns = [Turn(**turn) for turn in record["turns"]]
        episode.rows = [Row(**row) for row in record.get("rows", [])]
        return episode
