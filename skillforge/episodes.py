"""The records that every method passes around, and what a benchmark has to provide."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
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


class Slip(str):
    """An expert's deliberate mistake. It is played and stays in the transcript, but is not imitated."""


def after_thinking(reply: str) -> str:
    """What follows the reasoning: nothing, if the reply never left it."""
    answer = reply.rpartition("</think>")[2].strip()
    return "" if "<think>" in answer else answer


class Benchmark:
    """Subclass this and write `tasks` and `start`. The rest is optional."""

    name = "custom"
    instructions = ""  # rules and tools, for the prompt
    max_turns = 10  # the default of --max-turns; the rollout enforces it
    train_split, valid_split, test_split = "train", "valid", "test"
    seed_skills: Path | None = None  # the default of --skills
    score_name = "score"  # what Step.score is called in tables
    shows_reward = False  # True if the last observation gives the score away, so that a self-judge must not see it
    settings: Mapping[str, Any] = MappingProxyType({})  # the choices that a result depends on, for results.json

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

    def reply_format(self, think: bool) -> str:
        """The prompt's line about how to reply. `read_action` and `write_action` go with it."""
        tagged = "Reason inside <think> </think>, then give exactly one action inside <action> </action>."
        return tagged if think else "Reply with one action."

    def read_action(self, reply: str, finished: bool = True) -> str | None:
        """The last tagged action after the reasoning, or a bare single line that was not cut off. Else None."""
        answer = after_thinking(reply)
        if "</action>" in answer:
            _, opened, action = answer.rpartition("</action>")[0].rpartition("<action>")
            return action.strip() or None if opened else None
        return answer if finished and answer and "\n" not in answer and "<action>" not in answer else None

    def write_action(self, action: str, think: bool) -> str:
        """The reply in which an expert gives this action."""
        return f"<action>{action}</action>" if think else action

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        """A scripted player for the warm-up to imitate."""
        raise UserError(f"{self.name} has no expert to imitate: use --from, or give the benchmark an `expert`")

    def practice(self, rng: random.Random) -> tuple[Task, list[Skill] | None] | None:
        """A warm-up task, and its own skills or None for the library's. Without one, a training task is played."""
        return None

    def lessons(self, episode: Episode) -> list[Skill]:
        """What a reader of this episode could note down, for a small curator's warm-up to imitate."""
        raise UserError(f"{self.name} has nothing for a curator to imitate: give the benchmark `lessons`")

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
    withheld_ids: list[str] = field(default_factory=list)  # retrieved but not shown, to measure their lift

    def readable(self) -> dict[str, Any]:
        """Everything but the tokens, ready for JSON."""
        record = vars(self) | {"task": vars(self.task), "turns": [vars(turn) for turn in self.turns]}
        del record["rows"]
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Episode:
        turns = [Turn(**turn) for turn in record["turns"]]
        rows = [Row(**row) for row in record.get("rows", [])]
        nested: dict[str, Any] = {"task": Task(**record["task"]), "turns": turns, "rows": rows}
        return cls(**record | nested)
