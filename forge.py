"""The life of a skill (SkillForge, arXiv 2610.09832), and the commands that work on a library.

    python forge.py pre-retire --env alfworld --model MODEL --skills FILE --out DIR       see pre_retire.py
    python forge.py cycle --skills FILE --out FILE --max-mutations 0                      see one_cycle.py
    python forge.py show FILE
    python forge.py seed ...       python forge.py evolve ...       without training: see evolve.py
    python forge.py export FILE_OR_RUN --to {agent-skills,furnace} --out DIR

A skill goes from trial to active to stable, and leaves only from active. train_grpo.py calls `cycle` as it trains.
"""

import random
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pre_retire import PreRetire, run_pre_retire
from skillforge import ranks, show
from skillforge.command_line import Elsewhere, launch
from skillforge.flags import TeacherFlags
from skillforge.library import contests, controls, growth, teacher
from skillforge.library.evidence import Case, Evidence
from skillforge.library.requests import cases_about, evidence_request, mutation_request
from skillforge.library.skill import Skill
from skillforge.library.store import Library
from skillforge.library.withholding import LiftThresholds
from skillforge.randomness import derive_seed
from skillforge.ranges import AtLeastZero, ZeroToOne
from skillforge.replies import Chat, Reply

Record = dict[str, Any]


@dataclass(kw_only=True)
class Rules(TeacherFlags, LiftThresholds, contests.ContestRules, controls.ParentRule):
    """The thresholds of the forging cycle. A skill's uses are the episodes that retrieved it."""

    HEADING = "forging"

    fitness: Literal["ratio", "average", "lift"] = "ratio"
    """ratio: the share of a skill's uses that succeeded. average: its moving average. lift: the skill's effect."""
    min_uses: AtLeastZero = 5
    """With fewer uses than this, a skill's fitness is 0.5 and it is not mutated."""
    promote_uses: AtLeastZero = 10
    """A skill on trial becomes active after this many uses."""
    demote_below: ZeroToOne = 0.5
    """A stable skill becomes active when its fitness falls below this."""
    retire: bool = True
    """Retire skills. --no-retire turns off both retirement and the cap."""
    retire_below: ZeroToOne = 0.4
    """An active skill is retired below this fitness, and may be mutated from it up to --stable-above."""
    retire_seed_uses: AtLeastZero = 50
    """The uses that a seed skill must have before it can be retired."""
    retire_child_uses: AtLeastZero = 20
    """The uses that a mutation's child must have before it can be retired."""
    max_retirements: AtLeastZero = 3
    """The most skills that one cycle retires, lowest fitness first."""
    stable_above: ZeroToOne = 0.7
    """An active skill becomes stable at this fitness or more, and is no longer mutated above it."""
    stable_uses: AtLeastZero = 30
    """The uses that a skill must have before it can become stable."""
    max_mutations: AtLeastZero | None = None
    """The most children of one cycle. Default: 5, or 2 under lift, where more would spread the evidence too thin."""
    max_failures: AtLeastZero = 8
    """Recent failed episodes that the teacher sees, each beside a win of the same task if there was one."""
    teacher_request: Literal["evidence", "paper"] = "evidence"
    """evidence: wins beside losses, the other skills and what was tried. paper: analyse failures, answer in JSON."""
    new_skills: AtLeastZero | None = None
    """Requests in a cycle for a new skill, from failures that no skill covers. Default: 0, or 1 with the contest."""
    cap: AtLeastZero = 100
    """With more live skills than this, the least fit of the active ones are retired."""

    @property
    def mutations(self) -> int:
        default = 2 if self.fitness == "lift" else 5
        return default if self.max_mutations is None else self.max_mutations

    @property
    def inventions(self) -> int:
        default = 1 if self.promotion == "contest" and self.mutations else 0
        return default if self.new_skills is None else self.new_skills

    @property
    def asks_teacher(self) -> bool:
        return self.mutations + self.inventions > 0

    def f(self, skill: Skill) -> float:
        """The paper's f: the skill's fitness."""
        return skill.fitness(self.min_uses, self.fitness == "average")


def promote(library: Library, rules: Rules, step: int) -> None:
    for skill in library.in_state("trial"):
        if skill.uses >= rules.promote_uses:
            library.move(skill, "active", step, "promoted")


def demote(library: Library, rules: Rules, step: int) -> None:
    for skill in library.in_state("stable"):
        if rules.f(skill) < rules.demote_below:
            library.move(skill, "active", step, "demoted")


def retire(library: Library, rules: Rules, step: int) -> None:
    failing = []
    for skill in library.in_state("active"):
        uses_needed = rules.retire_child_uses if skill.generation else rules.retire_seed_uses
        if skill.uses >= uses_needed and rules.f(skill) < rules.retire_below:
            failing.append(skill)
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
    if rules.retire:
        for skill in sorted(harmful, key=lambda skill: -skill.lift.harm)[: rules.max_retirements]:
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
    if rules.parents != "weak":  # an ablation
        return controls.draw_parents(library, pool, rules, rng)
    parents: list[Skill] = []
    while pool and len(parents) < rules.mutations:
        parents += rng.choices(pool, weights=[1 - rules.f(skill) for skill in pool])
        pool.remove(parents[-1])
    return parents


def mutate(library: Library, rules: Rules, step: int, chat: Chat, environment: str, evidence: Evidence) -> list[Record]:
    """The parent stays. Its child starts on trial, or as a contender for its place."""
    rng = random.Random(derive_seed(rules.seed, "parents", step))
    parents = draw_parents(library, rules, rng)
    if rules.promotion == "contest":
        if len(library.in_state("contender")) >= rules.contests:
            return []
        parents = (growth.to_correct(library, evidence.cases) + parents)[: rules.mutations]
    requests = []
    for parent in parents:
        cases = cases_about(parent, evidence.cases)
        if rules.teacher_request == "paper":
            text = mutation_request(environment, parent, rules.f(parent), evidence.of_skill.get(parent.id, []))
        else:
            text = evidence_request(environment, library, evidence, cases, parent, rules.max_failures)
        requests.append((text, _born_of(parent, cases, rules)))
    if rules.inventions:
        asked = growth.new_skill_requests(environment, library, evidence, rules.inventions, rules.max_failures, rng)
        requests += [(text, _born_of(None, cases, rules)) for text, cases in asked]
    return write_skills(library, rules, step, chat, requests, "mutation")


def _born_of(parent: Skill | None, cases: list[Case], rules: Rules) -> Record:
    """A new skill's fields. What the teacher writes then takes the place of its title and condition."""
    fields: Record = {"title": "Lesson", "generation": 1}
    if parent:
        fields = {"title": parent.title, "when_to_apply": parent.when_to_apply, "task_type": parent.task_type}
        fields |= {"parent": parent.id, "generation": parent.generation + 1}
        fields["extra"] = {key: value for key, value in parent.extra.items() if key == "examples"}
    if rules.promotion == "contest":
        fields |= contests.entry_for(parent, [case["goal"] for case in cases])
    return fields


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
    if rules.promotion == "contest":
        contests.settle(library, rules, step)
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
    if rules.promotion == "contest":
        contests.replace_retired_rivals(library, rules)
    return exchanges


def append_only(
    library: Library, rules: Rules, step: int, chat: Chat | None, environment: str, evidence: Evidence
) -> list[Record]:
    """SkillRL's rule, as an ablation: a task type that is mostly lost gets up to three skills, and nothing leaves."""
    promote(library, rules, step)
    requests = growth.growth_requests(environment, evidence, rules.retire_below, rules.mutations)
    return write_skills(library, rules, step, chat, requests, "appended") if chat else []


def write_skills(
    library: Library, rules: TeacherFlags, step: int, chat: Chat, requests: list[tuple[str, Any]], reason: str
) -> list[Record]:
    """Add a skill for each usable reply that is no copy. A request is its text, and the new skill's default fields."""

    def add_skill(defaults: Record, reply: Reply) -> Record:
        fields = defaults | teacher.read_skill(reply)
        known = [skill for skill in library.skills if not skill.tried_elsewhere(fields.get("parent"))]
        if any(teacher.is_near_copy(fields["principle"], skill.principle) for skill in known):
            return {"outcome": "copy"}
        return {"outcome": "usable", "skill": library.add(step, reason, **fields).id}

    asked = []
    for place, (text, defaults) in enumerate(requests):
        seed = derive_seed(rules.seed, "teacher", step, place)
        about = {"parent": defaults.get("parent")}
        first_words = "{" if text.endswith(teacher.JSON_FORM) else teacher.FIRST_WORDS
        asked.append(teacher.Request(text, seed, partial(add_skill, defaults), about, first_words))
    exchanges = teacher.consult(chat, asked, rules)
    errors = [request.error for request in asked if request.error]
    if errors:
        ranks.say(f"warning: the teacher failed {len(errors)} of {len(asked)} calls; the run goes on: {errors[0]}")
    return exchanges


if __name__ == "__main__":
    commands: dict[Any, Any] = {PreRetire: run_pre_retire, show.Show: show.run_show}
    if sys.argv[1:2] in ([], ["-h"], ["--help"], ["export"]):  # no other command loads the exports
        from skillforge.formats import exports

        commands[exports.Export] = exports.run_export
    others = {
        "cycle": Elsewhere("evolve", "One forging cycle on a library file, by the counts that it holds."),
        "seed": Elsewhere("evolve", "Have a teacher write a first library, from episodes played without skills."),
        "evolve": Elsewhere("evolve", "Improve a library for a frozen model."),
    }
    launch(commands, __doc__, others=others)
