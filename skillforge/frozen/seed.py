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

from skillforge import saved, stats
from skillforge.benchmark import Benchmark, choose_tasks
from skillforge.chat import agent_precision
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
from skillforge.frozen import costs
from skillforge.frozen.kinds import kinds_of_failure
from skillforge.frozen.logs import read_logs
from skillforge.frozen.models import Limits, Models
from skillforge.judge import JudgeFlags
from skillforge.rollout import Job
from skillforge.runs import Run
from skillforge.skills import Library, describe_library
from skillforge.stats import derive_seed, draw_tasks
from skillforge.teacher import ASK, FORM, describe_episode, describe_replies
from skillforge.text import printable, shorten, terms

GENERAL = 8
KINDS = 24
FAILURES_SHOWN = 3  # in one request


@dataclass(kw_only=True)
class Seed(RunFlags, ModelFlags, PromptFlags, TeacherFlags, JudgeFlags, Limits):
    """A teacher distils a first library from wins and failures on training tasks, played without skills."""

    MAIN_FLAGS = "out resume env data model api_model teacher source episodes general per_type"

    source: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """A JSONL file of past episodes to learn from. Then nothing is played, and no environment is needed."""
    episodes: AtLeastOne = 100
    """Training episodes to play."""
    general: AtLeastZero | None = None
    """General skills to ask for. Default: 8. With --from, one for each of the commonest kinds of failure, up to 24."""
    per_type: AtLeastZero = 3
    """Skills to ask for about each task type, if there are several."""
    examples: AtLeastZero = 50
    """Where the right answers are a few labels, each label gets a skill. It carries up to this many training tasks."""
    judge: str | None = None
    """Under --env answers, a local model or a URL. It says whether a reply in other words means the right answer."""


# --- Lessons from episodes ---


def seed_request(environment: str, task_type: str | None, episodes: Sequence[Episode]) -> str:
    of_type = f" of the type {task_type}" if task_type else ""
    opening = f"An agent plays {environment}. Some of its tasks{of_type}:"
    lesson = "Find what decided these tasks, and would decide others like them."
    shown = [describe_episode(episode, room=4000) for episode in episodes]
    return "\n\n".join([opening, *shown, f"{lesson} {ASK} {FORM}"])


def seed_requests(
    environment: str, episodes: list[Episode], flags: Seed, instructions: str = ""
) -> list[tuple[str, dict[str, Any]]]:
    """Each request shows other episodes: up to two wins and three failures."""
    by_type = stats.by_type(episodes)
    wanted: list[str | None] = [None] * (
        GENERAL if flags.general is None else flags.general
    )  # the task type of each skill
    for task_type in by_type:
        if task_type and len(by_type) > 1:
            wanted += [task_type] * flags.per_type
    rng = random.Random(derive_seed(flags.seed, "seed"))
    requests = []
    for task_type in wanted:
        pool = by_type[task_type] if task_type else list(chain(*by_type.values()))
        wins, failures = stats.wins_and_failures(rng.sample(pool, len(pool)))
        request = seed_request(environment, task_type, wins[:2] + failures[:FAILURES_SHOWN])
        requests.append((f"{instructions}\n\n{request}".lstrip(), {"title": "Lesson", "task_type": task_type}))
    return requests


def kind_requests(episodes: list[Episode], flags: Seed) -> list[tuple[str, dict[str, Any]]]:
    """One for each of the commonest kinds of failure, beside the most similar win. Prints what they cover."""
    kinds = kinds_of_failure(episodes)
    covered = kinds[: KINDS if flags.general is None else flags.general]
    rng = random.Random(derive_seed(flags.seed, "kinds"))
    wins, _ = stats.wins_and_failures(episodes)
    wins = rng.sample(wins, min(len(wins), 1000))
    has_types = len(stats.by_type(episodes)) > 1
    requests = []
    for kind in covered:
        shown = rng.sample(kind, min(len(kind), FAILURES_SHOWN))
        words = set(terms(_goal(shown[-1].task)))
        likest = sorted(wins, key=lambda win: -len(words.intersection(terms(_goal(win.task)))))[:1]
        task_type = kind[0].task.type if has_types and len(stats.by_type(kind)) == 1 else None
        requests.append(
            (seed_request("some tasks", task_type, likest + shown), {"title": "Lesson", "task_type": task_type})
        )
        example = " ".join((shown[0].feedback or shown[0].task.goal).split())
        print(printable(f"{len(kind):>7} like line {shown[0].task.id}: {shorten(example, 80)}"))
    counts = [sum(map(len, part)) for part in (covered, kinds)]
    seen = sum(min(len(kind), FAILURES_SHOWN) for kind in covered)
    print(
        f"These {len(covered)} of {len(kinds)} kinds hold {counts[0]} of the {counts[1]} failures. "
        f"The teacher sees {seen}."
    )
    return requests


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


# --- The command ---


def _write_library(
    models: Models, requests: list[Any], one_per_answer: bool = False, errors: int = 0, given: Library | None = None
) -> None:
    """While a call or an episode is missing, the journal stays: --resume then pays only for those."""
    folder = models.run.folder
    library = given or Library(extra={"note": "Model-written, from training episodes."})
    known = len(library.skills)
    step = max((event["step"] for event in library.events), default=0)
    exchanges = models.teacher.write_skills(library, step, requests, "from logs, untested" if given else "seeded")
    models.run.log("teacher.jsonl", 0, *exchanges)
    print(describe_replies(exchanges))
    if len(library.skills) == known and not (given and any(exchange["outcome"] == "copy" for exchange in exchanges)):
        models.journal.clear()  # another teacher must not be given this one's replies
        raise UserError(f"the teacher wrote no usable skill (see {folder}/teacher.jsonl): --resume with another")
    if one_per_answer:
        complete(library, requests, exchanges)
    models.journal.folder.mkdir(exist_ok=True)
    library.save(folder / saved.LIBRARY)
    print(*describe_library(library), f"The library is {folder / saved.LIBRARY}", models.budget, sep="\n")
    if given:
        print(f"The {len(library.skills) - known} new skills are untested, and have the state trial.")

    failed = sum(exchange["outcome"] == "failed" for exchange in exchanges)
    if failed:
        raise UserError(f"incomplete: the teacher failed {failed} of {len(exchanges)} calls. --resume makes them again")
    if errors:
        print(f"INCOMPLETE: {errors} of the episodes ended in an error, and taught nothing. --resume plays those again")
    else:
        models.journal.clear()


def _is_finished(models: Models) -> bool:
    return not models.journal.folder.exists() and models.run.finished(saved.LIBRARY)


def _seed_from_logs(models: Models, flags: Seed, path: Path) -> None:
    episodes = stats.scored(read_logs(path))
    given = Library.load(flags.skills) if flags.skills else None
    if not flags.dry_run and _is_finished(models):
        return
    print(f"{stats.success_rate(episodes):.1%} of the {len(episodes)} episodes in {path} were won")
    has_failures = stats.mean_outcome(episodes) < 1
    requests = kind_requests(episodes, flags) if has_failures else seed_requests("some tasks", episodes, flags)
    if flags.dry_run:
        size = sum(len(text) for text, _ in requests) / 4 / max(len(requests), 1)
        models.print_plan([models.teacher_spending(flags, flags, len(requests), size)])
        return
    models.connect_teacher(flags, model_flags=flags)
    models.run.start()
    _write_library(models, requests, given=given)


def _print_plan(models: Models, flags: Seed, benchmark: Benchmark, train: list[Task], labels: int) -> None:
    types = len({task.type for task in train})
    general = GENERAL if flags.general is None else flags.general
    requests = labels or general + (flags.per_type * types if types > 1 else 0)
    size = costs.first_prompt_tokens(benchmark, models.run.form, train, Library())
    teacher = models.teacher_spending(flags, flags, requests, 5 * size)
    models.print_plan([*models.agent_spending(flags, benchmark, flags.episodes, size), teacher])


def _seed_from_play(models: Models, flags: Seed, benchmark: Benchmark) -> None:
    train = choose_tasks(benchmark, benchmark.train_split, None)
    by_answer = tasks_by_answer({task: benchmark.right_answer(task) for task in train})
    models.check_judge(benchmark)
    if flags.dry_run:
        _print_plan(models, flags, benchmark, train, len(by_answer))
    if flags.dry_run or _is_finished(models):
        return
    models.connect(flags, benchmark, teacher_flags=flags)
    models.run.start(agent_precision=agent_precision(flags))
    tasks = draw_tasks(train, 0, flags.episodes, derive_seed(flags.seed, "seed"))
    jobs = [Job(task, [], derive_seed(flags.seed, "seed", number)) for number, task in enumerate(tasks)]
    episodes = stats.scored(models.play_and_store("episodes", benchmark, jobs, "playing"))
    print(f"won {stats.success_rate(episodes):.1%} of {len(episodes)} training episodes without skills")

    if by_answer:
        opening = f"An agent plays {benchmark.name}. {benchmark.instructions}"
        rng = random.Random(derive_seed(flags.seed, "answers"))
        requests = [answer_request(opening, *group, episodes, flags.examples, rng) for group in by_answer.items()]
    else:
        requests = seed_requests(benchmark.name, episodes, flags, benchmark.instructions)
    _write_library(models, requests, one_per_answer=bool(by_answer), errors=len(jobs) - len(episodes))


def main(flags: Seed, load_benchmark: Callable[[RunFlags, int], Benchmark]) -> None:
    settle(flags)
    if flags.skills and not flags.source:
        raise UserError("seed adds to --skills only from logs: give --from, or improve them with `forge.py evolve`")
    run = Run(flags, prompt_form(flags, flags.model, flags.env))
    models = Models(run, limits=flags, judging=flags)
    if flags.source:
        _seed_from_logs(models, flags, flags.source)
    else:
        _seed_from_play(models, flags, run.watch(load_benchmark(flags, flags.concurrency)))
