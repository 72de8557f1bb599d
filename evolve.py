"""Improve a library without training (ours), for any frozen model: local, or behind an OpenAI-compatible URL.

    python forge.py evolve --env my_env.py --model URL --skills runs/seed/skills.json --out runs/evolve

It is the loop of train_grpo.py without the update. seed_library.py writes a library to start from.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import envs
import train_grpo
from one_cycle import Cycle, run_cycle
from seed_library import Seed, connect, run_seed
from skillforge import files, inputs, intervals, readers, saved, scores
from skillforge.agent import troubles
from skillforge.agent.api import Refused
from skillforge.agent.budget import Budget, Limits
from skillforge.agent.journal import Journal
from skillforge.agent.playing import play_each_once
from skillforge.agent.rollout import Player
from skillforge.benchmark import Benchmark
from skillforge.command_line import launch
from skillforge.episodes import Episode, Task
from skillforge.errors import UserError
from skillforge.flags import settle
from skillforge.library.evidence import Evidence
from skillforge.library.store import Library
from skillforge.library.table import describe_library, describe_winners
from skillforge.ranges import AtLeastOne
from skillforge.replies import Chat
from skillforge.runs import Run

RESERVE = 1.5  # of what the first evaluations cost, kept back for the last, whose prompts and episodes can be longer


@dataclass(kw_only=True)
class Evolve(Limits, train_grpo.Forging):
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
    journal: Journal | None = None,
) -> list[Episode]:
    """Played once and kept, but for those that ended in an error. They reach neither fitness nor the teacher."""
    journal = journal or Journal(path.parent)
    done = {episode.task: episode for episode in scores.scored(inputs.read_episodes(path))} if path.exists() else {}
    missing = [task for task in tasks if task not in done]
    if not missing:
        return [done[task] for task in tasks]
    done.update(zip(missing, play_each_once(benchmark, missing, library, player, flags, 1, journal.play), strict=True))
    episodes = [done[task] for task in tasks]
    troubles.require_complete(episodes, flags.max_error_share)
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
    connection: tuple[Player, Chat, Budget],
    journal: Journal,
) -> int:
    """From the last checkpoint on. Returns the step that it reached."""
    player, chat, budget = connection
    _, step = run.last_checkpoint()
    state = readers.read_json(saved.checkpoints(run.folder)[-1] / "state.json")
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
        episodes = journal.play(benchmark, train_grpo.draw_jobs(train, library, step, flags), player, flags)
        troubles.require_complete(episodes, flags.max_error_share, kind=Refused.__name__)
        train_grpo.credit(library, episodes, flags)
        evidence.add(episodes, flags.max_failures)
        metrics = scores.figures(episodes)
        if flags.library != "fixed" and step % flags.forge_every == 0:
            teacher = chat if step < flags.steps else None  # a child of the last step would be compared untried
            _, counts = train_grpo.forge_library(run, flags, step, library, teacher, benchmark, evidence)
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
    train = inputs.choose_tasks(benchmark, benchmark.train_split, None)
    try:
        return train, inputs.choose_tasks(benchmark, benchmark.valid_split, limit)
    except Exception:  # each benchmark has its own way to say so
        valid = train[::5][:limit]
        print(f"There is no split {benchmark.valid_split!r}, so {len(valid)} training tasks are set aside to validate.")
        set_aside = set(valid)
        return [task for task in train if task not in set_aside] or train, valid


def _report(run: Run, flags: Evolve, played: dict[str, list[Episode]], facts: dict[str, Any]) -> None:
    """`played` has the test episodes of no_skills, before and after."""
    results = {name: intervals.with_interval(episodes) for name, episodes in played.items()}
    difference = intervals.paired([played["before"]], [played["after"]], flags.reward)
    over_none = intervals.paired([played["no_skills"]], [played["after"]], flags.reward)
    facts = facts | {"difference": asdict(difference), "over_no_skills": asdict(over_none), "reward": flags.reward}
    facts["incomplete"] = any(result["errors"] for result in results.values())
    files.write_json(run.folder / "comparison.json", results | facts)
    rates = ", ".join(f"{name.replace('_', ' ')} {result[flags.reward]:.1%}" for name, result in results.items())
    unit = "In points" if flags.reward == "success" else "Paired"
    print(f"On {len(played['after'])} tasks of {facts['split']}: {rates}. {unit}: {difference}")
    print(f"Over no skills: {over_none}")
    if facts["incomplete"]:
        print("INCOMPLETE: these figures leave out the episodes that ended in an error. --resume plays those again")


def run_evolve(flags: Evolve) -> None:
    settle(flags)
    if flags.fitness == "lift" and (flags.group_size < 2 or flags.top_k == 0):
        raise UserError("lift compares episodes with and without a skill: use --group-size 2 and --top-k 1, or more")
    if flags.promotion == "contest" and flags.group_size < 2:
        print("warning: a contest needs --group-size 2 or more, so new skills are promoted by their uses")
        flags = replace(flags, promotion="uses")
    run = Run(flags)
    benchmark = run.watch(envs.from_flags(flags))
    train, valid = _train_and_valid(benchmark, flags.limit)
    split = flags.split or benchmark.test_split
    test = inputs.choose_tasks(benchmark, split, flags.limit)
    checkpoint, _ = run.last_checkpoint()
    library = inputs.load_library(flags, benchmark, checkpoint)
    if not library.skills:
        raise UserError("there are no skills to improve: give --skills, or write some with `forge.py seed`")
    library.rank_by(flags.min_uses, moving_average=flags.fitness == "average")
    inputs.warn_of_stray_types(library, train)
    if flags.dry_run or run.finished("comparison.json"):
        return

    journal = Journal(run.folder)
    player, chat, budget = connect(run, flags, flags.library != "fixed" and flags.asks_teacher, journal)
    run.start()
    print(f"The budget is {flags.max_calls:,} calls and {flags.max_total_tokens:,} tokens.")

    def evaluate(name: str, tasks: list[Task], shown: Library) -> list[Episode]:
        benchmark.begin_step(0)  # all evaluations play the same world
        name = name.removeprefix("valid-") if valid == test else name
        return held_out(run.folder / f"{name}.jsonl", benchmark, tasks, shown, player, flags, journal)

    if not checkpoint:
        run.save_snapshot(0, library)
    given = Library.load(run.folder / "libraries" / "step-000000.json")
    given.embedder = flags.embedder
    before = evaluate("before", test, given)
    valid_before = evaluate("valid-before", valid, given)
    evaluation_cost = budget.spent()
    no_skills = evaluate("no-skills", test, Library())
    if not checkpoint:
        played = len(test) if valid == test else len(test) + len(valid)
        step_cost = [spent * flags.tasks_per_step * flags.group_size / played for spent in evaluation_cost]
        given.save(run.folder / saved.LIBRARY)
        save_checkpoint(run, 0, library, {"costs": {"evaluation": evaluation_cost, "step": step_cost}, "evidence": {}})
    step = _forge_within_budget(run, flags, benchmark, train, library, (player, chat, budget), journal)

    # The forged library is handed back only if it does no worse on the validation tasks.
    valid_after = evaluate(f"valid-after-{step:06d}", valid, library) if step else valid_before
    accepted = intervals.paired([valid_before], [valid_after], flags.reward).mean > -1e-9
    after = evaluate(f"after-{step:06d}", test, library) if step and accepted else before
    (library if accepted else given).save(run.folder / saved.LIBRARY)

    validation = {"before": scores.mean_outcome(valid_before), "after": scores.mean_outcome(valid_after)}
    print("", *describe_library(library), *describe_winners(library), "", budget, sep="\n")
    print(f"On {len(valid)} validation tasks: given {validation['before']:.1%}, forged {validation['after']:.1%}.")
    if not accepted:
        print(f"So {saved.LIBRARY} is the library that was given. The forged one is {run.folder / saved.FORGED}")
    facts = {"validation": validation, "accepted": accepted, "split": split, "steps": step, "usage": budget.used}
    _report(run, flags, {"no_skills": no_skills, "before": before, "after": after}, facts)


COMMANDS = {Seed: run_seed, Evolve: run_evolve, Cycle: run_cycle}

if __name__ == "__main__":
    launch(COMMANDS, __doc__)
