"""What a command starts from: its tasks, its library, and the episodes of an earlier pre-retirement."""

from pathlib import Path
from typing import Any

from skillforge import locating, ranks, readers, saved
from skillforge.benchmark import Benchmark
from skillforge.episodes import Episode, Task
from skillforge.errors import UserError
from skillforge.flags import Common
from skillforge.library.store import Library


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


def library_path(flags: Common, benchmark: Benchmark) -> Path | None:
    """--skills, else the library that the model has for this benchmark, else the benchmark's seeds."""
    beside_the_model = Path(locating.locate(flags.model), saved.LIBRARY)
    if flags.skills:
        return flags.skills
    trained_on = locating.note(flags.model).get("env", flags.env)
    if beside_the_model.exists() and Path(trained_on).name == Path(flags.env).name:
        return beside_the_model
    return benchmark.seed_skills


def load_library(flags: Common, benchmark: Benchmark, checkpoint: Path | None = None) -> Library:
    path = checkpoint / saved.LIBRARY if checkpoint else library_path(flags, benchmark)
    library = Library.load(path) if path else Library()
    library.embedder = flags.embedder
    library.relevance("")  # so that a wrong --embedder shows now
    return library


def warn_of_stray_types(library: Library, tasks: list[Task]) -> None:
    """A mistyped `task_type` would otherwise just keep its skill out of the prompts."""
    known = {task.type for task in tasks if task.type}
    stray = {skill.task_type for skill in library.live() if skill.task_type} - known
    if known and stray:
        ranks.say(f"warning: no task has the task_type {sorted(stray)} of some skills; the types are {sorted(known)}")


def pre_retirement_flags(folder: Path) -> dict[str, Any]:
    config = readers.read_json(folder / "config.json") if (folder / "summary.json").exists() else {}
    if config.get("command") != "PreRetire":
        raise UserError(f"{folder} is not a finished pre-retirement: give the --out of `forge.py pre-retire`")
    return config["flags"]


def read_episodes(path: Path) -> list[Episode]:
    return [Episode.from_json(record) for record in readers.read_jsonl(path)]


def pre_retirement_episodes(folder: Path) -> list[Episode]:
    pre_retirement_flags(folder)  # no other folder will do: the episodes of an evaluation must never teach
    return read_episodes(folder / "episodes.jsonl")


def retirement_filter(episodes: list[Episode], library: Library) -> list[Episode]:
    """The wins that owe nothing to a retired skill."""
    retired = {skill.id for skill in library.in_state("retired")}
    wins = [episode for episode in episodes if episode.success and episode.rows]
    return [episode for episode in wins if retired.isdisjoint(episode.skill_ids)]
