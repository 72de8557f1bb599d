"""The records that every method passes around, and what a benchmark has to provide."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from skillforge.errors import UserError

if TYPE_CHECKING:
    from skillforge.skills import Skill


@dataclass(frozen=True)
class Task:
    id: str
    goal: str
    type: str | None = None


@dataclass
class Step:
    """What an environment answers to a reset or an action."""

    observation: str
    actions: list[str] = field(default_factory=list)  # the admissible ones, where the benchmark has them
    done: bool = False
    success: bool = False
    score: float = 0.0


class Env(Protocol):
    """One play of one task. It may also have a `close()`, which is called however the episode ends."""

    def reset(self) -> Step: ...

    def step(self, action: str) -> Step: ...


Expert = Callable[[Step], str]  # sees what a player sees, one step after another, and names the next action


class Benchmark:
    """Subclass this and write `tasks` and `start`. The rest is optional."""

    name = "custom"
    instructions = ""  # rules and tools, for the prompt
    max_turns = 10  # the default of --max-turns; the rollout enforces it
    train_split, valid_split, test_split = "train", "valid", "test"
    seed_skills: Path | None = None  # the default of --skills

    def __init__(self, data: Path | None = None) -> None:
        self.data = data

    def tasks(self, split: str) -> list[Task]:
        """The tasks of a split, always in the same order. An unknown split raises UserError."""
        raise NotImplementedError

    def start(self, task: Task) -> Env:
        raise NotImplementedError

    def step_all(self, envs: Sequence[Env], actions: Sequence[str]) -> list[Step | Exception]:
        """One action in each live episode. Override it to answer them in one batch."""
        steps: list[Step | Exception] = []
        for env, action in zip(envs, actions, strict=True):
            try:
                steps.append(env.step(action))
            except Exception as error:
                steps.append(error)
        return steps

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        """A scripted player for the warm-up to imitate."""
        raise UserError(f"{self.name} has no expert to imitate: use --from, or give the benchmark an `expert`")

    def practice(self, rng: random.Random) -> tuple[Task, list[Skill]] | None:
        """A warm-up task with skills of its own. None means: a training task, with skills from the library."""
        return None

    def begin_step(self, step: int) -> None:
        """Told of each training step, for worlds that change."""


@dataclass
class Turn:
    observation: str  # what the agent saw
    reply: str
    action: str | None  # None when the reply was malformed
    result: str = ""  # what it saw next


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

    def readable(self) -> dict[str, Any]:
        """Everything but the tokens, ready for JSON."""
        record = vars(self) | {"task": vars(self.task), "turns": [vars(turn) for turn in self.turns]}
        del record["rows"]
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Episode:
        turns = [Turn(**turn) for turn in record["turns"]]
        rows = [Row(**row) for row in record.get("rows", [])]
        return cls(**dict(record, task=Task(**record["task"]), turns=turns, rows=rows))
