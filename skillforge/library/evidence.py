"""What the teacher can be shown of training: recent failures, and wins of the same tasks beside them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from skillforge.episodes import Episode
from skillforge.scores import scored
from skillforge.text import shorten

CASES_KEPT = 64

# One lost task, in a form that a checkpoint can hold. Its keys: the task's `goal` and `type`; of one loss its `skills`,
# its text as a `failure` and its last `action`; the `win` beside it, if any; and the group's `choices` and `attempts`.
Case = dict[str, Any]


@dataclass
class Evidence:
    """Only training episodes are ever added."""

    of_skill: dict[str, list[str]] = field(default_factory=dict)  # id -> its latest failures, as text
    of_type: dict[str, list[str]] = field(default_factory=dict)
    outcomes: dict[str, list[float]] = field(default_factory=dict)  # task type -> results since the last cycle
    cases: list[Case] = field(default_factory=list)  # oldest first
    instructions: str = ""  # the benchmark's

    def add(self, episodes: Iterable[Episode], keep: int) -> None:
        by_task = defaultdict(list)
        for episode in scored(list(episodes)):
            by_task[episode.task].append(episode)
            task_type = episode.task.type or ""
            self.outcomes.setdefault(task_type, []).append(episode.outcome)
            if episode.outcome < 1:
                failure = describe_episode(episode)
                _remember(self.of_type.setdefault(task_type, []), failure, keep)
                for skill_id in episode.skill_ids:
                    _remember(self.of_skill.setdefault(skill_id, []), failure, keep)
        for group in by_task.values():
            if any(episode.outcome < 1 for episode in group):
                _remember(self.cases, _as_case(group), CASES_KEPT)


def _remember(latest: list[Any], entry: Any, keep: int) -> None:
    """`latest` stays the last `keep` distinct entries."""
    if entry in latest:
        latest.remove(entry)
    latest.append(entry)
    while len(latest) > keep:
        del latest[0]


def _actions(episode: Episode) -> list[str]:
    return [shorten(turn.action or "(no action)", 200) for turn in episode.turns]


def _course(episode: Episode) -> str:
    last = " / ".join(shorten(turn.result, 400) for turn in episode.turns[-2:])
    verdict = "Won" if episode.success else "Failed"
    if episode.graded:
        verdict = f"Scored {episode.score:.2f} of 1"
    feedback = f"\nFeedback: {shorten(episode.feedback, 1000)}" if episode.feedback else ""
    return f"Actions: {shorten('; '.join(_actions(episode)), 3000)}\n{verdict} with: {last}{feedback}"


def describe_episode(episode: Episode) -> str:
    """Goal, first observation, every action, the outcome and the last observations. Whatever is shortened says so."""
    start = " ".join(episode.turns[0].observation.split()) if episode.turns else ""
    return f"Task: {shorten(episode.task.goal, 1000)}\nStart: {shorten(start, 600)}\n{_course(episode)}"


def _choices(group: Sequence[Episode]) -> dict[str, float]:
    """Where episodes that had done the same went on differently: how much more often each next action then won.

    Counting all the actions of wins would credit those that only follow from winning. Numbers are left out, so that
    choices add up over tasks.
    """
    forks = defaultdict(list)  # the actions so far -> each episode's next action and its outcome
    for episode in group:
        actions = _actions(episode)
        for number, action in enumerate(actions):
            forks[tuple(actions[:number])].append((re.sub(r"\s+\d+\b", "", action), episode.outcome))
    gains: dict[str, float] = defaultdict(float)
    for branches in forks.values():
        if len({action for action, _ in branches}) > 1:
            mean = fmean(success for _, success in branches)
            for action, success in branches:
                gains[action] += success - mean
    return dict(gains)


def _as_case(group: Sequence[Episode]) -> Case:
    """Its loss is the worst one that saw the most skills, and its win the best one that took the fewest turns."""
    loss = min(group, key=lambda episode: (episode.outcome, -len(episode.skill_ids)))
    win = max(group, key=lambda episode: (episode.outcome, -len(episode.turns)))
    return {
        "goal": shorten(loss.task.goal, 1000),
        "type": loss.task.type,
        "skills": loss.skill_ids,
        "failure": describe_episode(loss),
        "action": "".join(_actions(loss)[-1:]),
        "win": _course(win) if win.outcome > loss.outcome else "",
        "choices": _choices(group),
        "attempts": [[_actions(episode), episode.outcome] for episode in group],
    }
