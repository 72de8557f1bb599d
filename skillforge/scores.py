"""Play held-out tasks once each, and turn episodes into figures. Nothing here changes a library."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from skillforge import ranks
from skillforge.episodes import Benchmark, Episode, Task
from skillforge.errors import UserError
from skillforge.flags import Common
from skillforge.rollout import Job, Player, derive_seed, play
from skillforge.skills import Library


def choose_tasks(benchmark: Benchmark, split: str, limit: int | None) -> list[Task]:
    """All tasks, or `limit` of them spread evenly: splits are often sorted by type."""
    if not (tasks := benchmark.tasks(split)):
        raise UserError(f"the split {split!r} has no tasks: check --data, or name another")
    count = min(limit or len(tasks), len(tasks))
    return [tasks[place * len(tasks) // count] for place in range(count)]


def play_on_all_ranks(
    benchmark: Benchmark, jobs: list[Job], player: Player, flags: Common, label: str | None = None
) -> list[Episode]:
    shown = label if ranks.rank() == 0 else None
    episodes = ranks.spread(lambda share: play(benchmark, share, player, flags, flags.batch_size, shown), jobs)
    check_errors(episodes)
    return episodes


def check_errors(episodes: Sequence[Episode]) -> None:
    if errors := [episode.error for episode in episodes if episode.error]:
        if len(errors) == len(episodes):
            raise UserError(
                f"all {len(errors)} episodes ended in an error; mend it and use --resume. The first: {errors[0]}"
            )
        ranks.say(f"warning: {len(errors)} of {len(episodes)} episodes ended in an error, not counted: {errors[0]}")


def play_each_once(
    benchmark: Benchmark, tasks: list[Task], library: Library, player: Player, flags: Common, repeats: int = 1
) -> list[Episode]:
    """All tasks under --seed, then under each next seed. A task's repeats play side by side, to share their tokens."""
    jobs = [
        Job(task, library.retrieve(task, flags.top_k), derive_seed(flags.seed + repeat, "evaluate", task.id))
        for task in tasks
        for repeat in range(repeats)
    ]
    episodes = play_on_all_ranks(benchmark, jobs, player, flags, "evaluating")
    return [episode for repeat in range(repeats) for episode in episodes[repeat::repeats]]


def in_parts(episodes: list[Episode], parts: int) -> list[list[Episode]]:
    size = len(episodes) // parts
    return [episodes[start : start + size] for start in range(0, len(episodes), size)]


def by_type(episodes: Sequence[Episode]) -> dict[str | None, list[Episode]]:
    """Without the errors, which are neither wins nor losses."""
    groups = defaultdict(list)
    for episode in episodes:
        if episode.error is None:
            groups[episode.task.type].append(episode)
    return dict(groups)


def success_rate(episodes: Sequence[Episode]) -> float:
    return fmean(episode.success for episode in episodes if episode.error is None)


def figures(episodes: Sequence[Episode]) -> dict[str, Any]:
    scored = [episode for episode in episodes if episode.error is None]
    turns = [turn for episode in scored for turn in episode.turns]
    return {
        "n": len(scored),
        "success": success_rate(scored),
        "score": fmean(episode.score for episode in scored),
        "turns": len(turns) / len(scored),
        "malformed": sum(turn.action is None for turn in turns) / max(len(turns), 1),
        "cut_prompts": sum(episode.cuts for episode in scored),
        "errors": len(episodes) - len(scored),
    }


def with_interval(episodes: Sequence[Episode], repeats: int = 1) -> dict[str, Any]:
    """The figures, and Wilson's 95% interval of the success rate. Repeats of a task tend to agree, so count as one."""
    from scipy.stats import binomtest

    result = figures(episodes)
    trials = max(result["n"] // repeats, 1)
    interval = binomtest(round(result["success"] * trials), trials).proportion_ci(method="wilson")
    return result | {"interval": [float(interval.low), float(interval.high)]}


@dataclass
class Difference:
    """In success, from -1 to 1, with its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        verdict = "better" if self.low > 0 else "worse" if self.high < 0 else "within noise"
        return f"{100 * self.mean:+5.1f} [{100 * self.low:+.1f}, {100 * self.high:+.1f}] {verdict}"


def paired(before: Sequence[Sequence[Episode]], after: Sequence[Sequence[Episode]]) -> Difference:
    """Two agents' episodes, a list for each seed. Other seeds and other tasks would both give another difference,
    so the variances of the seeds' means and of the tasks' means are added, with Welch's degrees of freedom.
    """
    from scipy.stats import t

    by_seed = []
    for old, new in zip(before, after, strict=True):
        won = {x.task.id: x.success for x in old if x.error is None}
        by_seed.append({x.task.id: x.success - won[x.task.id] for x in new if x.error is None and x.task.id in won})
    tasks = [task for task in by_seed[0] if all(task in seed for seed in by_seed)]
    if not tasks:
        raise UserError("the two evaluations scored no task in common: compare them on the same benchmark and split")
    task_means = [fmean(seed[task] for seed in by_seed) for task in tasks]
    seed_means = [fmean(seed[task] for task in tasks) for seed in by_seed]
    parts = [(variance(means) / len(means), len(means) - 1) for means in (task_means, seed_means) if len(means) > 1]
    parts.append((1 / len(tasks) ** 2, len(tasks)))  # a few tasks that all agree prove little
    total = sum(part for part, _ in parts)
    margin = float(t.ppf(0.975, total**2 / sum(part**2 / freedom for part, freedom in parts))) * total**0.5
    mean = fmean(task_means)
    return Difference(mean, max(-1.0, mean - margin), min(1.0, mean + margin))
