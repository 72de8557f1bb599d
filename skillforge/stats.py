"""Episodes as figures with their intervals, and seeded draws. An episode that ended in an error is not counted."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import fmean, variance
from typing import Any, TypeVar

from skillforge.episodes import Episode, UserError


def scored(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.error is None]


def into_groups(episodes: Sequence[Episode], size: int) -> list[list[Episode]]:
    """An episode that ended in an error has no reward, and leaves its group."""
    groups = [scored(episodes[start : start + size]) for start in range(0, len(episodes), size)]
    return [group for group in groups if group]


def by_type(episodes: Sequence[Episode]) -> dict[str | None, list[Episode]]:
    groups = defaultdict(list)
    for episode in scored(episodes):
        groups[episode.task.type].append(episode)
    return dict(groups)


def success_rate(episodes: Sequence[Episode]) -> float:
    return fmean(episode.success for episode in scored(episodes))


def mean_outcome(episodes: Sequence[Episode]) -> float:
    """The success rate, or under --reward score the mean score."""
    return fmean(episode.outcome for episode in scored(episodes))


def wins_and_failures(episodes: Sequence[Episode]) -> tuple[list[Episode], list[Episode]]:
    """Under partial credit, a failure is an episode at or below the mean."""
    mean = mean_outcome(episodes)
    wins: list[Episode] = []
    failures: list[Episode] = []
    for episode in episodes:
        (wins if episode.outcome > mean or episode.outcome == 1 else failures).append(episode)
    return wins, failures


def above_the_mean(comparisons: Iterable[list[tuple[str, float]]]) -> dict[str, float]:
    """Each action's worth beyond the mean of its comparison, summed. One that holds a single action says nothing."""
    gains: dict[str, float] = defaultdict(float)
    for tries in comparisons:
        if len({action for action, _ in tries}) > 1:
            mean = fmean(worth for _, worth in tries)
            for action, worth in tries:
                gains[action] += worth - mean
    return dict(gains)


def cut_replies(episodes: Sequence[Episode]) -> float:
    return fmean([not turn.finished for episode in episodes for turn in episode.turns] or [0])


def figures(episodes: Sequence[Episode]) -> dict[str, Any]:
    counted = scored(episodes)
    turns = [turn for episode in counted for turn in episode.turns]
    own = defaultdict(list)  # the environment's metrics, each over the episodes that have it
    for episode in counted:
        for name, value in episode.metrics.items():
            own[f"env_{name}"].append(value)
    return {name: fmean(values) for name, values in own.items()} | {
        "n": len(counted),
        "success": success_rate(counted),
        "score": fmean(episode.score for episode in counted),
        "turns": len(turns) / len(counted),
        "malformed": sum(turn.action is None for turn in turns) / max(len(turns), 1),
        "cut_replies": cut_replies(counted),
        "cut_prompts": sum(episode.cuts for episode in counted),
        "errors": len(episodes) - len(counted),
    }


# --- How far a figure can be trusted. Tasks of one family count as one trial ---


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


def _gains(
    before: Sequence[Episode], after: Sequence[Episode], reward: str, families: dict[str, str]
) -> dict[str, float]:
    """For each task, or family of tasks, that both scored: how much better `after` did on it."""
    outcomes_before = defaultdict(list)  # a task may have been played under several sampling seeds
    for episode in scored(before):
        outcomes_before[episode.task.id].append(getattr(episode, reward))
    gains = defaultdict(list)
    for episode in scored(after):
        task = episode.task
        if task.id in outcomes_before:
            gains[families.get(task.id, task.id)].append(getattr(episode, reward) - fmean(outcomes_before[task.id]))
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
    # From all seeds, since a stored episode may name none.
    families = {episode.task.id: episode.task.family for episode in all_after if episode.task.family}
    gains_of = partial(_gains, reward=reward, families=families)
    if same_seeds:
        sides = [[gains_of(old, new) for old, new in zip(before, after, strict=True)]]
    else:
        sides = [[gains_of(all_before, new) for new in after], [gains_of(old, all_after) for old in before]]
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


# --- All randomness comes from --seed and a purpose, so a resumed run has no random state to restore ---


T = TypeVar("T")


def derive_seed(*names: object) -> int:
    return random.Random(repr(names)).getrandbits(62)


def draw_tasks(tasks: Sequence[T], start: int, count: int, seed: int) -> list[T]:
    """Places `start` to `start + count` of an endless order: every task once, then again, shuffled anew each time."""
    if not tasks:
        raise UserError("the training split has no tasks: check --data")
    epoch, offset = divmod(start, len(tasks))
    order: list[T] = []
    while len(order) < offset + count:
        order += random.Random(derive_seed(seed, epoch)).sample(tasks, len(tasks))
        epoch += 1
    return order[offset : offset + count]
