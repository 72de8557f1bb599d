"""What a benchmark has to provide."""

import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from skillforge.episodes import Episode, Step, Task, UserError, after_thinking
from skillforge.skills import Skill
from skillforge.tools import read_action

Expert = Callable[[Step], str]  # sees what a player sees, one step after another, and names the next action
Attempt = tuple[list[str], float]  # an episode's actions, and its outcome


class Slip(str):
    """An expert's deliberate mistake. It is played and stays in the transcript, but is not imitated."""


class Env(Protocol):
    """One play of one task. It may also have a `close()`, which is called however the episode ends."""

    def reset(self) -> Step: ...

    def step(self, action: str) -> Step: ...


def as_examples(episode: Episode) -> list[Skill]:
    """Its actions as they are, titled with its task. None if it never acted."""
    actions = "; ".join(" ".join(turn.action.split()) for turn in episode.turns if turn.action)
    return [Skill("example", episode.task.goal, actions)] if actions else []


class Benchmark:
    """Subclass this and write `tasks` and `start`. The rest is optional."""

    name = "custom"
    instructions = ""  # rules and tools, for the prompt
    prompt_template = ""  # the default of --prompt, if WORDING in config.py does not suit
    tools: Sequence[Mapping[str, Any]] = ()  # functions as OpenAI declares them. An action is then a call, as JSON
    thread_safe = True  # False if its episodes must never be stepped side by side
    max_turns = 10  # the default of --max-turns; the rollout enforces it
    train_split = "train"
    valid_split = "valid"
    test_split = "test"
    seed_skills: Path | None = None  # the default of --skills
    score_name = "score"  # what Step.score is called in tables
    shows_reward = False  # True if the last observation gives the score away, so that a self-judge must not see it
    takes_a_judge = False  # True if it has a use for `use_judge`
    settings: Mapping[str, Any] = MappingProxyType({})  # the choices that a result depends on, for results.json

    def __init__(self, data: Path | None = None) -> None:
        self.data = data

    @property
    def calls_tools(self) -> bool:
        """A `tools` of another shape is the benchmark's own business."""
        return isinstance(self.tools, list | tuple) and any(isinstance(tool, Mapping) for tool in self.tools)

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
        if self.calls_tools:
            return "Act by calling your tools."
        if think:
            return "Reason inside <think> </think>, then give exactly one action inside <action> </action>."
        return "Reply with one action."

    def read_action(self, reply: str, finished: bool = True) -> str | None:
        """The last tagged action after the reasoning, or a bare single line that was not cut off. Else None."""
        answer = after_thinking(reply)
        if self.calls_tools:
            return read_action(answer, finished)
        if "</action>" in answer:
            _, opened, action = answer.rpartition("</action>")[0].rpartition("<action>")
            return action.strip() if opened and action.strip() else None
        is_bare_line = answer and "\n" not in answer and "<action>" not in answer
        return answer if finished and is_bare_line else None

    def write_action(self, action: str, think: bool) -> str:
        """The reply in which an expert gives this action."""
        return f"<action>{action}</action>" if think and not self.calls_tools else action

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        """A scripted player for the warm-up to imitate."""
        raise UserError(f"{self.name} has no expert to imitate: use --from, or give the benchmark an `expert`")

    def practice(self, rng: random.Random) -> tuple[Task, list[Skill] | None] | None:
        """A warm-up task, and its own skills or None for the library's. Without one, a training task is played."""
        return None

    def right_answer(self, task: Task) -> str | None:
        """The right answer of a training task, if there is one. `forge.py seed` makes examples of them."""
        return None

    def lessons(self, episode: Episode) -> list[Skill]:
        """What a reader of this episode could note down, for a small curator's warm-up to imitate."""
        return as_examples(episode) if episode.success else []

    def sum_up(self, tasks: Sequence[Sequence[Attempt]]) -> str:
        """A request to the teacher about what only many tasks together show. Each of `tasks` is a group with a loss."""
        return ""

    def use_judge(self, ask: Callable[[Sequence[str]], list[bool | None]]) -> None:
        """Under --judge, it is given a function that answers questions with yes, no or None."""

    def begin_step(self, step: int) -> None:
        """Told of each training step, for worlds that change."""


def _check_task(task: Task, split: str) -> None:
    """A value that JSON cannot hold would otherwise show only when the results are written."""
    values = [getattr(task, "id", None), getattr(task, "goal", None)]
    values += [value for value in (getattr(task, "type", None), getattr(task, "family", None)) if value is not None]
    if not all(isinstance(value, str | int | float | tuple) for value in values):
        raise UserError(f"the split {split!r} holds {task!r:.200}: give a skillforge.Task, with its fields as text")


def choose_tasks(benchmark: Benchmark, split: str, limit: int | None) -> list[Task]:
    """All tasks, or `limit` of them spread evenly: splits are often sorted by type."""
    tasks = benchmark.tasks(split)
    if not tasks:
        raise UserError(f"the split {split!r} has no tasks: check --data, or name another")
    for task in tasks:
        _check_task(task, split)
    count = min(limit or len(tasks), len(tasks))
    return [tasks[place * len(tasks) // count] for place in range(count)]
