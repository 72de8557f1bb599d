"""Improve a library without training (ours), for any frozen model: local, or behind an OpenAI-compatible URL.

    python forge.py evolve --env my_env.py --model URL --skills runs/seed/skills.json --out runs/evolve

It is the loop of train_grpo.py without the update. It can start from no skills.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from skillforge import edits, files, saved, stats, trials
from skillforge.benchmark import Benchmark, choose_tasks
from skillforge.chat import agent_precision
from skillforge.config import (
    AtLeastOne,
    AtLeastZero,
    ContestRules,
    ModelFlags,
    PromptFlags,
    Rules,
    RunFlags,
    TeacherFlags,
    prompt_form,
    settle,
)
from skillforge.episodes import Episode, Task, UserError
from skillforge.frozen import costs
from skillforge.frozen.models import Limits, Models
from skillforge.judge import JudgeFlags
from skillforge.rollout import evaluation_jobs
from skillforge.runs import Run
from skillforge.skills import Library, describe_library, describe_winners, warn_of_stray_types
from skillforge.teacher import Evidence
from skillforge.text import printable

GIVEN = "libraries/step-000000.json"
SAMPLED = 8  # episodes, which show what one costs
RESERVE = 1.5  # of what the first evaluations cost, kept back for the last, whose prompts and episodes can be longer


ForgeLibrary = Callable[..., tuple[Library, dict[str, int]]]  # the function of that name in forge.py


@dataclass(kw_only=True)
class Evolve(RunFlags, ModelFlags, PromptFlags, Rules, ContestRules, TeacherFlags, JudgeFlags, Limits):
    """Play, credit and forge with a frozen model, then compare the library before and after on held-out tasks."""

    MAIN_FLAGS = "out resume env data model api_model skills teacher steps tasks_per_step group_size split limit"

    fitness: Literal["ratio", "average", "lift"] = "lift"
    """lift: each skill's effect. ratio: the paper's share of a skill's uses that succeeded. average: its moving one."""
    promotion: Literal["uses", "contest"] = "contest"
    """How a new skill gets in. contest: by winning on other tasks. uses: the paper's rule, after --promote-uses."""
    steps: AtLeastOne = 40
    """Batches to play. Fewer are played if the budget would not leave enough for the comparison."""
    tasks_per_step: AtLeastOne = 16
    """Tasks in a batch. Each is played by one group."""
    group_size: AtLeastOne = 4
    """Episodes in a group, which all play the same task. Many small groups decide a contest sooner."""
    library: Literal["forge", "fixed", "append"] = "forge"
    """forge: the forging cycle. fixed: the skills stay as they are, and are only measured. append: SkillRL's growth."""
    explore: bool = True
    """While forging, one of the --top-k places goes to the least-used skill. --no-explore fills them all by rank."""
    forge_every: AtLeastOne = 2
    """Steps between forging cycles."""
    cap: AtLeastZero = 100
    """The teacher is not asked while the library has grown by this many live skills. No skill leaves to make room."""
    split: str | None = None
    """The split to compare the libraries on. Default: the benchmark's test split."""
    limit: AtLeastOne | None = None
    """Validate and compare on only this many tasks, spread evenly over the split."""
    judge: str | None = None
    """Under --env answers, a local model or a URL. It says whether a reply in other words means the right answer."""


def save_checkpoint(run: Run, step: int, library: Library, state: dict[str, Any]) -> None:
    with files.whole_folder(run.folder / "checkpoints" / f"step-{step:06d}") as folder:
        library.save(folder / saved.LIBRARY)
        files.write_json(folder / "state.json", state)
    run.drop_checkpoints(keep=1)
    library.save(run.folder / saved.FORGED)


def _forge_within_budget(
    flags: Evolve, benchmark: Benchmark, train: list[Task], library: Library, models: Models, forge: ForgeLibrary
) -> int:
    """From the last checkpoint on. Returns the step that it reached."""
    run, budget, journal = models.run, models.budget, models.journal
    rules = replace(flags, cap=sys.maxsize)  # the paper's cap would retire a user's skills without any evidence
    _, step = run.last_checkpoint()
    state = files.read_json(saved.checkpoints(run.folder)[-1] / "state.json")
    known = state["costs"]  # of an evaluation and of a step, each as [calls, tokens]
    evidence = Evidence(**state["evidence"])
    given = len(Library.load(run.folder / GIVEN).live())
    while step < flags.steps:
        needed = [RESERVE * sum(parts) for parts in zip(known["evaluation"], known["step"], strict=True)]
        if not budget.allows(*needed):
            print(f"Stopping after step {step}: the rest of the budget is kept for the comparison.")
            break
        step += 1
        spent_before = budget.spent()
        benchmark.begin_step(step)
        start = (step - 1) * flags.tasks_per_step
        tasks = stats.draw_tasks(train, start, flags.tasks_per_step, stats.derive_seed(flags.seed, "grpo"))
        jobs = trials.plan_jobs(
            library, tasks, train, flags, run.form.top_k, flags.group_size, flags.explore, flags.seed, step
        )
        episodes = journal.play(benchmark, jobs, models.player, run.form)
        trials.credit(library, stats.into_groups(episodes, flags.group_size), flags)
        evidence.add(episodes, flags.max_failures)
        metrics = stats.figures(episodes)
        if flags.library != "fixed":
            run.log("events.jsonl", step, *trials.decide_contests(library, rules, step))
        if flags.library != "fixed" and step % flags.forge_every == 0:
            # A child of the last step would be compared untried.
            asks = flags.asks_teacher and step < flags.steps and len(library.live()) < given + flags.cap
            teacher = models.teacher if asks else None
            _, counts = forge(run, library, rules, step, teacher, benchmark, train, evidence, flags.library == "append")
            run.require_teacher()
            metrics |= counts
            evidence.outcomes.clear()
        known["step"] = [now - before for now, before in zip(budget.spent(), spent_before, strict=True)]
        metrics["skills"] = len(library.live())
        run.log("metrics.jsonl", step, metrics)
        run.log("samples.jsonl", step, *(episode.readable() for episode in episodes[:2]))
        save_checkpoint(run, step, library, {"costs": known, "evidence": asdict(evidence)})
        journal.clear()
        result = f"{flags.reward} {metrics[flags.reward]:4.0%}  cut {metrics['cut_replies']:4.0%}"
        print(f"step {step:>3}/{flags.steps}  {result}  skills {metrics['skills']}  {budget}")
    return step


def _train_and_valid(benchmark: Benchmark, limit: int | None) -> tuple[list[Task], list[Task]]:
    """A benchmark without validation tasks of its own gives every fifth training task."""
    train = choose_tasks(benchmark, benchmark.train_split, None)
    split = benchmark.valid_split
    try:
        lack = None if benchmark.tasks(split) else "it is empty"
    except (UserError, KeyError) as error:  # how a benchmark, or its dict of splits, says that it has no such split
        if isinstance(error, KeyError) and error.args != (split,):
            raise
        lack = f"{type(error).__name__}: {error}"
    if not lack:
        return train, choose_tasks(benchmark, split, limit)
    valid = train[::5][:limit]
    print(f"There is no split {split!r} ({lack}), so {len(valid)} training tasks are set aside to validate.")
    set_aside = set(valid)
    return [task for task in train if task not in set_aside] or train, valid


def _teachers_spending(flags: Evolve, models: Models, benchmark: Benchmark, size: float) -> costs.Spending:
    """A request shows several episodes. It is asked less while contenders wait, or when few tasks fail."""
    cycles = (flags.steps - 1) // flags.forge_every
    tries = flags.lessons * flags.teacher_tries * (models.run.form.max_turns or benchmark.max_turns)
    requests = flags.lessons + (flags.mutations if flags.promotion == "uses" else 0)
    spending = models.teacher_spending(flags, flags, cycles * (requests + tries), 3 * size)
    return replace(spending, fewest_calls=0)


def _cost_of_an_episode(
    flags: Evolve, models: Models, benchmark: Benchmark, test: list[Task], given: Library
) -> list[float]:
    """Calls and tokens, from the first few episodes of the test. They are kept, and not paid for again."""
    jobs = evaluation_jobs(test, given, models.run.form.top_k, flags.seed)
    jobs = jobs[:: math.ceil(len(jobs) / SAMPLED)]
    spent = models.budget.spent()
    benchmark.begin_step(0)
    models.journal.restore(jobs, models.journal.play_here(benchmark, jobs, models.player, models.run.form))
    return [(now - before) / len(jobs) for now, before in zip(models.budget.spent(), spent, strict=True)]


def _require_budget(flags: Evolve, at_first: int, once: int, cost: list[float]) -> None:
    """For the first evaluations, the steps up to one cycle, a step that tests its skills, and the last evaluation."""
    step = flags.tasks_per_step * flags.group_size
    episodes = at_first + flags.forge_every * step + RESERVE * (step + once) + flags.lessons * (1 + flags.teacher_tries)
    limits = {"--max-calls": flags.max_calls, "--max-total-tokens": flags.max_total_tokens}
    for (name, limit), each in zip(limits.items(), cost, strict=True):
        if episodes * each > limit:
            raise UserError(
                f"{name} {limit} is too small for one forging cycle, which takes {episodes * each:,.0f} or more:"
                " raise it and use --resume, or lower --limit or --tasks-per-step"
            )


def report_changes(folder: Path, diff: str) -> None:
    files.write_text(folder / "changes.diff", diff)
    print(printable(diff) or "No skill has changed.")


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
    if not library.skills and (flags.library == "fixed" or not flags.asks_teacher):
        raise UserError("there are no skills, and no teacher is asked for any: give --skills, or let it write them")
    library.extra["top_k"] = form.top_k or None
    library.rank_by(flags.min_uses, moving_average=flags.fitness == "average")
    warn_of_stray_types(library, train)
    models = Models(run, limits=flags, judging=flags)
    models.check_judge(benchmark)
    has_teacher = flags.library != "fixed" and flags.asks_teacher
    once = len(test) + (0 if valid == test else len(valid))  # the episodes that judge one library
    at_first = once + (len(test) if library.live() else 0)
    must_afford_a_cycle = has_teacher and not checkpoint and flags.steps > flags.forge_every
    if flags.dry_run:
        size = costs.first_prompt_tokens(benchmark, form, train, library)
        episodes = at_first + flags.steps * flags.tasks_per_step * flags.group_size + once
        teacher = [_teachers_spending(flags, models, benchmark, size)] if has_teacher else []
        models.print_plan(models.agent_spending(flags, benchmark, episodes, size) + teacher)
    if must_afford_a_cycle:
        _require_budget(flags, at_first, once, cost=[1, 1])
    if flags.dry_run or run.finished("comparison.json"):
        return

    models.connect(flags, benchmark, teacher_flags=flags if has_teacher else None)
    budget = models.budget
    run.start(agent_precision=agent_precision(flags))
    print(f"The budget is {flags.max_calls:,} calls and {flags.max_total_tokens:,} tokens.")

    def evaluate(name: str, tasks: list[Task], shown: Library) -> list[Episode]:
        """These episodes reach neither fitness nor the teacher."""
        benchmark.begin_step(0)  # all evaluations play the same world
        name = name.removeprefix("valid-") if valid == test else name
        return models.play_and_store(
            name, benchmark, evaluation_jobs(tasks, shown, form.top_k, flags.seed), "evaluating"
        )

    if not checkpoint:
        run.save_snapshot(0, library)
    given = Library.load(run.folder / GIVEN)
    given.embedder = form.embedder
    if must_afford_a_cycle and not (run.folder / "before.jsonl").exists():
        _require_budget(flags, at_first, once, _cost_of_an_episode(flags, models, benchmark, test, given))
    before = evaluate("before", test, given)
    valid_before = evaluate("valid-before", valid, given)
    evaluation_cost = budget.spent()
    no_skills = evaluate("no-skills", test, Library()) if given.live() else before
    if not checkpoint:
        step_cost = [spent * flags.tasks_per_step * flags.group_size / once for spent in evaluation_cost]
        given.save(run.folder / saved.LIBRARY)
        save_checkpoint(run, 0, library, {"costs": {"evaluation": evaluation_cost, "step": step_cost}, "evidence": {}})
    step = _forge_within_budget(flags, benchmark, train, library, models, forge_library)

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
    report_changes(run.folder, edits.diff(given, library if accepted else given))
    facts = {"validation": validation, "accepted": accepted, "split": split, "steps": step, "usage": budget.used}
    _report(run, flags, {"no_skills": no_skills, "before": before, "after": after}, facts)
    models.journal.clear()
