"""How far a success rate, or a difference between two, can be trusted. Tasks of one family count as one trial."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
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
    """In success, from -1 to 1, with its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        verdict = "within noise"
        if self.low > 0:
            verdict = "better"
        elif self.high < 0:
            verdict = "worse"
        return f"{100 * self.mean:+5.1f} [{100 * self.low:+.1f}, {100 * self.high:+.1f}] {verdict}"


def _gains(before: Sequence[Episode], after: Sequence[Episode]) -> dict[str, float]:
    """For each task, or family of tasks, that both scored: how much more often `after` won it."""
    outcomes_before = defaultdict(list)  # a task may have been played under several sampling seeds
    for episode in scored(before):
        outcomes_before[episode.task.id].append(episode.outcome)
    gains = defaultdict(list)
    for episode in scored(after):
        task = episode.task
        if task.id in outcomes_before:
            gains[task.family or task.id].append(episode.outcome - fmean(outcomes_before[task.id]))
    return {name: fmean(values) for name, values in gains.items()}


def paired(before: Sequence[Sequence[Episode]], after: Sequence[Sequence[Episode]]) -> Difference:
    """Two agents' episodes, a list for each seed. Other seeds and other tasks would both give another difference,
    so the variances of the seeds' means and of the tasks' means are added, with Welch's degrees of freedom.
    """
    from scipy import stats

    by_seed = [_gains(old, new) for old, new in zip(before, after, strict=True)]
    tasks = [task for task in by_seed[0] if all(task in gains for gains in by_seed)]
    if not tasks:
        raise UserError("the two evaluations scored no task in common: compare them on the same benchmark and split")
    task_means = [fmean(gains[task] for gains in by_seed) for task in tasks]
    seed_means = [fmean(gains[task] for task in tasks) for gains in by_seed]

    parts = []  # of the variance, each with its degrees of freedom
    for means in (task_means, seed_means):
        if len(means) > 1:
            parts.append((variance(means) / len(means), len(means) - 1))
    parts.append((1 / len(tasks) ** 2, len(tasks)))  # a few tasks that all agree prove little
    total = sum(part for part, _ in parts)
    degrees_of_freedom = total**2 / sum(part**2 / degrees for part, degrees in parts)
    margin = float(stats.t.ppf(0.975, degrees_of_freedom)) * total**0.5
    mean = fmean(task_means)
    return Difference(mean, max(-1.0, mean - margin), min(1.0, mean + margin))
