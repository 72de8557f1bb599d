"""Improve a library without training (ours), for any frozen model: local, or behind an OpenAI-compatible URL.

    python forge.py evolve --env my_env.py --model URL --skills runs/seed/skills.json --out runs/evolve

It is the loop of train_grpo.py without the update. seed.py writes a library to start from.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from skillforge import files, saved, stats, trials
from skillforge.api import Refused
from skillforge.benchmark import Benchmark, choose_tasks
from skillforge.chat import agent_precision
from skillforge.config import (
    AtLeastOne,
    ModelFlags,
    PromptFlags,
    PromptForm,
    Rules,
    RunFlags,
    TeacherFlags,
    prompt_form,
    settle,
)
from skillforge.episodes import Episode, Task, UserError
from skillforge.frozen.budget import Budget, Limits
from skillforge.frozen.seed import connect
from skillforge.journal import Journal
from skillforge.rollout import Player, play_each_once, require_complete
from skillforge.runs import Run
from skillforge.skills import Library, describe_library, describe_winners, warn_of_stray_types
from skillforge.stages import read_episodes
from skillforge.teacher import Evidence, Teacher

RESERVE = 1.5  # of what the first evaluations cost, kept back for the last, whose prompts and episodes can be longer


ForgeLibrary = Callable[..., tuple[Library, dict[str, int]]]  # the function of that name in forge.py


@dataclass(kw_only=True)
class Evolve(RunFlags, ModelFlags, PromptFlags, Rules, TeacherFlags, Limits):
    """Play, credit and forge with a frozen model, then compare the library before and after on held-out tasks."""

    MAIN_FLAGS = "out resume env data model api_model skills teacher steps tasks_per_step group_size split limit"

    fitness: Literal["ratio", "average", "lift"] = "lift"
    """lift: each skill's effect. ratio: the paper's share of a skill's uses that succeeded. average: its moving one."""
    promotion: Literal["uses", "contest"] = "contest"
    """How a new skill gets in. contest: only by beating its parent. uses: the paper's rule, after --promote-uses."""
    steps: AtLeastOne = 40
    """Batches to play. Fewer are played if the budget would not leave enough for the comparison."""
    tasks_per_step: AtLeastOne = 8
    """Tasks in a batch. Each is played by one group."""
    group_size: AtLeastOne = 8
    """Episodes in a group, which all play the same task."""
    library: Literal["forge", "fixed", "append"] = "forge"
    """forge: the forging cycle. fixed: the skills stay as they are, and are only measured. append: SkillRL's growth."""
    explore: bool = True
    """While forging, one of the --top-k places goes to the least-used skill. --no-explore fills them all by rank."""
    forge_every: AtLeastOne = 5
    """Steps between forging cycles."""
    split: str | None = None
    """The split to compare the libraries on. Default: the benchmark's test split."""
    limit: AtLeastOne | None = None
    """Validate and compare on only this many tasks, spread evenly over the split."""


def held_out(
    path: Path,
    benchmark: Benchmark,
    tasks: list[Task],
    library: Library,
    player: Player,
    flags: Evolve,
    form: PromptForm,
    journal: Journal,
) -> list[Episode]:
    """Played once and kept, but for those that ended in an error. They reach neither fitness nor the teacher."""
    done = {episode.task: episode for episode in stats.scored(read_episodes(path))} if path.exists() else {}
    missing = [task for task in tasks if task not in done]
    if not missing:
        return [done[task] for task in tasks]
    played = play_each_once(benchmark, missing, library, player, form, flags.seed, play_jobs=journal.play)
    done.update(zip(missing, played, strict=True))
    episodes = [done[task] for task in tasks]
    require_complete(episodes, flags.max_error_share)
    files.write_jsonl(path, map(Episode.readable, episodes))
    journal.clear()
    return episodes


def save_checkpoint(run: Run, step: int, library: Library, state: dict[str, Any]) -> None:
    with files.whole_folder(run.folder / "checkpoints" / f"step-{step:06d}") as folder:
        library.save(folder / saved.LIBRARY)
        files.write_json(folder / "state.json", state)
    run.drop_checkpoints(keep=1)
    library.save(run.folder / saved.FORGED)


def _forge_within_budget(
    run: Run,
    flags: Evolve,
    benchmark: Benchmark,
    train: list[Task],
    library: Library,
    connection: tuple[Player, Teacher, Budget],
    journal: Journal,
    forge_library: ForgeLibrary,
) -> int:
    """From the last checkpoint on. Returns the step that it reached."""
    player, teacher, budget = connection
    _, step = run.last_checkpoint()
    state = files.read_json(saved.checkpoints(run.folder)[-1] / "state.json")
    costs = state["costs"]  # of an evaluation and of a step, each as [calls, tokens]
    evidence = Evidence(**state["evidence"])
    while step < flags.steps:
        needed = [RESERVE * sum(parts) for parts in zip(costs["evaluation"], costs["step"], strict=True)]
        if not budget.allows(*needed):
            print(f"Stopping after step {step}: the rest of the budget is kept for the comparison.")
            break
        step += 1
        spent_before = budget.spent()
        benchmark.begin_step(step)
        start = (step - 1) * flags.tasks_per_step
        tasks = stats.draw_tasks(train, start, flags.tasks_per_step, stats.derive_seed(flags.seed, "grpo"))
        jobs = trials.plan_jobs(
            library, tasks, flags, run.form.top_k, flags.group_size, flags.explore, flags.seed, step
        )
        episodes = journal.play(benchmark, jobs, player, run.form)
        require_complete(episodes, flags.max_error_share, kind=Refused.__name__)
        trials.credit(library, stats.into_groups(episodes, flags.group_size), flags)
        evidence.add(episodes, flags.max_failures)
        metrics = stats.figures(episodes)
        if flags.library != "fixed" and step % flags.forge_every == 0:
            asked = teacher if step < flags.steps else None  # a child of the last step would be compared untried
            _, counts = forge_library(run, library, flags, step, asked, benchmark, evidence, flags.library == "append")
            metrics |= counts
            evidence.outcomes.clear()
        costs["step"] = [now - before for now, before in zip(budget.spent(), spent_before, strict=True)]
        metrics["skills"] = len(library.live())
        run.log("metrics.jsonl", step, metrics)
        run.log("samples.jsonl", step, *(episode.readable() for episode in episodes[:2]))
        save_checkpoint(run, step, library, {"costs": costs, "evidence": asdict(evidence)})
        journal.clear()
        result = f"{flags.reward} {metrics[flags.reward]:4.0%}  cut {metrics['cut_replies']:4.0%}"
        print(f"step {step:>3}/{flags.steps}  {result}  skills {metrics['skills']}  {budget}")
    return step


def _train_and_valid(benchmark: Benchmark, limit: int | None) -> tuple[list[Task], list[Task]]:
    """A benchmark without validation tasks of its own gives every fifth training task."""
    train = choose_tasks(benchmark, benchmark.train_split, None)
    try:
        return train, choose_tasks(benchmark, benchmark.valid_split, limit)
    except Exception:  # each benchmark has its own way to say so
        valid = train[::5][:limit]
        print(f"There is no split {benchmark.valid_split!r}, so {len(valid)} training tasks are set aside to validate.")
        set_aside = set(valid)
        return [task for task in train if task not in set_aside] or train, valid


def _report(run: Run, flags: Evolve, played: dict[str, list[Episode]], facts: dict[str, Any]) -> None:
    """`played` has the test episodes of no_skills, before and after."""
    results = {name: stats.with_interval(episodes) for name, episodes in played.items()}
    difference = stats.paired([played["before"]], [played["after"]], flags.reward)
    over_none = stats.paired([played["no_skills"]], [played["after"]], flags.reward)
    facts = facts | {"difference": asdict(difference), "over_no_skills": asdict(over_none), "reward": flags.reward}
    facts["incomplete"] = any(result["errors"] for result in results.values())
    files.write_json(run.folder / "comparison.json", results | facts)
    rates = ", ".join(f"{name.replace('_', ' ')} {result[flags.reward]:.1%}" for name, result in results.items())
    unit = "In points" if flags.reward == "success" else "Paired"
    print(f"On {len(played['after'])} tasks of {facts['split']}: {rates}. {unit}: {difference}")
    print(f"Over no skills: {over_none}")
    if facts["incomplete"]:
        print("INCOMPLETE: these figures leave out the episodes that ended in an error. --resume plays those again")


def main(flags: Evolve, load_benchmark: Callable[[RunFlags, int], Benchmark], forge_library: ForgeLibrary) -> None:
    settle(flags)
    form = prompt_form(flags, flags.model, flags.env, flags.skills)
    if flags.fitness == "lift" and (flags.group_size < 2 or form.top_k == 0):
        raise UserError("lift compares episodes with and without a skill: use --group-size 2 and --top-k 1, or more")
    if flags.promotion == "contest" and flags.group_size < 2:
        print("warning: a contest needs --group-size 2 or more, so new skills are promoted by their uses")
        flags = replace(flags, promotion="uses")
    run = Run(flags, form)
    benchmark = run.watch(load_benchmark(flags, flags.concurrency))
    train, valid = _train_and_valid(benchmark, flags.limit)
    split = flags.split or benchmark.test_split
    test = choose_tasks(benchmark, split, flags.limit)
    checkpoint, _ = run.last_checkpoint()
    library = run.load_library(benchmark, checkpoint)
    if not library.skills:
        raise UserError("there are no skills to improve: give --skills, or write some with `forge.py seed`")
    library.extra["top_k"] = form.top_k or None
    library.rank_by(flags.min_uses, moving_average=flags.fitness == "average")
    warn_of_stray_types(library, train)
    if flags.dry_run or run.finished("comparison.json"):
        return

    journal = Journal(run.folder)
    budget = Budget(flags, run.folder / "usage.json")
    teaching = flags.library != "fixed" and flags.asks_teacher
    player, teacher = connect(run, flags, teacher_flags=flags, budget=budget, journal=journal, teaching=teaching)
    run.start(agent_precision=agent_precision(flags))
    print(f"The budget is {flags.max_calls:,} calls and {flags.max_total_tokens:,} tokens.")

    def evaluate(name: str, tasks: list[Task], shown: Library) -> list[Episode]:
        benchmark.begin_step(0)  # all evaluations play the same world
        name = name.removeprefix("valid-") if valid == test else name
        return held_out(run.folder / f"{name}.jsonl", benchmark, tasks, shown, player, flags, form, journal)

    if not checkpoint:
        run.save_snapshot(0, library)
    given = Library.load(run.folder / "libraries" / "step-000000.json")
    given.embedder = form.embedder
    before = evaluate("before", test, given)
    valid_before = evaluate("valid-before", valid, given)
    evaluation_cost = budget.spent()
    no_skills = evaluate("no-skills", test, Library())
    if not checkpoint:
        played = len(test) if valid == test else len(test) + len(valid)
        step_cost = [spent * flags.tasks_per_step * flags.group_size / played for spent in evaluation_cost]
        given.save(run.folder / saved.LIBRARY)
        save_checkpoint(run, 0, library, {"costs": {"evaluation": evaluation_cost, "step": step_cost}, "evidence": {}})
    step = _forge_within_budget(
        run, flags, benchmark, train, library, (player, teacher, budget), journal, forge_library
    )

    # The forged library is handed back only if it does no worse on the validation tasks.
    valid_after = evaluate(f"valid-after-{step:06d}", valid, library) if step else valid_before
    accepted = stats.paired([valid_before], [valid_after], flags.reward).mean > -1e-9
    after = evaluate(f"after-{step:06d}", test, library) if step and accepted else before
    (library if accepted else given).save(run.folder / saved.LIBRARY)

    validation = {"before": stats.mean_outcome(valid_before), "after": stats.mean_outcome(valid_after)}
    print("", *describe_library(library), *describe_winners(library), "", budget, sep="\n")
    print(f"On {len(valid)} validation tasks: given {validation['before']:.1%}, forged {validation['after']:.1%}.")
    if not accepted:
        print(f"So {saved.LIBRARY} is the library that was given. The forged one is {run.folder / saved.FORGED}")
    facts = {"validation": validation, "accepted": accepted, "split": split, "steps": step, "usage": budget.used}
    _report(run, flags, {"no_skills": no_skills, "before": before, "after": after}, facts)
