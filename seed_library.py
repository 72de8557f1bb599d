"""Have a teacher write a first library (ours), for any frozen model: local, or behind an OpenAI-compatible URL.

python forge.py seed --env my_env.py --model URL --out runs/seed
python forge.py seed --from past_episodes.jsonl --teacher URL --out runs/seed
"""

import random
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import tyro

import envs
import forge
from skillforge import files, inputs, ranks, saved, scores
from skillforge.agent import troubles
from skillforge.agent.budget import Budget, Limits
from skillforge.agent.chat import connect_teacher, frozen_agent
from skillforge.agent.journal import Journal
from skillforge.agent.rollout import Job, Player
from skillforge.benchmark import Benchmark
from skillforge.command_line import launch
from skillforge.episodes import Episode, Task
from skillforge.errors import UserError
from skillforge.flags import TeacherFlags, settle
from skillforge.library import per_answer
from skillforge.library.growth import seed_request
from skillforge.library.news import describe_replies
from skillforge.library.store import Library
from skillforge.library.table import describe_library
from skillforge.randomness import derive_seed, draw_tasks
from skillforge.ranges import AtLeastOne, AtLeastZero
from skillforge.replies import Chat
from skillforge.runs import Run


@dataclass(kw_only=True)
class Seed(Limits, TeacherFlags):
    """A teacher distils a first library from wins and failures on training tasks, played without skills."""

    MAIN_FLAGS = "out resume env data model api_model teacher source episodes general per_type"

    source: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """A JSONL file of past episodes to learn from. Then nothing is played, and no environment is needed."""
    episodes: AtLeastOne = 100
    """Training episodes to play."""
    general: AtLeastZero = 8
    """General skills to ask for."""
    per_type: AtLeastZero = 3
    """Skills to ask for about each task type, if there are several."""
    examples: AtLeastZero = 50
    """Where the right answers are a few labels, each label gets a skill. It carries up to this many training tasks."""


def connect(run: Run, flags: Any, teaching: bool = True, journal: Journal | None = None) -> tuple[Player, Chat, Budget]:
    """The agent and its teacher, on one budget. --teacher policy means that the agent teaches itself."""
    if ranks.count() > 1:
        raise UserError("this command runs in one process: start it with python, not torchrun")
    teacher = connect_teacher(flags) if teaching and flags.teacher != "policy" else None
    player, own_chat = frozen_agent(flags, keeper=journal)
    budget = Budget(flags, run.folder / "usage.json")
    return budget.player(player), budget.chat(teacher or own_chat), budget


def seed_requests(
    environment: str, episodes: list[Episode], flags: Seed, instructions: str = ""
) -> list[tuple[str, dict[str, Any]]]:
    """Each request shows other episodes: up to two wins and three failures."""
    by_type = scores.by_type(episodes)
    wanted: list[str | None] = [None] * flags.general  # the task type of each skill
    for task_type in by_type:
        if task_type and len(by_type) > 1:
            wanted += [task_type] * flags.per_type
    rng = random.Random(derive_seed(flags.seed, "seed"))
    requests = []
    for task_type in wanted:
        pool = by_type[task_type] if task_type else list(chain(*by_type.values()))
        shuffled = rng.sample(pool, len(pool))
        mean = scores.mean_outcome(pool)
        wins = [episode for episode in shuffled if episode.outcome > mean or episode.outcome == 1]
        failures = [episode for episode in shuffled if episode.outcome <= mean and episode.outcome < 1]
        request = seed_request(environment, task_type, wins[:2] + failures[:3])
        requests.append((f"{instructions}\n\n{request}".lstrip(), {"title": "Lesson", "task_type": task_type}))
    return requests


def _played_without_skills(
    run: Run, flags: Seed, benchmark: Benchmark, train: list[Task], player: Player, journal: Journal
) -> list[Episode]:
    """They are kept, so that --resume after a teacher's failure does not play them again."""
    kept = run.folder / "episodes.jsonl"
    if not kept.exists():
        tasks = draw_tasks(train, 0, flags.episodes, derive_seed(flags.seed, "seed"))
        jobs = [Job(task, [], derive_seed(flags.seed, "seed", number)) for number, task in enumerate(tasks)]
        played = journal.play(benchmark, jobs, player, flags, "playing")
        troubles.require_complete(played, flags.max_error_share)
        files.write_jsonl(kept, map(Episode.readable, played))
        journal.clear()
    return inputs.read_episodes(kept)


def _write_library(run: Run, flags: Seed, chat: Chat, requests: list[Any], one_per_answer: bool = False) -> None:
    library = Library(extra={"note": "Model-written, from training episodes."})
    exchanges = forge.write_skills(library, flags, 0, chat, requests, "seeded")
    run.log("teacher.jsonl", 0, *exchanges)
    print(describe_replies(exchanges))
    if not library.skills:
        raise UserError(f"the teacher wrote no usable skill (see {run.folder}/teacher.jsonl): --resume with another")
    if one_per_answer:
        per_answer.complete(library, requests, exchanges)
    library.save(run.folder / saved.LIBRARY)
    print(*describe_library(library), f"The library is {run.folder / saved.LIBRARY}", sep="\n")


def _seed_from_logs(run: Run, flags: Seed, path: Path) -> None:
    from skillforge.formats.logs import read_logs

    episodes = read_logs(path)
    if flags.teacher == "policy" and flags.model == Seed.model:
        raise UserError("say who is to write the skills: give --teacher, a URL or a model")
    if flags.dry_run or run.finished(saved.LIBRARY):
        return
    chat = frozen_agent(flags)[1] if flags.teacher == "policy" else connect_teacher(flags)
    budget = Budget(flags, run.folder / "usage.json")
    run.start()
    print(f"{scores.success_rate(episodes):.1%} of the {len(episodes)} episodes in {path} were won")
    _write_library(run, flags, budget.chat(chat), seed_requests("some tasks", episodes, flags))
    print(budget)


def run_seed(flags: Seed) -> None:
    settle(flags)
    if flags.skills:
        raise UserError("seed writes a library from nothing: drop --skills, or improve them with `forge.py evolve`")
    run = Run(flags)
    if flags.source:
        _seed_from_logs(run, flags, flags.source)
        return
    benchmark = run.watch(envs.from_flags(flags))
    train = inputs.choose_tasks(benchmark, benchmark.train_split, None)
    if flags.dry_run or run.finished(saved.LIBRARY):
        return
    journal = Journal(run.folder)
    player, chat, budget = connect(run, flags, journal=journal)
    run.start()
    episodes = _played_without_skills(run, flags, benchmark, train, player, journal)
    print(f"won {scores.success_rate(episodes):.1%} of {len(episodes)} training episodes without skills")

    by_answer = per_answer.tasks_by_answer({task: benchmark.right_answer(task) for task in train})
    if by_answer:
        opening = f"An agent plays {benchmark.name}. {benchmark.instructions}"
        rng = random.Random(derive_seed(flags.seed, "answers"))
        requests = [per_answer.request(opening, *group, episodes, flags.examples, rng) for group in by_answer.items()]
    else:
        requests = seed_requests(benchmark.name, episodes, flags, benchmark.instructions)
    _write_library(run, flags, chat, requests, one_per_answer=bool(by_answer))
    journal.clear()
    print(budget)


if __name__ == "__main__":
    launch({Seed: run_seed}, __doc__)
