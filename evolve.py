"""Write and improve a library without training, for any frozen model: local, or behind an OpenAI-compatible URL.

    python forge.py seed --env my_env.py --model URL --out runs/seed
    python forge.py evolve --env my_env.py --model URL --skills runs/seed/skills.json --out runs/evolve

Both are ours. `evolve` is the loop of train_grpo.py without the update.
"""

import random
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import envs
import forge
import train_grpo
from skillforge import files, inputs, intervals, ranks, saved, scores
from skillforge.agent.budget import Budget, Limits
from skillforge.agent.chat import connect_teacher, frozen_agent
from skillforge.agent.playing import play_each_once, play_on_all_ranks
from skillforge.agent.rollout import Job, Player
from skillforge.benchmark import Benchmark
from skillforge.command_line import launch
from skillforge.episodes import Episode, Task
from skillforge.errors import UserError
from skillforge.flags import TeacherFlags, settle
from skillforge.library.evidence import Evidence
from skillforge.library.growth import seed_request
from skillforge.library.news import describe_replies
from skillforge.library.store import Library
from skillforge.library.table import describe_library, describe_winners
from skillforge.randomness import derive_seed, draw_tasks
from skillforge.ranges import AtLeastOne, AtLeastZero
from skillforge.replies import Chat
from skillforge.runs import Run

RESERVE = 1.5  # of what the first evaluation cost, kept back for the second, whose prompts and episodes can be longer


@dataclass(kw_only=True)
class Seed(Limits, TeacherFlags):
    """A teacher distils a first library from wins and failures on training tasks, played without skills."""

    MAIN_FLAGS = "out resume env data model api_model teacher episodes general per_type"

    episodes: AtLeastOne = 100
    """Training episodes to play."""
    general: AtLeastZero = 8
    """General skills to ask for."""
    per_type: AtLeastZero = 3
    """Skills to ask for about each task type, if there are several."""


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
    """Compare on only this many tasks, spread evenly over the split."""


def connect(run: Run, flags: Seed | Evolve, teaching: bool = True) -> tuple[Player, Chat, Budget]:
    """The agent and its teacher, on one budget. --teacher policy means that the agent teaches itself."""
    if ranks.count() > 1:
        raise UserError("this command runs in one process: start it with python, not torchrun")
    teacher = connect_teacher(flags) if teaching and flags.teacher != "policy" else None
    player, own_chat = frozen_agent(flags)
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
        wins = [episode for episode in shuffled if episode.success]
        failures = [episode for episode in shuffled if not episode.success]
        request = seed_request(environment, task_type, wins[:2] + failures[:3])
        requests.append((f"{instructions}\n\n{request}".lstrip(), {"title": "Lesson", "task_type": task_type}))
    return requests


def run_seed(flags: Seed) -> None:
    """The episodes are kept, so that --resume after a teacher's failure does not play them again."""
    settle(flags)
    if flags.skills:
        raise UserError("seed writes a library from nothing: drop --skills, or improve them with `forge.py evolve`")
    run = Run(flags)
    benchmark = envs.from_flags(flags)
    tasks = draw_tasks(benchmark.tasks(benchmark.train_split), 0, flags.episodes, derive_seed(flags.seed, "seed"))
    if flags.dry_run or run.finished(saved.LIBRARY):
        return
    player, chat, budget = connect(run, flags)
    run.start()
    kept = run.folder / "episodes.jsonl"
    if not kept.exists():
        jobs = [Job(task, [], derive_seed(flags.seed, "seed", number)) for number, task in enumerate(tasks)]
        played = play_on_all_ranks(benchmark, jobs, player, flags, "playing")
        files.write_jsonl(kept, map(Episode.readable, played))
    episodes = inputs.read_episodes(kept)
    print(f"won {scores.success_rate(episodes):.1%} of {len(episodes)} training episodes without skills")

    library = Library(extra={"note": "Model-written, from training episodes."})
    requests = seed_requests(benchmark.name, episodes, flags, benchmark.instructions)
    exchanges = forge.write_skills(library, flags, 0, chat, requests, "seeded")
    run.log("teacher.jsonl", 0, *exchanges)
    print(describe_replies(exchanges))
    if not library.skills:
        raise UserError(f"the teacher wrote no usable skill (see {run.folder}/teacher.jsonl): --resume with another")
    library.save(run.folder / saved.LIBRARY)
    print(*describe_library(library), budget, f"The library is {run.folder / saved.LIBRARY}", sep="\n")


def held_out(
    path: Path, benchmark: Benchmark, tasks: list[Task], library: Library, player: Player, flags: Evolve
) -> list[Episode]:
    """Played once and kept. They reach neither fitness nor the teacher."""
    if not path.exists():
        files.write_jsonl(path, map(Episode.readable, play_each_once(benchmark, tasks, library, player, flags)))
    return inputs.read_episodes(path)


def save_checkpoint(run: Run, step: int, library: Library, state: dict[str, Any]) -> None:
    with files.whole_folder(run.folder / "checkpoints" / f"step-{step:06d}") as folder:
        library.save(folder / saved.LIBRARY)
        files.write_json(folder / "state.json", state)
    run.drop_checkpoints(keep=1)
    library.save(run.folder / saved.LIBRARY)


def _forge_within_budget(
    run: Run, flags: Evolve, benchmark: Benchmark, library: Library, player: Player, chat: Chat, budget: Budget
) -> int:
    """From the last checkpoint on. Returns the step that it reached."""
    train = benchmark.tasks(benchmark.train_split)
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
        episodes = play_on_all_ranks(benchmark, train_grpo.draw_jobs(train, library, step, flags), player, flags)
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
        print(f"step {step:>3}/{flags.steps}  success {metrics['success']:4.0%}  skills {metrics['skills']}  {budget}")
    return step


def run_evolve(flags: Evolve) -> None:
    settle(flags)
    if flags.fitness == "lift" and (flags.group_size < 2 or flags.top_k == 0):
        raise UserError("lift compares episodes with and without a skill: use --group-size 2 and --top-k 1, or more")
    if flags.promotion == "contest" and flags.group_size < 2:
        print("warning: a contest needs --group-size 2 or more, so new skills are promoted by their uses")
        flags = replace(flags, promotion="uses")
    run = Run(flags)
    benchmark = envs.from_flags(flags)
    train = inputs.choose_tasks(benchmark, benchmark.train_split, None)
    split = flags.split or benchmark.test_split
    test = inputs.choose_tasks(benchmark, split, flags.limit)
    checkpoint, _ = run.last_checkpoint()
    library = inputs.load_library(flags, benchmark, checkpoint)
    if not library.skills:
        raise UserError("there are no skills to improve: give --skills, or write some with `forge.py seed`")
    library.rank_by(flags.min_uses, moving_average=flags.fitness == "average")
    inputs.warn_of_stray_types(library, train)
    if flags.dry_run:
        return

    player, chat, budget = connect(run, flags, teaching=flags.library != "fixed" and flags.asks_teacher)
    run.start()
    print(f"The budget is {flags.max_calls:,} calls and {flags.max_total_tokens:,} tokens.")
    before = held_out(run.folder / "before.jsonl", benchmark, test, library, player, flags)
    if not checkpoint:
        run.save_snapshot(0, library)
        step_cost = [spent * flags.tasks_per_step * flags.group_size / len(test) for spent in budget.spent()]
        save_checkpoint(run, 0, library, {"costs": {"evaluation": budget.spent(), "step": step_cost}, "evidence": {}})
    step = _forge_within_budget(run, flags, benchmark, library, player, chat, budget)

    benchmark.begin_step(0)  # both evaluations play the same world
    after = before
    if step:
        after = held_out(run.folder / f"after-{step:06d}.jsonl", benchmark, test, library, player, flags)
    results = {"before": intervals.with_interval(before), "after": intervals.with_interval(after)}
    difference = intervals.paired([before], [after])
    facts = {"difference": asdict(difference), "split": split, "steps": step, "usage": budget.used}
    files.write_json(run.folder / "comparison.json", results | facts)
    print("", *describe_library(library), *describe_winners(library), "", budget, sep="\n")
    rates = f"before {results['before']['success']:.1%}, after {results['after']['success']:.1%}"
    print(f"On {len(test)} tasks of {split}: {rates}. In points: {difference}")


COMMANDS = {Seed: run_seed, Evolve: run_evolve}

if __name__ == "__main__":
    launch(COMMANDS, __doc__)
