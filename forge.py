"""The life of a skill (SkillForge, arXiv 2610.09832), and the commands that work on a library.

    python forge.py pre-retire --env alfworld --model MODEL --skills FILE --out DIR
    python forge.py cycle --skills FILE --out FILE --max-mutations 0
    python forge.py show FILE
    python forge.py seed ...       python forge.py evolve ...       without training: see evolve.py
    python forge.py export FILE_OR_RUN --to {agent-skills,furnace} --out DIR

A skill goes from trial to active to stable, and leaves only from active. train_grpo.py calls `cycle` as it trains.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import tyro

import envs
from skillforge import exports, files, lift, ranks, saved, scores, teacher
from skillforge.chat import Chat
from skillforge.episodes import Episode
from skillforge.errors import UserError
from skillforge.flags import Common, launch
from skillforge.rollout import Job, ModelPlayer, derive_seed, draw_tasks
from skillforge.runs import Run, load_library, pre_retirement_episodes, warn_of_stray_types
from skillforge.skills import Library, Skill, words
from skillforge.tokens import Tokens

Record = dict[str, Any]


@dataclass(kw_only=True)
class Rules(teacher.TeacherFlags):
    """The thresholds of the forging cycle. f is fitness, U the episodes that retrieved a skill."""

    fitness: Literal["ratio", "average", "lift"] = "ratio"
    """ratio: C/U, the share of them that succeeded. average: its moving average. lift (ours): the skill's effect."""
    min_uses: int = 5
    """Below this U, f is 0.5 and a skill is not mutated."""
    promote_uses: int = 10
    """Trial becomes active at this U."""
    demote_below: float = 0.5
    """Stable becomes active below this f."""
    retire: bool = True
    """--no-retire turns off both retirement and the cap."""
    retire_below: float = 0.4
    """Active is retired below this f. Mutation starts at it."""
    retire_seed_uses: int = 50
    """The U that a skill of generation 0 must have to be retired."""
    retire_child_uses: int = 20
    """The same for later generations."""
    max_retirements: int = 3
    """In one cycle, lowest f first."""
    stable_above: float = 0.7
    """Active becomes stable at this f or more. Mutation ends at it."""
    stable_uses: int = 30
    """The U that it must have for that."""
    max_mutations: int | None = None
    """In one cycle. Default: 5, or 2 under lift, where more would spread the evidence too thin."""
    max_failures: int = 8
    """Recent failed episodes that the teacher sees."""
    cap: int = 100
    """Of live skills."""
    retire_harm: float = lift.CLEAR_HARM
    """Under lift, a skill is retired when the evidence that it harms is over this."""
    stable_z: float = lift.CLEAR_Z
    """Under lift, active becomes stable when the lift is this many standard errors above zero,"""
    demote_z: float = 1.0
    """and active again below this many."""

    @property
    def mutations(self) -> int:
        return (2 if self.fitness == "lift" else 5) if self.max_mutations is None else self.max_mutations

    def f(self, skill: Skill) -> float:
        moving = self.fitness == "average" and skill.uses >= self.min_uses
        return skill.average if moving else skill.fitness(self.min_uses)


@dataclass
class Evidence:
    """What the teacher will be shown. Only training episodes are ever added."""

    of_skill: dict[str, list[str]] = field(default_factory=dict)  # id -> its latest failures, as text
    of_type: dict[str, list[str]] = field(default_factory=dict)
    outcomes: dict[str, list[bool]] = field(default_factory=dict)  # task type -> results since the last cycle

    def add(self, episodes: Iterable[Episode], keep: int) -> None:
        for episode in (episode for episode in episodes if episode.error is None):
            task_type = episode.task.type or ""
            self.outcomes.setdefault(task_type, []).append(episode.success)
            if episode.success:
                continue
            failure = teacher.describe_episode(episode)
            for store, key in [(self.of_type, task_type), *((self.of_skill, skill) for skill in episode.skill_ids)]:
                distinct = [old for old in store.get(key, []) if old != failure] + [failure]
                store[key] = distinct[max(0, len(distinct) - keep) :]


def promote(library: Library, rules: Rules, step: int) -> None:
    for skill in library.in_state("trial"):
        if skill.uses >= rules.promote_uses:
            library.move(skill, "active", step, "promoted")


def demote(library: Library, rules: Rules, step: int) -> None:
    for skill in library.in_state("stable"):
        if rules.f(skill) < rules.demote_below:
            library.move(skill, "active", step, "demoted")


def retire(library: Library, rules: Rules, step: int) -> None:
    def judged(skill: Skill) -> bool:
        return skill.uses >= (rules.retire_child_uses if skill.generation else rules.retire_seed_uses)

    failing = [skill for skill in library.in_state("active") if judged(skill) and rules.f(skill) < rules.retire_below]
    for skill in sorted(failing, key=rules.f)[: rules.max_retirements]:
        library.move(skill, "retired", step, "low fitness")


def stabilise(library: Library, rules: Rules, step: int) -> None:
    for skill in library.in_state("active"):
        if rules.f(skill) >= rules.stable_above and skill.uses >= rules.stable_uses:
            library.move(skill, "stable", step, "stabilised")


def judge_by_lift(library: Library, rules: Rules, step: int) -> None:
    """Ours, in place of demote, retire and stabilise. A stable skill that harms is demoted and retired at once."""
    harmful = [skill for skill in library.live() if skill.state != "trial" and skill.lift.harm > rules.retire_harm]
    for skill in library.in_state("stable"):
        if skill.lift.z < rules.demote_z or skill in harmful:
            library.move(skill, "active", step, "demoted")
    for skill in sorted(harmful, key=lambda skill: -skill.lift.harm)[: rules.max_retirements] if rules.retire else []:
        library.move(skill, "retired", step, "harmful lift")
    for skill in library.in_state("active"):
        if skill.lift.z > rules.stable_z and skill not in harmful:
            library.move(skill, "stable", step, "stabilised")


def draw_parents(library: Library, rules: Rules, rng: random.Random) -> list[Skill]:
    """Distinct skills of middling fitness, or under lift those that stay undecided. The weaker ones more often."""

    def middling(skill: Skill) -> bool:
        if rules.fitness == "lift":
            return skill.uses >= rules.stable_uses and skill.lift.harm <= rules.retire_harm
        return skill.uses >= rules.min_uses and rules.retire_below <= rules.f(skill) <= rules.stable_above

    pool = [skill for skill in library.in_state("active") if middling(skill) and rules.f(skill) < 1]
    parents: list[Skill] = []
    while pool and len(parents) < rules.mutations:
        parents += rng.choices(pool, weights=[1 - rules.f(skill) for skill in pool])
        pool.remove(parents[-1])
    return parents


def mutate(library: Library, rules: Rules, step: int, chat: Chat, environment: str, evidence: Evidence) -> list[Record]:
    """The parent stays. Its child starts on trial, and takes whatever the teacher left out from the parent."""
    requests = []
    for parent in draw_parents(library, rules, random.Random(derive_seed(rules.seed, "parents", step))):
        request = teacher.mutation_request(environment, parent, rules.f(parent), evidence.of_skill.get(parent.id, []))
        inherited = {"title": parent.title, "when_to_apply": parent.when_to_apply, "task_type": parent.task_type}
        requests.append((request, inherited | {"parent": parent.id, "generation": parent.generation + 1}))
    return write_skills(library, rules, step, chat, requests, "mutation")


def cap(library: Library, rules: Rules, step: int) -> None:
    excess = max(0, len(library.live()) - rules.cap)
    merit = (lambda skill: skill.lift.z) if rules.fitness == "lift" else rules.f
    for skill in sorted(library.in_state("active"), key=merit)[:excess]:
        library.move(skill, "retired", step, "cap")


def cycle(
    library: Library,
    rules: Rules,
    step: int,
    chat: Chat | None = None,
    environment: str = "",
    evidence: Evidence | None = None,
) -> list[Record]:
    """The six operations, in the paper's order. Returns what the teacher was asked and what came of it."""
    promote(library, rules, step)
    if rules.fitness == "lift":
        judge_by_lift(library, rules, step)
    else:
        demote(library, rules, step)
        if rules.retire:
            retire(library, rules, step)
        stabilise(library, rules, step)
    exchanges = mutate(library, rules, step, chat, environment, evidence or Evidence()) if chat else []
    if rules.retire:
        cap(library, rules, step)
    return exchanges


def append_only(
    library: Library, rules: Rules, step: int, chat: Chat | None, environment: str, evidence: Evidence
) -> list[Record]:
    """SkillRL's rule, as an ablation: a task type that is mostly lost gets up to three skills, and nothing leaves."""
    requests = []
    for task_type, outcomes in evidence.outcomes.items():
        failures = evidence.of_type.get(task_type, [])
        if fmean(outcomes) < rules.retire_below:
            for part in range(min(3, rules.mutations, len(failures))):  # each from other failures
                request = teacher.growth_request(environment, task_type, failures[part::3])
                requests.append((request, {"title": "Lesson", "task_type": task_type or None}))
    promote(library, rules, step)
    return write_skills(library, rules, step, chat, requests, "appended") if chat else []


def write_skills(
    library: Library, rules: teacher.TeacherFlags, step: int, chat: Chat, requests: list[tuple[str, Any]], reason: str
) -> list[Record]:
    """Add a skill for each usable reply. A failed call, an unusable reply or a copy is counted and skipped."""
    conversations = [teacher.conversation(request) for request, _ in requests]
    seeds = [derive_seed(rules.seed, "teacher", step, place) for place in range(len(requests))]
    replies = chat(conversations, seeds, rules.teacher_tokens, rules.teacher_temperature) if requests else []
    exchanges = []
    for (request, defaults), reply in zip(requests, replies, strict=True):
        exchange = {"request": request, "parent": defaults.get("parent")}
        exchanges.append(exchange)
        if isinstance(reply, Exception):
            exchange.update(outcome="failed", cause=str(reply))
            continue
        exchange["reply"] = reply.text
        try:
            fields = defaults | teacher.read_skill(reply)
        except ValueError as error:
            exchange.update(outcome="unusable", cause=str(error))
            continue
        if any(words(skill.principle) == words(fields["principle"]) for skill in library.skills):
            exchange.update(outcome="copy")
        else:
            exchange.update(outcome="usable", skill=library.add(step, reason, **fields).id)
    if failed := [exchange["cause"] for exchange in exchanges if exchange["outcome"] == "failed"]:
        ranks.say(f"warning: the teacher failed {len(failed)} of {len(requests)} calls; the run goes on: {failed[0]}")
    return exchanges


def describe_replies(exchanges: list[Record]) -> str:
    outcomes = Counter(exchange["outcome"] for exchange in exchanges)
    return f"  the teacher's {len(exchanges)} replies: {', '.join(f'{n} {name}' for name, n in outcomes.items())}"


def describe_library(library: Library) -> list[str]:
    """A table, best first. The lift has a column if it was measured."""
    measured = any(skill.lift.b for skill in library.skills)
    rows = [["id", "state", "fitness", "C/U", *["lift [95% interval]"] * measured, "parent", "type", "skill"]]
    for skill in sorted(library.skills, key=lambda x: (x.state == "retired", -x.lift.z, -x.fitness())):
        counts = [f"{skill.fitness():.2f}", f"{skill.successes}/{skill.uses}", *[skill.lift.describe()] * measured]
        text = " ".join(f"{skill.title}: {skill.principle}".split())
        rows.append([skill.id, skill.state, *counts, skill.parent or "-", skill.task_type or "general", text])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def describe_events(library: Library, events: list[Record]) -> list[str]:
    principles = {skill.id: skill.principle for skill in library.skills}
    line = "  {skill} {from} -> {to} ({reason}, {successes}/{uses}): "
    return [line.format(**x | {"from": x["from"] or "new"}) + principles.get(x["skill"], "")[:80] for x in events]


@dataclass(kw_only=True)
class PreRetire(Common):
    """Play training tasks with the seed library and retire its worst skills. The episodes feed train_sft.py."""

    episodes: int = 500
    """To play."""
    pre_retire_below: float = 0.3
    """A skill goes if its C/U is below this,"""
    pre_retire_uses: int = 3
    """and its U is at least this,"""
    significance: float = 0.05
    """and it is clearly below its own task types' success (one-sided binomial test). 1 turns this guard off."""
    max_pre_retired: int | None = 3
    """Lowest first. None turns this guard off, and 0 turns off pre-retirement."""
    stable_above: float = 0.7
    """Survivors start stable at this C/U or more, and otherwise active."""


def pre_retire(library: Library, episodes: list[Episode], flags: PreRetire) -> None:
    """The two guards are ours: a weak model scores under 0.3 with every skill, and would empty the library."""
    from scipy.stats import binomtest

    seen = defaultdict(list)  # skill id -> (success, the success rate of that task's type)
    for group in scores.by_type(episodes).values():
        rate = scores.success_rate(group)
        for episode in group:
            for skill_id in episode.skill_ids:
                seen[skill_id].append((episode.success, rate))

    def clearly_worse(skill: Skill) -> bool:
        if not seen[skill.id]:
            return flags.significance == 1
        wins, rates = zip(*seen[skill.id], strict=True)
        return binomtest(sum(wins), len(wins), fmean(rates), alternative="less").pvalue <= flags.significance

    def ratio(skill: Skill) -> float:
        return skill.fitness(min_uses=1)

    low = [
        skill
        for skill in library.live()
        if skill.uses >= flags.pre_retire_uses and ratio(skill) < flags.pre_retire_below
    ]
    for skill in sorted(filter(clearly_worse, low), key=ratio)[: flags.max_pre_retired]:
        library.move(skill, "retired", 0, "pre-retirement")
    for skill in library.live():
        state = "stable" if ratio(skill) >= flags.stable_above else "active"
        if state != skill.state:
            library.move(skill, state, 0, "pre-retirement")


def run_pre_retire(flags: PreRetire) -> None:
    run, benchmark = Run(flags), envs.from_flags(flags)
    library = load_library(flags, benchmark)
    train = benchmark.tasks(benchmark.train_split)
    tasks = draw_tasks(train, 0, flags.episodes, derive_seed(flags.seed, "pre-retire"))
    warn_of_stray_types(library, train)
    if flags.dry_run or run.finished("summary.json"):
        return
    tokens = Tokens(flags.model, flags.think)
    from skillforge.sampler import load_sampler

    player = ModelPlayer(load_sampler(flags), tokens, flags.temperature)
    run.start()
    retrieved = zip(tasks, library.retrieve_for_training(tasks, flags.top_k), strict=True)
    jobs = [Job(task, skills, derive_seed(flags.seed, "pre-retire", n)) for n, (task, skills) in enumerate(retrieved)]
    episodes = scores.play_on_all_ranks(benchmark, jobs, player, flags, "pre-retirement")
    if ranks.rank() != 0:
        return
    known = len(library.events)
    library.credit(episodes)
    pre_retire(library, episodes, flags)
    library.save(run.folder / saved.LIBRARY)
    files.write_jsonl(
        run.folder / "episodes.jsonl", (x.readable() | {"rows": list(map(vars, x.rows))} for x in episodes)
    )
    files.write_json(run.folder / "summary.json", scores.figures(episodes) | {"vocabulary": tokens.fingerprint()})
    print(f"won {scores.success_rate(episodes):.1%} of {len(episodes)} training episodes")
    print(*describe_events(library, library.events[known:]), sep="\n")


@dataclass(kw_only=True)
class Cycle(Rules):
    """One forging cycle on a library file, by the counts that it holds."""

    skills: Path
    """The library."""
    out: Path
    """A new file for the result. The teacher's replies go beside it."""
    env: str = "an environment"
    """Its name, for the teacher."""
    failures_from: Path | None = None
    """A pre-retirement folder, whose failed episodes the teacher sees."""


def run_cycle(flags: Cycle) -> None:
    library, evidence = Library.load(flags.skills), Evidence()
    if flags.out.exists():
        raise UserError(f"--out {flags.out} exists: name a new file")
    if flags.failures_from:
        evidence.add(pre_retirement_episodes(flags.failures_from), flags.max_failures)
    chat = teacher.connect(flags) if flags.mutations else None
    known, step = len(library.events), max((event["step"] for event in library.events), default=0) + 1
    exchanges = cycle(library, flags, step, chat, flags.env, evidence)
    library.save(flags.out)
    if exchanges:
        files.append_jsonl(flags.out.with_suffix(".teacher.jsonl"), exchanges)
    print(*describe_events(library, library.events[known:]) or ["nothing changed"], sep="\n")


@dataclass
class Show:
    """Print a library, best first."""

    file: tyro.conf.Positional[Path]
    """A skills file, or a folder: a model's, a run's, or one of Agent Skills."""
    events: bool = False
    """Also print its history."""


def run_show(flags: Show) -> None:
    library = exports.latest_library(flags.file)
    print(*describe_library(library), sep="\n")
    if flags.events:
        for event, line in zip(library.events, describe_events(library, library.events), strict=True):
            print(f"step {event['step']:>4}{line}")


if __name__ == "__main__":
    import evolve  # here, because it is built on this file

    commands: dict[Any, Any] = {PreRetire: run_pre_retire, Cycle: run_cycle, Show: run_show}
    launch(commands | evolve.COMMANDS | {exports.Export: exports.run_export}, __doc__)
