"""Lift and the contest (ours): two uses of one randomised trial, at no extra episodes.

A GRPO group plays one task several times. Give its two halves different skills, and the difference in their success
says what those skills do. Lift asks that of the live skills, and the contest of a new skill against its parent.
docs/trials.md has the formulas.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean

from skillforge.config import Rules
from skillforge.episodes import Episode, Task
from skillforge.rollout import Job
from skillforge.skills import Contest, Library, Lift, Skill
from skillforge.stats import derive_seed
from skillforge.teacher import is_near_copy
from skillforge.text import terms

GAIN = 0.8  # in log-odds, what the test is quickest to find: from 40% to 60% is that much
MAX_IDLE = 200  # groups. A contender that has played in none of them fits no task
SUSPECT_HARM = 1.5  # past this evidence of harm, a skill is retrieved more often in training
LIFT_DECAY = 0.97  # the share of the evidence about a skill's lift that is kept from one step to the next

Group = list[tuple[list[Skill], list[str]]]  # for each episode: the skills that it sees, and the ids that it lacks


def plan_jobs(
    library: Library, tasks: list[Task], rules: Rules, top_k: int, group_size: int, explore: bool, seed: int, step: int
) -> list[Job]:
    """Retrieve skills for each task, and make a group of jobs for it. Without a trial they differ only in the seed."""
    library.rank_by(rules.min_uses, moving_average=rules.fitness == "average")
    suspected = suspects(library.live(), rules) if rules.fitness == "lift" else set()
    retrieved = library.retrieve_for_training(tasks, top_k, group_size, suspected, explore)
    pairings = Pairings(library, top_k, rules) if rules.promotion == "contest" else None
    rng = random.Random(derive_seed(seed, "withhold", step))
    jobs = []
    for number, (task, skills) in enumerate(zip(tasks, retrieved, strict=True)):
        pairing = pairings.choose(task, skills) if pairings else None
        if pairing:
            group = contest_group(skills, *pairing, group_size, rng)
        elif rules.fitness == "lift":
            group = lift_group(skills, group_size, rng)
        else:
            group = [(skills, [])] * group_size
        for member, (shown, withheld) in enumerate(group):
            jobs.append(Job(task, shown, derive_seed(seed, "grpo", step, number, member), withheld))
    return jobs


def credit(library: Library, groups: list[list[Episode]], rules: Rules) -> None:
    """Count each outcome for the skills that were shown, and for the trials that the groups held."""
    library.credit(chain(*groups))
    if rules.fitness == "lift":
        measure_lift(library.live(), groups)
    if rules.promotion == "contest":
        measure_contests(library, groups, rules)


def group_sums(group: Sequence[Episode], skill_id: str) -> Lift:
    """What one group says of a skill that only some of its episodes were shown."""
    success = fmean(episode.outcome for episode in group)
    between_0_and_1 = fmean(episode.outcome * (1 - episode.outcome) for episode in group)  # such scores vary less
    variance = max(success * (1 - success) - between_0_and_1, 0) * len(group) / max(len(group) - 1, 1)
    with_skill = [episode.outcome for episode in group if skill_id in episode.skill_ids]
    weight = len(with_skill) * (1 - len(with_skill) / len(group))
    return Lift(sum(with_skill) - len(with_skill) * success, weight, weight * variance)


# --- Lift: how much more often a skill's tasks are won with it than without it ---


def suspects(skills: Iterable[Skill], rules: Rules) -> set[str]:
    """The ids of the skills that seem to harm, though not yet clearly."""
    return {skill.id for skill in skills if SUSPECT_HARM < skill.lift.harm <= rules.retire_harm}


def lift_group(skills: list[Skill], size: int, rng: random.Random) -> Group:
    """A coin for each skill says which half goes without it. So two prompts test them all."""
    withheld: list[list[str]] = [[], []]
    for skill in skills:
        rng.choice(withheld).append(skill.id)
    halves = [([skill for skill in skills if skill.id not in ids], ids) for ids in withheld]
    return [halves[member % 2] for member in range(size)]


def measure_lift(skills: Iterable[Skill], groups: Iterable[Sequence[Episode]]) -> None:
    """Add one step's groups to the lift of each of `skills`.

    Halves also differ by their other skills. For a useless skill the coin sets only the sign of its extra wins, so
    their square is their variance.
    """
    samples = defaultdict(list)
    for group in groups:
        withheld = {skill_id for episode in group for skill_id in episode.withheld_ids}
        for skill_id in withheld:
            samples[skill_id].append(group_sums(group, skill_id))
    for skill in skills:
        extra_wins = sum(sample.extra_wins for sample in samples[skill.id])
        weight = sum(sample.weight for sample in samples[skill.id])
        variance = sum(sample.extra_wins**2 for sample in samples[skill.id])
        skill.lift.add(extra_wins, weight, variance, LIFT_DECAY)


# --- The contest: a new skill gets in only by beating its parent, or its own absence ---


def entry_for(parent: Skill | None, goals: Sequence[str] = ()) -> dict[str, object]:
    """The fields that make a new skill a contender. `goals` are those of the tasks that it was written from.

    A narrow skill also fills spare places in prompts that it has nothing to do with. Those groups would drown its gain,
    so a child plays only tasks that have a word which its parent shares with these goals, if there is such a word.
    A skill without a parent is retrieved by the goals' words, since advice for all tasks has few of those itself.
    """
    goal_words = set(terms(" ".join(goals)))
    contest = Contest(retrieved_as=" ".join(sorted(goal_words)))
    if parent:
        contest.rival = None if parent.state == "retired" else parent.id
        contest.retrieved_as = replace(parent, extra={}).search_text  # the child has the examples itself
        contest.about = " ".join(sorted(set(terms(parent.search_text)) & goal_words))
    return {"state": "contender", "contest": contest}


def _open_contests(library: Library) -> list[tuple[Skill, Contest]]:
    return [(skill, skill.contest) for skill in library.in_state("contender") if skill.contest]


def result_of(contest: Contest, rules: Rules) -> str:
    """Wald's sequential test. If there is no gain, the odds are a fair bet, so they may be looked at after any step."""
    if contest.evidence >= math.log(rules.admit_odds):
        return "won"
    if contest.evidence <= -math.log(rules.drop_odds):
        return "lost"
    return "undecided" if contest.groups >= rules.contest_groups or contest.idle >= MAX_IDLE else "open"


def _playing(library: Library, rules: Rules) -> list[tuple[Skill, Contest]]:
    """The oldest that are still open. The others wait."""
    undecided = [(skill, contest) for skill, contest in _open_contests(library) if result_of(contest, rules) == "open"]
    return undecided[: rules.contests]


class Pairings:
    """Decides, for one batch, which contender each group plays."""

    def __init__(self, library: Library, top_k: int, rules: Rules) -> None:
        self.top_k = top_k
        self.playing = _playing(library, rules)
        self.groups = {skill.id: contest.groups for skill, contest in self.playing}  # with those of this batch
        self.as_if_admitted = {}  # for each contender without a rival, the library that would have it
        for skill, contest in self.playing:
            if contest.rival is None:
                others = [other for other in library.skills if other is not skill]
                self.as_if_admitted[skill.id] = replace(library, skills=[*others, replace(skill, state="active")])

    def _place_for(self, contender: Skill, contest: Contest, task: Task, skills: list[Skill]) -> int | None:
        """Where in `skills` it would stand: in its rival's place, in that of the one it pushes out, or at the end."""
        if contest.about and set(contest.about.split()).isdisjoint(terms(task.goal)):
            return None
        ids = [skill.id for skill in skills]
        if contest.rival is not None:
            return ids.index(contest.rival) if contest.rival in ids else None
        with_it = [skill.id for skill in self.as_if_admitted[contender.id].retrieve(task, self.top_k)]
        if contender.id not in with_it:
            return None
        if len(skills) < self.top_k:
            return len(skills)
        return max(place for place, skill_id in enumerate(ids) if skill_id not in with_it)

    def choose(self, task: Task, skills: list[Skill]) -> tuple[Skill, int] | None:
        """Of the contenders that fit this task, the one that has played least, and its place in the prompt."""
        for contender, contest in sorted(self.playing, key=lambda pair: self.groups[pair[0].id]):
            place = self._place_for(contender, contest, task, skills)
            if place is not None:
                self.groups[contender.id] += 1
                return contender, place
        return None


def contest_group(skills: list[Skill], contender: Skill, place: int, size: int, rng: random.Random) -> Group:
    """The halves differ in `place` alone."""
    with_contender = [*skills[:place], contender, *skills[place + 1 :]]
    halves: Group = [(with_contender, []), (skills, [contender.id])]
    return rng.sample(halves * ((size + 1) // 2), size)  # in a group of odd size, either side may be one short


def measure_contests(library: Library, groups: Iterable[Sequence[Episode]], rules: Rules) -> None:
    """Add one step's groups to the contests. Only differences within a group count, so hard tasks cost no side."""
    playing = _playing(library, rules)
    for group in groups:
        for skill, contest in playing:
            own = [episode.outcome for episode in group if skill.id in episode.skill_ids]
            rivals = [episode.outcome for episode in group if skill.id in episode.withheld_ids]
            if not (own and rivals):
                contest.idle += 1
                continue
            sums = group_sums(group, skill.id)
            contest.evidence += GAIN * sums.extra_wins - GAIN**2 / 2 * sums.variance
            contest.groups += 1
            contest.idle = 0
            contest.wins += sum(own)
            contest.episodes += len(own)
            contest.rival_wins += sum(rivals)
            contest.rival_episodes += len(rivals)


def settle_contests(library: Library, rules: Rules, step: int) -> None:
    """A winner takes its rival's place, and the others that wanted it start again, against the winner."""
    by_id = {skill.id: skill for skill in library.skills}
    for skill, contest in sorted(_open_contests(library), key=lambda pair: -pair[1].evidence):
        if skill.contest is not contest:  # it has just been started again
            continue
        contest.result = result_of(contest, rules)
        if contest.result == "won":
            library.move(skill, "active", step, "won its contest")
            if rules.retire and contest.rival in by_id and by_id[contest.rival].state != "retired":
                library.move(by_id[contest.rival], "retired", step, f"lost its place to {skill.id}")
            for sibling, other in _open_contests(library):
                same_parent = skill.parent and sibling.parent == skill.parent
                if same_parent or (other.rival and other.rival == contest.rival):
                    _start_again(sibling, other, skill.id if sibling.parent else None, rules)
                elif is_near_copy(sibling.principle, skill.principle):  # its gain may be the winner's, counted twice
                    _start_again(sibling, other, other.rival, rules)
        elif contest.result != "open":
            library.move(
                skill, "retired", step, "lost its contest" if contest.result == "lost" else "contest undecided"
            )


def _start_again(skill: Skill, contest: Contest, rival: str | None, rules: Rules) -> None:
    """What it showed against another prompt no longer counts for it. One that is beaten already stays so."""
    if result_of(contest, rules) in ("open", "won"):
        skill.contest = Contest(rival, contest.retrieved_as, contest.about)


def replace_retired_rivals(library: Library, rules: Rules) -> None:
    """A contender whose rival has been retired meanwhile plays against its own absence."""
    live = {skill.id for skill in library.live()}
    for skill, contest in _open_contests(library):
        if contest.rival is not None and contest.rival not in live:
            _start_again(skill, contest, None, rules)
