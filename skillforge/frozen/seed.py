"""Have a teacher write a first library (ours), for any frozen model: local, or behind an OpenAI-compatible URL.

python forge.py seed --env my_env.py --model URL --out runs/seed
python forge.py seed --from past_episodes.jsonl --teacher URL --out runs/seed
"""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import tyro

from skillforge import files, ranks, saved, stats
from skillforge.benchmark import Benchmark, choose_tasks
from skillforge.chat import agent_precision, connect_teacher, frozen_agent
from skillforge.config import (
    AtLeastOne,
    AtLeastZero,
    ModelFlags,
    PromptFlags,
    RunFlags,
    TeacherFlags,
    prompt_form,
    settle,
)
from skillforge.episodes import Episode, Task, UserError
from skillforge.frozen.budget import Budget, Limits
from skillforge.frozen.logs import read_logs
from skillforge.journal import Journal
from skillforge.rollout import Job, Player, require_complete
from skillforge.runs import Run
from skillforge.skills import Library, describe_library
from skillforge.stages import read_episodes
from skillforge.stats import derive_seed, draw_tasks
from skillforge.teacher import ASK, FORM, Teacher, describe_episode, describe_replies
from skillforge.text import shorten


@dataclass(kw_only=True)
class Seed(RunFlags, ModelFlags, PromptFlags, TeacherFlags, Limits):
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


def connect(
    run: Run, flags: ModelFlags, teacher_flags: TeacherFlags, budget: Budget, journal: Journal, teaching: bool = True
) -> tuple[Player, Teacher]:
    """The agent and its teacher, on one budget. --teacher policy means that the agent teaches itself."""
    if ranks.count() > 1:
        raise UserError("this command runs in one process: start it with python, not torchrun")
    other = connect_teacher(teacher_flags, flags) if teaching and teacher_flags.teacher != "policy" else None
    player, own_chat = frozen_agent(flags, run.form, keeper=journal)
    teacher = Teacher(budget.chat(other.chat if other else own_chat), teacher_flags.teacher_tokens, flags.seed)
    return budget.player(player), teacher


def seed_request(environment: str, task_type: str | None, episodes: Sequence[Episode]) -> str:
    of_type = f" of the type {task_type}" if task_type else ""
    opening = f"An agent plays {environment}. Some of its tasks{of_type}:"
    lesson = "Find what decided these tasks, and would decide others like them."
    return "\n\n".join(
        [opening, *(describe_episode(episode, room=4000) for episode in episodes), f"{lesson} {ASK} {FORM}"]
    )


def seed_requests(
    environment: str, episodes: list[Episode], flags: Seed, instructions: str = ""
) -> list[tuple[str, dict[str, Any]]]:
    """Each request shows other episodes: up to two wins and three failures."""
    by_type = stats.by_type(episodes)
    wanted: list[str | None] = [None] * flags.general  # the task type of each skill
    for task_type in by_type:
        if task_type and len(by_type) > 1:
            wanted += [task_type] * flags.per_type
    rng = random.Random(derive_seed(flags.seed, "seed"))
    requests = []
    for task_type in wanted:
        pool = by_type[task_type] if task_type else list(chain(*by_type.values()))
        shuffled = rng.sample(pool, len(pool))
        mean = stats.mean_outcome(pool)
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
        played = journal.play(benchmark, jobs, player, run.form, "playing")
        require_complete(played, flags.max_error_share)
        files.write_jsonl(kept, map(Episode.readable, played))
        journal.clear()
    return read_episodes(kept)


def _write_library(run: Run, teacher: Teacher, requests: list[Any], one_per_answer: bool = False) -> None:
    library = Library(extra={"note": "Model-written, from training episodes."})
    exchanges = teacher.write_skills(library, 0, requests, "seeded")
    run.log("teacher.jsonl", 0, *exchanges)
    print(describe_replies(exchanges))
    if not library.skills:
        raise UserError(f"the teacher wrote no usable skill (see {run.folder}/teacher.jsonl): --resume with another")
    if one_per_answer:
        complete(library, requests, exchanges)
    library.save(run.folder / saved.LIBRARY)
    print(*describe_library(library), f"The library is {run.folder / saved.LIBRARY}", sep="\n")


def _seed_from_logs(run: Run, flags: Seed, path: Path) -> None:
    episodes = read_logs(path)
    if flags.dry_run or run.finished(saved.LIBRARY):
        return
    teacher = connect_teacher(flags, model_flags=flags)
    budget = Budget(flags, run.folder / "usage.json")
    run.start()
    print(f"{stats.success_rate(episodes):.1%} of the {len(episodes)} episodes in {path} were won")
    teacher.chat = budget.chat(teacher.chat)
    _write_library(run, teacher, seed_requests("some tasks", episodes, flags))
    print(budget)


# --- Where the right answers are a few labels: one skill a label, which carries examples of it ---


_MAX_ANSWERS = 100
_TASKS_SHOWN = 8
_MISTAKES_SHOWN = 2
_EXAMPLE_CHARACTERS = 500


def tasks_by_answer(right_answers: Mapping[Task, str | None]) -> dict[str, list[Task]]:
    """Nothing, unless the answers are few and come again and again."""
    groups = defaultdict(list)
    for task, answer in right_answers.items():
        if answer is not None:
            groups[answer].append(task)
    is_few = len(groups) <= min(_MAX_ANSWERS, len(right_answers) / 2)
    return dict(sorted(groups.items())) if is_few else {}


def _goal(task: Task) -> str:
    return shorten(task.goal, _EXAMPLE_CHARACTERS)


def answer_request(
    opening: str, answer: str, tasks: list[Task], episodes: Sequence[Episode], examples: int, rng: random.Random
) -> tuple[str, dict[str, Any]]:
    """The teacher's request for one answer's skill, and the fields that the skill starts with."""
    shuffled = rng.sample(tasks, len(tasks))
    listed = [f"- {_goal(task)}" for task in shuffled[:_TASKS_SHOWN]]
    paragraphs = [opening]
    own = set(tasks)
    mistakes = [episode for episode in episodes if episode.task in own and episode.turns and not episode.success]
    for episode in mistakes[:_MISTAKES_SHOWN]:
        said = shorten(episode.turns[-1].action or "nothing", 100)
        paragraphs.append(f"Task: {_goal(episode.task)}\nIt answered {said}. The right answer is {answer}.")
    paragraphs.append("\n".join([f"The right answer to each of these tasks is {answer}:", *listed]))
    paragraphs.append(f"Write one short sentence that says for which tasks the agent should answer {answer}. {FORM}")
    solved = [{"task": _goal(task), "answer": answer} for task in shuffled[:examples]]
    return "\n\n".join(paragraphs), {"title": answer, "extra": {"examples": solved} if solved else {}}


def complete(library: Library, requests: list[tuple[str, dict[str, Any]]], exchanges: list[dict[str, Any]]) -> None:
    """Each skill keeps its answer as its title, and an answer that got no usable rule still has its examples."""
    by_id = {skill.id: skill for skill in library.skills}
    for (_, fields), exchange in zip(requests, exchanges, strict=True):
        if "skill" in exchange:
            by_id[exchange["skill"]].title = fields["title"]
        elif fields["extra"]:
            library.add(0, "seeded", principle=f"Answer {fields['title']} to tasks like the example.", **fields)
    library.extra["retrieval"] = "relevance"  # how often a label was got right says nothing of which task it fits
    library.extra["top_k"] = 1  # each further skill would show the agent another label


def main(flags: Seed, load_benchmark: Callable[[RunFlags, int], Benchmark]) -> None:
    settle(flags)
    if flags.skills:
        raise UserError("seed writes a library from nothing: drop --skills, or improve them with `forge.py evolve`")
    run = Run(flags, prompt_form(flags, flags.model, flags.env))
    if flags.source:
        _seed_from_logs(run, flags, flags.source)
        return
    benchmark = run.watch(load_benchmark(flags, flags.concurrency))
    train = choose_tasks(benchmark, benchmark.train_split, None)
    if flags.dry_run or run.finished(saved.LIBRARY):
        return
    journal = Journal(run.folder)
    budget = Budget(flags, run.folder / "usage.json")
    player, teacher = connect(run, flags, teacher_flags=flags, budget=budget, journal=journal)
    run.start(agent_precision=agent_precision(flags))
    episodes = _played_without_skills(run, flags, benchmark, train, player, journal)
    print(f"won {stats.success_rate(episodes):.1%} of {len(episodes)} training episodes without skills")

    by_answer = tasks_by_answer({task: benchmark.right_answer(task) for task in train})
    if by_answer:
        opening = f"An agent plays {benchmark.name}. {benchmark.instructions}"
        rng = random.Random(derive_seed(flags.seed, "answers"))
        requests = [answer_request(opening, *group, episodes, flags.examples, rng) for group in by_answer.items()]
    else:
        requests = seed_requests(benchmark.name, episodes, flags, benchmark.instructions)
    _write_library(run, teacher, requests, one_per_answer=bool(by_answer))
    journal.clear()
    print(budget)
