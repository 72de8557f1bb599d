"""Playing a batch of jobs, or a whole split, on all ranks. Nothing here changes a library."""

from collections.abc import Callable

from skillforge import ranks, scores
from skillforge.agent import troubles
from skillforge.agent.rollout import Job, Player, play
from skillforge.benchmark import Benchmark
from skillforge.episodes import Episode, Task
from skillforge.flags import Playing
from skillforge.library.store import Library
from skillforge.randomness import derive_seed


def play_on_all_ranks(
    benchmark: Benchmark, jobs: list[Job], player: Player, flags: Playing, label: str | None = None
) -> list[Episode]:
    shown = label if ranks.rank() == 0 else None
    episodes = ranks.spread(lambda share: play(benchmark, share, player, flags, flags.batch_size, shown), jobs)
    if any(episode.error or episode.dropped_ids for episode in episodes) or scores.cut_replies(episodes):
        troubles.report(episodes, getattr(flags, "out", None))
    return episodes


def play_each_once(
    benchmark: Benchmark,
    tasks: list[Task],
    library: Library,
    player: Player,
    flags: Playing,
    repeats: int = 1,
    play_jobs: Callable[..., list[Episode]] = play_on_all_ranks,
) -> list[Episode]:
    """All tasks under --seed, then under each next seed. A task's repeats play side by side, to share their tokens."""
    jobs = []
    for task in tasks:
        skills = library.retrieve(task, flags.top_k)
        jobs += [Job(task, skills, derive_seed(flags.seed + repeat, "evaluate", task.id)) for repeat in range(repeats)]
    episodes = play_jobs(benchmark, jobs, player, flags, "evaluating")
    return [episode for repeat in range(repeats) for episode in episodes[repeat::repeats]]
