"""Playing a batch of jobs, or a whole split, on all ranks. Nothing here changes a library."""

from collections.abc import Sequence

from skillforge import ranks
from skillforge.agent.rollout import Job, Player, play
from skillforge.benchmark import Benchmark
from skillforge.episodes import Episode, Task
from skillforge.errors import UserError
from skillforge.flags import Playing
from skillforge.library.store import Library
from skillforge.randomness import derive_seed


def play_on_all_ranks(
    benchmark: Benchmark, jobs: list[Job], player: Player, flags: Playing, label: str | None = None
) -> list[Episode]:
    shown = label if ranks.rank() == 0 else None
    episodes = ranks.spread(lambda share: play(benchmark, share, player, flags, flags.batch_size, shown), jobs)
    check_errors(episodes)
    return episodes


def check_errors(episodes: Sequence[Episode]) -> None:
    errors = [episode.error for episode in episodes if episode.error]
    if errors and len(errors) == len(episodes):
        raise UserError(
            f"all {len(errors)} episodes ended in an error; mend it and use --resume. The first: {errors[0]}"
        )
    if errors:
        ranks.say(f"warning: {len(errors)} of {len(episodes)} episodes ended in an error, not counted: {errors[0]}")


def play_each_once(
    benchmark: Benchmark, tasks: list[Task], library: Library, player: Player, flags: Playing, repeats: int = 1
) -> list[Episode]:
    """All tasks under --seed, then under each next seed. A task's repeats play side by side, to share their tokens."""
    jobs = []
    for task in tasks:
        skills = library.retrieve(task, flags.top_k)
        jobs += [Job(task, skills, derive_seed(flags.seed + repeat, "evaluate", task.id)) for repeat in range(repeats)]
    episodes = play_on_all_ranks(benchmark, jobs, player, flags, "evaluating")
    return [episode for repeat in range(repeats) for episode in episodes[repeat::repeats]]
