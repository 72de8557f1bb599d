"""How far a success rate, or a difference between two, can be trusted. Tasks of one family count as one trial."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean, variance
from typing import Any

from skillforge.episodes import Episode
from skillforge.errors import UserError
from skillforge.scores import figures, scored


def in_parts(episodes: list[Episode], parts: int) -> list[list[Episode]]:
    """An evaluation's episodes, a list for each sampling seed or order."""
    size = len(episodes) // parts
    return [episodes[start : start + size] for start in range(0, len(episodes), size)]


def with_interval(episodes: Sequence[Episode], repeats: int = 1) -> dict[str, Any]:
    """The figures, and Wilson's 95% interval of the success rate. Repeats of a task tend to agree, so count as one."""
    from scipy.stats import binomtest

    result = figures(episodes)
    families = [episode.task.family for episode in scored(episodes)]
    trials = max(families.count(None) // repeats + len(set(families) - {None}), 1)
    interval = binomtest(round(result["success"] * trials), trials).proportion_ci(method="wilson")
    return result | {"interval": [float(interval.low), float(interval.high)]}


@dataclass
class Difference:
    """With its 95% interval. In success, from -1 to 1, or in a graded score's own units."""

    mean: float
    low: float
    high: float
    reward: str = "success"

    def __str__(self) -> str:
        verdict = "within noise"
        if self.low > 0:
            verdict = "better"
        elif self.high < 0:
            verdict = "worse"
        if self.reward == "score":
            return f"score {self.mean:+.3f} [{self.low:+.3f}, {self.high:+.3f}] {verdict}"
        return f"{100 * self.mean:+5.1f} [{100 * self.low:+.1f}, {100 * self.high:+.1f}] {verdict}"


def shared_reward(results: Sequence[dict[str, Any]]) -> str:
    """What evaluations are compared in: the graded score if each results.json says that it counts, else success."""
    return "score" if all(result.get("reward") == "score" for result in results) else "success"


def _gains(before: Sequence[Episode], after: Sequence[Episode], reward: str) -> dict[str, float]:
    """For each task, or family of tasks, that both scored: how much better `after` did on it."""
    outcomes_before = defaultdict(list)  # a task may have been played under several sampling seeds
    for episode in scored(before):
        outcomes_before[episode.task.id].append(getattr(episode, reward))
    gains = defaultdict(list)
    for episode in scored(after):
        task = episode.task
        if task.id in outcomes_before:
            gains[task.family or task.id].append(getattr(episode, reward) - fmean(outcomes_before[task.id]))
    return {name: fmean(values) for name, values in gains.items()}


def paired(
    before: Sequence[Sequence[Episode]],
    after: Sequence[Sequence[Episode]],
    reward: str = "success",
    same_seeds: bool = True,
) -> Difference:
    """Two agents' episodes, a list for each seed. Other seeds and other tasks would both give another difference,
    so the variances of the seeds' means and of the tasks' means are added, with Welch's degrees of freedom.

    `reward` is success or score. Without the same seeds, each seed is set against all those of the other agent.
    """
    from scipy import stats

    all_before = list(chain(*before))
    all_after = list(chain(*after))
    if same_seeds:
        sides = [[_gains(old, new, reward) for old, new in zip(before, after, strict=True)]]
    else:
        sides = [[_gains(all_before, new, reward) for new in after], [_gains(old, all_after, reward) for old in before]]
    tasks = [task for task in sides[0][0] if all(task in gains for gains in chain(*sides))]
    if not tasks:
        raise UserError("the two evaluations scored no task in common: compare them on the same benchmark and split")
    task_means = [fmean(gains[task] for gains in sides[0]) for task in tasks]
    seed_means = [[fmean(gains[task] for task in tasks) for gains in side] for side in sides]

    parts = []  # of the variance, each with its degrees of freedom
    for means in (task_means, *seed_means):
        if len(means) > 1:
            parts.append((variance(means) / len(means), len(means) - 1))
    outcomes = [float(getattr(episode, reward)) for episode in scored(all_before + all_after)]
    span = max(outcomes) - min(outcomes) or 1.0  # a score may have any scale
    parts.append((span**2 / len(tasks) ** 2, len(tasks)))  # a few tasks that all agree prove little
    total = sum(part for part, _ in parts)
    degrees_of_freedom = total**2 / sum(part**2 / degrees for part, degrees in parts)
    margin = float(stats.t.ppf(0.975, degrees_of_freedom)) * total**0.5
    mean = fmean(task_means)
    bound = math.inf if reward == "score" else 1.0
    return Difference(mean, max(-bound, mean - margin), min(bound, mean + margin), reward)
