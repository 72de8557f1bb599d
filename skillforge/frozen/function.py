"""Measure and improve the skills of an agent that is your own function (ours). See docs/your-agent.md.

The trials and the teacher are those of training. Every run and every reply of the teacher is kept in `out`. All else is
seeded, so a second call goes the same way again, and pays only for what is missing.
"""

import copy
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tabulate import tabulate

from skillforge import edits, files, saved, stats, trials
from skillforge.chat import connect_teacher
from skillforge.config import Rules, TeacherFlags, check_values
from skillforge.episodes import Chat, Messages, Reply, Task, UserError
from skillforge.frozen.evolve import Evolve, report_changes
from skillforge.frozen.running import Agent, Hints, Runner, running
from skillforge.journal import Journal
from skillforge.lessons import Lessons, Practice
from skillforge.masking import hide_known_secrets
from skillforge.rollout import Job, evaluation_jobs
from skillforge.skills import TOP_K, Library, Lift, describe_library
from skillforge.teacher import Evidence, Teacher
from skillforge.text import printable

Skills = Library | str | Path

SETTINGS = {flag.name for flag in (*fields(Rules), *fields(TeacherFlags))} - {"fitness", "promotion", "cap"}
SETTINGS |= {"tasks_per_step", "group_size", "forge_every", "explore", "device", "precision"}


# --- What the user gives ---


def _as_tasks(given: Iterable[Task | str], name: str) -> list[Task]:
    tasks = [Task(f"{name}/{number}", task) if isinstance(task, str) else task for number, task in enumerate(given)]
    are_tasks = all(isinstance(task, Task) and isinstance(task.goal, str) for task in tasks)
    if isinstance(given, str | dict) or not tasks or not are_tasks:
        raise UserError(f"`{name}` must be a list of strings or of skillforge.Task, and not empty")
    if len({str(task.id) for task in tasks}) < len(tasks):
        raise UserError(f"two tasks of `{name}` have the same id: give each its own")
    return tasks


def _as_library(skills: Skills | None) -> Library:
    """The caller's own is never changed."""
    if skills is None:
        return Library()
    return copy.deepcopy(skills) if isinstance(skills, Library) else Library.load(skills)


# --- measure ---


@dataclass
class Effect:
    """How much a skill changes the score of the tasks that retrieve it, with the 95% interval."""

    title: str
    lift: float
    low: float
    high: float
    runs: int  # that it was shown in or withheld from

    @property
    def verdict(self) -> str:
        if self.low > 0:
            return "helps"
        return "harms" if self.high < 0 else "undecided"


def measure(
    run: Agent,
    tasks: Iterable[Task | str],
    skills: Skills,
    *,
    out: str | Path | None = None,
    max_runs: int | None = None,
    concurrency: int = 1,
    top_k: int | None = None,
    seed: int = 0,
) -> dict[str, Effect]:
    """Each live skill's effect, by its id. Tasks are run in pairs, and a coin gives each skill to one run of a pair.

    It makes `max_runs` runs, by default four for each task.
    """
    tasks = _as_tasks(tasks, "tasks")
    library = _as_library(skills)
    max_runs = 4 * len(tasks) if max_runs is None else max_runs
    if not library.live() or max_runs < 2 or top_k == 0:
        raise UserError(
            "there is nothing to compare: give a live skill, a `top_k` above 0, and `max_runs` of 2 or more"
        )
    rng = random.Random(stats.derive_seed(seed, "measure"))
    jobs = []
    for number, task in enumerate(stats.draw_tasks(tasks, 0, max_runs // 2, seed)):
        for half, (shown, withheld) in enumerate(trials.lift_group(library.retrieve(task, top_k), 2, rng)):
            jobs.append(Job(task, shown, stats.derive_seed(seed, "measure", number, half), withheld))
    with running(run, out, max_runs, concurrency) as runner:
        pairs = [pair for pair in stats.into_groups(runner.play(jobs), 2) if len(pair) == 2]

    for skill in library.live():
        skill.lift = Lift()  # what it did for another agent is no evidence here
    trials.measure_lift(library.live(), pairs)
    effects = {}
    rows = []
    for skill in library.live():
        runs = 2 * sum(skill.id in first.withheld_ids + second.withheld_ids for first, second in pairs)
        effect = Effect(skill.title, *(skill.lift.interval() or (0.0, -1.0, 1.0)), runs)
        effects[skill.id] = effect
        interval = f"{effect.lift:+.2f} [{effect.low:+.2f}, {effect.high:+.2f}]"
        rows.append([printable(" ".join(skill.title.split())), interval, effect.verdict, runs])
    print(tabulate(rows, ["skill", "lift [95% interval]", "verdict", "runs"], "plain"), runner, sep="\n")
    return effects


# --- evolve ---


def _as_one_text(messages: Messages) -> str:
    """Without the first words of the reply, which only a local model can go on from."""
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    return "\n\n".join(message["content"] for message in asked)


def _function_chat(teacher: Callable[[str], str]) -> Chat:
    def chat(conversations: Sequence[Messages], *_: Any) -> list[Reply | Exception]:
        replies: list[Reply | Exception] = []
        for messages in conversations:
            try:
                text = teacher(_as_one_text(messages))
                if not isinstance(text, str):
                    raise TypeError(f"it gave {text!r:.80}, and must return text")
                replies.append(Reply(text))
            except Exception as error:
                replies.append(RuntimeError(hide_known_secrets(f"{type(error).__name__}: {error}")))
        return replies

    return chat


def _remembering(chat: Chat, journal: Journal) -> Chat:
    def remembered(conversations: Sequence[Messages], seeds: Sequence[int], *settings: Any) -> list[Reply | Exception]:
        requests = [{"messages": messages, "seed": seed} for messages, seed in zip(conversations, seeds, strict=True)]
        replies: dict[int, Reply | Exception] = {}
        for place, request in enumerate(requests):
            if kept := journal.reply_to(request):
                replies[place] = kept
        missing = [place for place in range(len(requests)) if place not in replies]
        if missing:
            new = chat([conversations[place] for place in missing], [seeds[place] for place in missing], *settings)
            for place, reply in zip(missing, new, strict=True):
                replies[place] = reply
                if isinstance(reply, Reply):
                    journal.keep_reply(requests[place], reply)
        return [replies[place] for place in range(len(requests))]

    return remembered


def _forge(
    runner: Runner, library: Library, train: list[Task], teacher: Teacher, flags: Evolve, reserve: int
) -> list[dict[str, Any]]:
    """Returns what the teacher was asked. `reserve` runs are left for the test."""
    top_k = library.top_k or TOP_K
    hints = Hints(runner, reserve)
    practice = Practice(trials.Goals(train), top_k, hints.play)
    evidence = Evidence()
    exchanges = []
    for step in range(1, flags.steps + 1):
        start = (step - 1) * flags.tasks_per_step
        tasks = stats.draw_tasks(train, start, flags.tasks_per_step, flags.seed)
        jobs = trials.plan_jobs(library, tasks, train, flags, top_k, flags.group_size, flags.explore, flags.seed, step)
        if not runner.can_pay(jobs, reserve):
            break
        episodes = runner.play(jobs, errors_are_final=True)
        trials.credit(library, stats.into_groups(episodes, flags.group_size), flags)
        evidence.add(episodes, flags.max_failures)
        hints.note(episodes)
        if flags.teacher_request == "example":  # a request for a rule shows each failure's own start
            evidence.instructions = min(hints.briefings.values(), key=len, default="")
        trials.decide_contests(library, flags, step)
        if step % flags.forge_every == 0:
            for skill in library.in_state("trial"):
                if skill.uses >= flags.promote_uses:
                    library.move(skill, "active", step, "promoted")
            trials.judge_by_lift(library, flags, step)
            trials.replace_retired_rivals(library)
        if step % flags.forge_every == 0 and step < flags.steps:
            asked = Lessons(library, flags, step, teacher, "some tasks", evidence, practice).write()
            exchanges += [{"step": step} | exchange for exchange in asked]
            if exchanges and all("reply" not in each and each["outcome"] == "failed" for each in exchanges):
                raise UserError(f"the teacher has answered no call ({exchanges[-1]['cause']}): fix it, and call again")
        print(f"step {step:>3}/{flags.steps}  score {stats.mean_outcome(episodes):4.0%}  {runner}")
    return exchanges


def evolve(
    run: Agent,
    train: Iterable[Task | str],
    *,
    teacher: str | Path | Callable[[str], str],
    out: str | Path,
    max_runs: int = 1000,
    skills: Skills | None = None,
    test: Iterable[Task | str] | None = None,
    concurrency: int = 1,
    top_k: int | None = None,
    seed: int = 0,
    **settings: Any,
) -> Library:
    """The improved library, which is also saved in `out`. `settings` are flags of `forge.py evolve`, as keywords."""
    train = _as_tasks(train, "train")
    test = [] if test is None else _as_tasks(test, "test")
    if {task.goal for task in train} & {task.goal for task in test}:
        raise UserError("`train` and `test` share a task, so the test would prove nothing: remove it from one")
    if set(settings) - SETTINGS:
        raise UserError(f"there is no setting {min(set(settings) - SETTINGS)!r}: use {', '.join(sorted(SETTINGS))}")
    flags = Evolve(out=Path(out), seed=seed, top_k="auto" if top_k is None else top_k, **settings)
    check_values(flags)
    if flags.group_size < 2 or top_k == 0:
        raise UserError("the trials compare runs with and without a skill: use group_size=2 and top_k=1, or more")
    batch = flags.tasks_per_step * flags.group_size
    flags.steps = (max_runs - 2 * len(test)) // batch
    least = 2 * len(test) + (flags.forge_every + 3) * batch  # a screen, and two steps of confirmation
    if max_runs < least:
        raise UserError(f"max_runs={max_runs} is too few to write and test one skill: give at least {least}")
    given = _as_library(skills)
    given.extra["top_k"] = top_k or given.top_k or TOP_K
    library = copy.deepcopy(given)

    if callable(teacher):
        chat = _function_chat(teacher)
    else:
        flags.teacher = str(teacher)
        chat = connect_teacher(flags, flags).chat
    with running(run, out, max_runs, concurrency) as runner:
        assert runner.journal
        writer = Teacher(_remembering(chat, runner.journal), flags.teacher_tokens, seed)
        before = runner.play(evaluation_jobs(test, given, given.extra["top_k"], seed)) if test else []
        files.write_jsonl(flags.out / "teacher.jsonl", _forge(runner, library, train, writer, flags, len(test)))
        library.save(flags.out / saved.LIBRARY)
        print("", *describe_library(library), "", sep="\n")
        report_changes(flags.out, edits.diff(given, library))
        if test:
            after = runner.play(evaluation_jobs(test, library, given.extra["top_k"], seed))
            results = {"before": stats.with_interval(before), "after": stats.with_interval(after)}
            reward = "score" if any(episode.graded for episode in before + after) else "success"
            difference = stats.paired([before], [after], reward)
            files.write_json(flags.out / "comparison.json", results | {"difference": asdict(difference)})
            means = f"before {stats.mean_outcome(before):.1%}, after {stats.mean_outcome(after):.1%}"
            print(f"On {len(test)} test tasks: {means}. Paired: {difference}")
        print(runner)
    return library
