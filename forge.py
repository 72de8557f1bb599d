"""The life of a skill (SkillForge, arXiv 2610.09832), and the commands that work on a library.

    python forge.py pre-retire --env alfworld --model MODEL --skills FILE --out DIR
    python forge.py cycle --skills FILE --out FILE --max-mutations 0
    python forge.py show FILE
    python forge.py seed ...       python forge.py evolve ...       without training: see skillforge/frozen/
    python forge.py export FILE_OR_RUN --to {agent-skills,furnace} --out DIR

A skill goes from trial to active to stable, and leaves only from active. train_grpo.py runs `cycle` as it trains.
The thresholds are flags: `Rules` in skillforge/config.py. Lessons, lift and the contest are ours: see
skillforge/lessons.py and skillforge/trials.py.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

import envs
from skillforge import files, ranks, saved, stats, trials
from skillforge.benchmark import Benchmark, choose_tasks
from skillforge.chat import agent_precision, connect_teacher
from skillforge.config import (
    AtLeastOne,
    AtLeastZero,
    ContestRules,
    ModelFlags,
    PromptFlags,
    Rules,
    RunFlags,
    TeacherFlags,
    ZeroToOne,
    launch,
    prompt_form,
    settle,
)
from skillforge.episodes import Episode, Task, UserError
from skillforge.frozen import evolve, seed
from skillforge.journal import Journal
from skillforge.lessons import Lessons, Practice, child_of
from skillforge.prompts import Tokens
from skillforge.rollout import Job, ModelPlayer, require_complete
from skillforge.runs import Run
from skillforge.skills import Library, Skill, describe_events, describe_library, describe_winners, warn_of_stray_types
from skillforge.stages import latest_library, pre_retirement_episodes
from skillforge.stats import derive_seed, draw_tasks
from skillforge.teacher import Evidence, Teacher, describe_replies, evidence_request, growth_requests, mutation_request
from skillforge.tools import declarations

Record = dict[str, Any]


def fitness(skill: Skill, rules: Rules) -> float:
    """The paper's f."""
    return skill.fitness(rules.min_uses, rules.fitness == "average")


def promote(library: Library, rules: Rules, step: int) -> None:
    for skill in library.in_state("trial"):
        if skill.uses >= rules.promote_uses:
            library.move(skill, "active", step, "promoted")


def demote(library: Library, rules: Rules, step: int) -> None:
    for skill in library.in_state("stable"):
        if fitness(skill, rules) < rules.demote_below:
            library.move(skill, "active", step, "demoted")


def retire(library: Library, rules: Rules, step: int) -> None:
    failing = []
    for skill in library.in_state("active"):
        uses_needed = rules.retire_child_uses if skill.generation else rules.retire_seed_uses
        if skill.uses >= uses_needed and fitness(skill, rules) < rules.retire_below:
            failing.append(skill)
    for skill in sorted(failing, key=lambda skill: fitness(skill, rules))[: rules.max_retirements]:
        library.move(skill, "retired", step, "low fitness")


def stabilise(library: Library, rules: Rules, step: int) -> None:
    for skill in library.in_state("active"):
        if fitness(skill, rules) >= rules.stable_above and skill.uses >= rules.stable_uses:
            library.move(skill, "stable", step, "stabilised")


def draw_parents(library: Library, rules: Rules, rng: random.Random) -> list[Skill]:
    """Distinct skills of middling fitness, or under lift those that stay undecided. The weaker ones more often."""

    def middling(skill: Skill) -> bool:
        if rules.fitness == "lift":
            return skill.uses >= rules.stable_uses and skill.lift.harm <= rules.retire_harm
        return skill.uses >= rules.min_uses and rules.retire_below <= fitness(skill, rules) <= rules.stable_above

    def weight(skill: Skill) -> float:
        """`weak` is the paper's rule, and the others are its ablations."""
        f = fitness(skill, rules)
        return {"weak": 1 - f, "inverse": 1 / max(f, 0.01), "uniform": 1, "uses": skill.uses}[rules.parents]

    pool = [skill for skill in library.in_state("active") if middling(skill) and fitness(skill, rules) < 1]
    if rules.parents == "uses":
        pool = [skill for skill in library.live() if skill.uses]
    parents: list[Skill] = []
    while pool and len(parents) < rules.mutations:
        parents += rng.choices(pool, weights=[weight(skill) for skill in pool])
        pool.remove(parents[-1])
    return parents


def mutate(
    library: Library, rules: Rules, step: int, teacher: Teacher, environment: str, evidence: Evidence
) -> list[Record]:
    """The parent stays, and its child starts on trial."""
    requests = []
    for parent in draw_parents(library, rules, random.Random(derive_seed(teacher.seed, "parents", step))):
        if rules.teacher_request == "paper":
            text = mutation_request(environment, parent, fitness(parent, rules), evidence.of_skill.get(parent.id, []))
        else:
            text = evidence_request(environment, library, evidence, parent, rules.max_failures)
        requests.append((text, child_of(parent)))
    return teacher.write_skills(library, step, requests, "mutation")


def cap(library: Library, rules: Rules, step: int) -> None:
    def merit(skill: Skill) -> float:
        return skill.lift.z if rules.fitness == "lift" else fitness(skill, rules)

    excess = max(0, len(library.live()) - rules.cap)
    for skill in sorted(library.in_state("active"), key=merit)[:excess]:
        library.move(skill, "retired", step, "cap")


def cycle(
    library: Library,
    rules: Rules,
    step: int,
    teacher: Teacher | None = None,
    environment: str = "",
    evidence: Evidence | None = None,
    practice: Practice | None = None,
) -> list[Record]:
    """The six operations, in the paper's order. Returns what the teacher was asked and what came of it."""
    promote(library, rules, step)
    if rules.promotion == "contest":
        trials.settle_contests(library, rules, step)
    if rules.fitness == "lift":
        trials.judge_by_lift(library, rules, step)
    else:
        demote(library, rules, step)
        if rules.retire:
            retire(library, rules, step)
        stabilise(library, rules, step)
    exchanges = []
    evidence = evidence or Evidence()
    if teacher and rules.promotion == "uses":
        exchanges += mutate(library, rules, step, teacher, environment, evidence)
    if teacher and rules.lessons:  # ours, and off by default
        exchanges += Lessons(library, rules, step, teacher, environment, evidence, practice or Practice()).write()
    if rules.retire:
        cap(library, rules, step)
    if rules.promotion == "contest":
        trials.replace_retired_rivals(library)
    return exchanges


def append_only(
    library: Library, rules: Rules, step: int, teacher: Teacher | None, environment: str, evidence: Evidence
) -> list[Record]:
    """SkillRL's rule, as an ablation: a task type that is mostly lost gets up to three skills, and nothing leaves."""
    promote(library, rules, step)
    requests = growth_requests(environment, evidence, rules.retire_below, rules.mutations)
    return teacher.write_skills(library, step, requests, "appended") if teacher else []


def forge_library(
    run: Run,
    library: Library,
    rules: Rules,
    step: int,
    teacher: Teacher | None,
    benchmark: Benchmark,
    train: list[Task],
    evidence: Evidence,
    append: bool = False,
) -> tuple[Library, dict[str, int]]:
    """One cycle in the course of a run, printed and logged. Returns the library and counts of the teacher's replies."""
    known = len(library.events)
    evidence.instructions = benchmark.instructions
    if append:
        exchanges = append_only(library, rules, step, teacher, benchmark.name, evidence)
    else:
        practice = Practice.of(benchmark, trials.Goals(train), run.form)
        exchanges = cycle(library, rules, step, teacher, benchmark.name, evidence, practice)
    for line in describe_events(library, library.events[known:]):
        ranks.say(line)
    if exchanges:
        ranks.say(describe_replies(exchanges))

    rate = fmean(chain(*evidence.outcomes.values()))
    retires_by_success = not append and rules.retire and rules.fitness != "lift"
    if retires_by_success and library.skills and rate < rules.retire_below:
        ranks.say(f"warning: at {rate:.0%} success even good skills fall below --retire-below; try --fitness lift")
    return library, run.log_cycle(step, library, known, exchanges)


# --- Pre-retirement: the untrained model tries the seed skills, and the worst ones leave ---


@dataclass(kw_only=True)
class PreRetire(RunFlags, ModelFlags, PromptFlags):
    """Play training tasks with the seed library and retire its worst skills. The episodes feed train_sft.py."""

    MAIN_FLAGS = "out resume env data model skills episodes"

    episodes: AtLeastOne = 500
    """Training episodes to play."""
    pre_retire_below: ZeroToOne = 0.3
    """A skill is retired only if the share of its uses that succeeded is below this."""
    pre_retire_uses: AtLeastZero = 3
    """A skill is retired only if it has at least this many uses."""
    significance: ZeroToOne = 0.05
    """A skill is retired only if it is below its task types' success at this level (one-sided binomial). 1: always."""
    max_pre_retired: AtLeastZero | None = 3
    """The most skills to retire, lowest first. None: no limit. 0: no pre-retirement."""
    stable_above: ZeroToOne = 0.7
    """A surviving skill starts stable if at least this share of its uses succeeded, and otherwise active."""


def pre_retire(library: Library, episodes: list[Episode], flags: PreRetire) -> None:
    """The two guards are ours: a weak model scores under 0.3 with every skill, and would empty the library."""
    from scipy.stats import binomtest

    wins: dict[str, float] = defaultdict(int)  # by skill id
    chances = defaultdict(list)  # by skill id: for each of its episodes, the success rate of that task's type
    for group in stats.by_type(episodes).values():
        rate = stats.mean_outcome(group)
        for episode in group:
            for skill_id in episode.skill_ids:
                wins[skill_id] += episode.outcome
                chances[skill_id].append(rate)

    def clearly_worse(skill: Skill) -> bool:
        if not chances[skill.id]:
            return flags.significance == 1
        whole_wins = math.ceil(wins[skill.id])  # graded scores vary less than wins: the test errs towards keeping
        test = binomtest(whole_wins, len(chances[skill.id]), fmean(chances[skill.id]), alternative="less")
        return test.pvalue <= flags.significance

    def ratio(skill: Skill) -> float:
        return skill.fitness(min_uses=1)

    tried = [skill for skill in library.live() if skill.uses >= flags.pre_retire_uses]
    failing = [skill for skill in tried if ratio(skill) < flags.pre_retire_below and clearly_worse(skill)]
    for skill in sorted(failing, key=ratio)[: flags.max_pre_retired]:
        library.move(skill, "retired", 0, "pre-retirement")
    for skill in library.live():
        state = "stable" if ratio(skill) >= flags.stable_above else "active"
        if state != skill.state:
            library.move(skill, state, 0, "pre-retirement")


def run_pre_retire(flags: PreRetire) -> None:
    settle(flags)
    form = prompt_form(flags, flags.model, flags.env, flags.skills)
    run = Run(flags, form)
    benchmark = run.watch(envs.from_flags(flags, flags.concurrency))
    library = run.load_library(benchmark)
    train = choose_tasks(benchmark, benchmark.train_split, None)
    tasks = draw_tasks(train, 0, flags.episodes, derive_seed(flags.seed, "pre-retire"))
    warn_of_stray_types(library, train)
    if flags.dry_run or run.finished("summary.json"):
        return
    tokens = Tokens(flags.model, form.think)
    from skillforge.sampler import load_sampler

    player = ModelPlayer(load_sampler(flags, form), tokens, form.temperature)
    run.start(agent_precision=agent_precision(flags))

    jobs = []
    for number, skills in enumerate(library.retrieve_for_training(tasks, form.top_k)):
        jobs.append(Job(tasks[number], skills, derive_seed(flags.seed, "pre-retire", number)))
    journal = Journal(run.folder, about=run.numbers(), with_rows=True)
    episodes = journal.play(benchmark, jobs, player, form, "pre-retirement")
    require_complete(episodes, flags.max_error_share)
    if ranks.rank() != 0:
        return
    known = len(library.events)
    library.credit(episodes)
    pre_retire(library, episodes, flags)

    library.save(run.folder / saved.LIBRARY)
    with_tokens = (episode.readable() | {"rows": [vars(row) for row in episode.rows]} for episode in episodes)
    files.write_jsonl(run.folder / "episodes.jsonl", with_tokens)
    to_read_the_ids = {"vocabulary": tokens.fingerprint(), "tools": declarations(benchmark)}
    files.write_json(run.folder / "summary.json", stats.figures(episodes) | to_read_the_ids)
    journal.clear()
    print(f"won {stats.success_rate(episodes):.1%} of {len(episodes)} training episodes")
    print(f"{stats.cut_replies(episodes):.1%} of the replies were cut off")
    print(*describe_events(library, library.events[known:]), sep="\n")


# --- The other commands ---


@dataclass(kw_only=True)
class Cycle(Rules, ContestRules, TeacherFlags, ModelFlags):
    """One forging cycle on a library file, by the counts that it holds."""

    MAIN_FLAGS = "skills out env failures_from teacher max_mutations"

    skills: Path
    """The library to forge. It is not changed."""
    out: Path
    """A new file for the result. The teacher's replies go beside it."""
    env: str = "an environment"
    """The environment's name, as the teacher is told it."""
    failures_from: Path | None = None
    """A pre-retirement folder, whose failed episodes the teacher sees."""


def run_cycle(flags: Cycle) -> None:
    settle(flags)
    library = Library.load(flags.skills)
    if flags.out.exists():
        raise UserError(f"--out {flags.out} exists: name a new file")
    evidence = Evidence()
    practice = Practice()
    if flags.failures_from:
        episodes = pre_retirement_episodes(flags.failures_from)
        evidence.add(episodes, flags.max_failures)
        practice.goals = trials.Goals(list(dict.fromkeys(episode.task for episode in episodes)))
    teacher = connect_teacher(flags, model_flags=flags) if flags.asks_teacher else None
    known = len(library.events)
    step = max((event["step"] for event in library.events), default=0) + 1
    exchanges = cycle(library, flags, step, teacher, flags.env, evidence, practice)
    if exchanges and all(exchange["outcome"] == "failed" for exchange in exchanges):
        raise UserError(f"the teacher has answered no call ({exchanges[-1]['cause']}): check it")
    library.save(flags.out)
    if exchanges:
        files.append_jsonl(flags.out.with_suffix(".teacher.jsonl"), exchanges)
    print("\n".join(describe_events(library, library.events[known:])) or "nothing changed")


@dataclass
class Show:
    """Print a library, best first."""

    file: tyro.conf.Positional[Path]
    """A skills file, or a folder: a model's, a run's, or one of Agent Skills."""
    events: bool = False
    """Also print the library's history."""


def run_show(flags: Show) -> None:
    library = latest_library(flags.file)
    print(*describe_library(library), *describe_winners(library), sep="\n")
    if flags.events:
        for event, line in zip(library.events, describe_events(library, library.events), strict=True):
            print(f"step {event['step']:>4}{line}")


def run_seed(flags: seed.Seed) -> None:
    seed.main(flags, envs.from_flags)


def run_evolve(flags: evolve.Evolve) -> None:
    evolve.main(flags, envs.from_flags, forge_library)


if __name__ == "__main__":
    from skillforge.reporting.export import Export, run_export

    commands: dict[Any, Callable[..., None]] = {PreRetire: run_pre_retire, Cycle: run_cycle, Show: run_show}
    launch(commands | {seed.Seed: run_seed, evolve.Evolve: run_evolve, Export: run_export}, __doc__)
