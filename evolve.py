"""Write and improve a library without training, for any frozen model: local, or behind an OpenAI-compatible URL.

    python forge.py seed --env my_env.py --model URL --out runs/seed
    python forge.py evolve --env my_env.py --model URL --skills runs/seed/skills.json --out runs/evolve

Both are ours. `evolve` is the loop of train_grpo.py without the update.
"""

import random
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import envs
import forge
import train_grpo
from skillforge import files, ranks, saved, scores, teacher
from skillforge.budget import Budget, Limits
from skillforge.chat import Chat, frozen_agent
from skillforge.episodes import Benchmark, Episode, Task
from skillforge.errors import UserError
from skillforge.flags import launch
from skillforge.rollout import Job, Player, derive_seed, draw_tasks
from skillforge.runs import Run, load_library, warn_of_stray_types
from skillforge.skills import Library

RESERVE = 1.5  # of what the first evaluation cost, kept back for the second, whose prompts and episodes can be longer


@dataclass(kw_only=True)
class Seed(Limits, teacher.TeacherFlags):
    """A teacher distils a first library from wins and failures on training tasks, played without skills."""

    episodes: int = 100
    """To play."""
    general: int = 8
    """General skills to ask for."""
    per_type: int = 3
    """Skills to ask for about each task type, if there are several."""


@dataclass(kw_only=True)
class Evolve(Limits, train_grpo.Forging):
    """Play, credit and forge with a frozen model, then compare the library before and after on held-out tasks."""

    fitness: Literal["ratio", "average", "lift"] = "lift"
    """lift: each skill's effect. ratio: the paper's C/U. average: its moving average."""
    steps: int = 40
    """Each plays one batch. Fewer are played if the budget would not leave enough for the comparison."""
    tasks_per_step: int = 8
    """Groups in a batch."""
    forge_every: int = 5
    """Steps between cycles."""
    split: str | None = None
    """To compare on. Default: the benchmark's test split."""
    limit: int | None = None
    """Only this many of its tasks."""


def connect(run: Run, flags: Seed | Evolve, teaching: bool = True) -> tuple[Player, Chat, Budget]:
    """The agent and its teacher, on one budget. --teacher policy means that the agent teaches itself."""
    if ranks.count() > 1:
        raise UserError("this command runs in one process: start it with python, not torchrun")
    other = teacher.connect(flags) if teaching and flags.teacher != "policy" else None
    player, own = frozen_agent(flags)
    budget = Budget(flags, run.folder / "usage.json")
    return budget.player(player), budget.chat(other or own), budget


def seed_requests(environment: str, episodes: list[Episode], flags: Seed) -> list[tuple[str, dict[str, Any]]]:
    """Each request shows other episodes: up to two wins and three failures."""
    rng, types = random.Random(derive_seed(flags.seed, "seed")), scores.by_type(episodes)
    wanted: list[tuple[str | None, list[Episode]]] = [(None, list(chain(*types.values())))] * flags.general
    wanted += [pair for pair in types.items() if len(types) > 1 and pair[0] for _ in range(flags.per_type)]
    requests = []
    for task_type, pool in wanted:
        shuffled = rng.sample(pool, len(pool))
        shown = [x for x in shuffled if x.success][:2] + [x for x in shuffled if not x.success][:3]
        request = teacher.seed_request(environment, task_type, shown)
        requests.append((request, {"title": "Lesson", "task_type": task_type}))
    return requests


def run_seed(flags: Seed) -> None:
    """The episodes are kept, so that --resume after a teacher's failure does not play them again."""
    if flags.skills:
        raise UserError("seed writes a library from nothing: drop --skills, or improve them with `forge.py evolve`")
    run, benchmark = Run(flags), envs.from_flags(flags)
    tasks = draw_tasks(benchmark.tasks(benchmark.train_split), 0, flags.episodes, derive_seed(flags.seed, "seed"))
    if flags.dry_run or run.finished(saved.LIBRARY):
        return
    player, chat, budget = connect(run, flags)
    run.start()
    if not (played := run.folder / "episodes.jsonl").exists():
        jobs = [Job(task, [], derive_seed(flags.seed, "seed", n)) for n, task in enumerate(tasks)]
        files.write_jsonl(
            played, map(Episode.readable, scores.play_on_all_ranks(benchmark, jobs, player, flags, "playing"))
        )
    episodes = list(map(Episode.from_json, files.read_jsonl(played)))
    print(f"won {scores.success_rate(episodes):.1%} of {len(episodes)} training episodes without skills")

    library = Library(extra={"note": "Model-written, from training episodes."})
    requests = seed_requests(benchmark.name, episodes, flags)
    exchanges = forge.write_skills(library, flags, 0, chat, requests, "seeded")
    run.log("teacher.jsonl", 0, *exchanges)
    print(forge.describe_replies(exchanges))
    if not library.skills:
        raise UserError(f"the teacher wrote no usable skill (see {run.folder}/teacher.jsonl): --resume with another")
    library.save(run.folder / saved.LIBRARY)
    print(*forge.describe_library(library), budget, f"The library is {run.folder / saved.LIBRARY}", sep="\n")


def held_out(
    path: Path, benchmark: Benchmark, tasks: list[Task], library: Library, player: Player, flags: Evolve
) -> list[Episode]:
    """Played once and kept. They reach neither fitness nor the teacher."""
    if not path.exists():
        files.write_jsonl(path, map(Episode.readable, scores.play_each_once(benchmark, tasks, library, player, flags)))
    return list(map(Episode.from_json, files.read_jsonl(path)))


def save_checkpoint(run: Run, step: int, library: Library, state: dict[str, Any]) -> None:
    with files.whole_folder(run.folder / "checkpoints" / f"step-{step:06d}") as folder:
        library.save(folder / saved.LIBRARY)
        files.write_json(folder / "state.json", state)
    run.drop_checkpoints(keep=1)
    library.save(run.folder / saved.LIBRARY)


def run_evolve(flags: Evolve) -> None:
    if flags.fitness == "lift" and (flags.group_size < 2 or flags.top_k == 0):
        raise UserError("lift compares episodes with and without a skill: use --group-size 2 and --top-k 1, or more")
    run, benchmark = Run(flags), envs.from_flags(flags)
    train = scores.choose_tasks(benchmark, benchmark.train_split, None)
    split = flags.split or benchmark.test_split
    test = scores.choose_tasks(benchmark, split, flags.limit)
    checkpoint, step = run.last_checkpoint()
    library = load_library(flags, benchmark, checkpoint)
    if not library.skills:
        raise UserError("there are no skills to improve: give --skills, or write some with `forge.py seed`")
    warn_of_stray_types(library, train)
    if flags.dry_run:
        return
    player, chat, budget = connect(run, flags, teaching=flags.library != "fixed" and flags.mutations > 0)
    run.start()
    print(f"The budget is {flags.max_calls:,} calls and {flags.max_total_tokens:,} tokens.")
    before = held_out(run.folder / "before.jsonl", benchmark, test, library, player, flags)
    if not checkpoint:
        library.save(run.folder / "libraries" / "step-000000.json")
        costs = {
            "evaluation": budget.spent(),
            "step": [x * flags.tasks_per_step * flags.group_size / len(test) for x in budget.spent()],
        }
        save_checkpoint(run, 0, library, {"costs": costs, "evidence": {}})
    state = files.read_json(saved.checkpoints(run.folder)[-1] / "state.json")
    costs, evidence = state["costs"], forge.Evidence(**state["evidence"])

    while step < flags.steps:
        if not budget.allows(*(RESERVE * (x + y) for x, y in zip(costs["evaluation"], costs["step"], strict=True))):
            print(f"Stopping after step {step}: the rest of the budget is kept for the comparison.")
            break
        step, began = step + 1, budget.spent()
        benchmark.begin_step(step)
        episodes = scores.play_on_all_ranks(benchmark, train_grpo.draw_jobs(train, library, step, flags), player, flags)
        train_grpo.credit(library, episodes, flags)
        evidence.add(episodes, flags.max_failures)
        metrics = scores.figures(episodes)
        if flags.library != "fixed" and step % flags.forge_every == 0:
            teaching = chat if step < flags.steps else None  # a child of the last step would be compared untried
            metrics |= train_grpo.forge_library(run, flags, step, library, teaching, benchmark, evidence)[1]
            evidence.outcomes.clear()
        costs["step"] = [now - then for now, then in zip(budget.spent(), began, strict=True)]
        run.log("metrics.jsonl", step, metrics | {"skills": len(library.live())})
        run.log("samples.jsonl", step, *(episode.readable() for episode in episodes[:2]))
        save_checkpoint(run, step, library, {"costs": costs, "evidence": asdict(evidence)})
        print(
            f"step {step:>3}/{flags.steps}  success {metrics['success']:4.0%}  skills {len(library.live())}  {budget}"
        )

    benchmark.begin_step(0)  # both evaluations play the same world
    after = (
        held_out(run.folder / f"after-{step:06d}.jsonl", benchmark, test, library, player, flags) if step else before
    )
    results = {"before": scores.with_interval(before), "after": scores.with_interval(after)}
    difference = scores.paired([before], [after])
    facts = {"difference": asdict(difference), "split": split, "steps": step, "usage": budget.used}
    files.write_json(run.folder / "comparison.json", results | facts)
    print("", *forge.describe_library(library), "", budget, sep="\n")
    rates = "before {before[success]:.1%}, after {after[success]:.1%}".format(**results)
    print(f"On {len(test)} tasks of {split}: {rates}. In points: {difference}")


COMMANDS: dict[Any, Any] = {Seed: run_seed, Evolve: run_evolve}

if __name__ == "__main__":
    launch(COMMANDS, __doc__)
