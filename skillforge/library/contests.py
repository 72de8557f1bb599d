"""The contest (ours): a new skill gets in only by beating its parent, or its own absence, on the same tasks.

It is one of lift's randomised trials: the contender is withheld from half of a group, which sees its rival instead.
docs/contest.md has the rule and its measurements.
"""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from skillforge.episodes import Episode, Task
from skillforge.library import withholding
from skillforge.library.contest_record import Contest
from skillforge.library.skill import Skill
from skillforge.library.store import Library
from skillforge.library.teacher import is_near_copy
from skillforge.ranges import AtLeastOne
from skillforge.text import terms

GAIN = 0.8  # in log-odds, what the test is quickest to find: from 40% to 60% is that much
MAX_IDLE = 200  # groups. A contender that has played in none of them fits no task


@dataclass(kw_only=True)
class ContestRules:
    HEADING = "contest"

    promotion: Literal["uses", "contest"] = "uses"
    """How a new skill gets in. uses: the paper's rule, after --promote-uses. contest: only by beating its parent."""
    contests: AtLeastOne = 4
    """Contests that are played at a time. The teacher is asked for more only when there are fewer contenders."""
    admit_odds: AtLeastOne = 20
    """A contender wins at these odds of a gain. One that gains nothing does so at most once in this many contests."""
    drop_odds: AtLeastOne = 20
    """A contender loses at these odds against a gain. Lower odds drop bad ones sooner, and more good ones too."""
    contest_groups: AtLeastOne = 100
    """A contender that is still undecided after this many groups is given up."""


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


def result_of(contest: Contest, rules: ContestRules) -> str:
    """Wald's sequential test. If there is no gain, the odds are a fair bet, so they may be looked at after any step."""
    if contest.evidence >= math.log(rules.admit_odds):
        return "won"
    if contest.evidence <= -math.log(rules.drop_odds):
        return "lost"
    return "undecided" if contest.groups >= rules.contest_groups or contest.idle >= MAX_IDLE else "open"


def _playing(library: Library, rules: ContestRules) -> list[tuple[Skill, Contest]]:
    """The oldest that are still open. The others wait."""
    undecided = [(skill, contest) for skill, contest in _open_contests(library) if result_of(contest, rules) == "open"]
    return undecided[: rules.contests]


class Fixtures:
    """Decides, for one batch, which contender each group plays."""

    def __init__(self, library: Library, top_k: int, rules: ContestRules) -> None:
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


def plan_group(
    skills: list[Skill],
    contender: Skill,
    place: int,
    size: int,
    rng: random.Random,
    lift: withholding.Withholding | None,
) -> list[tuple[list[Skill], list[str]]]:
    """For each episode, the skills that it sees and the ids that it goes without. The halves differ in `place` alone.

    Under lift the other skills are withheld as ever, but from the same episodes of both halves.
    """
    half = (size + 1) // 2
    others = skills[:place] + skills[place + 1 :]
    plans = withholding.plan_group(others, half, rng, lift, other_trials=1) if lift else [[] for _ in range(half)]
    with_contender = [*skills[:place], contender, *skills[place + 1 :]]
    episodes = []
    for withheld in plans:
        episodes.append(([skill for skill in with_contender if skill.id not in withheld], withheld))
        episodes.append(([skill for skill in skills if skill.id not in withheld], [*withheld, contender.id]))
    return rng.sample(episodes, size)  # in a group of odd size, either side is as likely to be one short


def measure(library: Library, groups: Iterable[Sequence[Episode]], rules: ContestRules) -> None:
    """Add one step's groups to the contests. Only differences within a group count, so hard tasks cost no side."""
    playing = _playing(library, rules)
    for group in groups:
        for skill, contest in playing:
            own = [episode.outcome for episode in group if skill.id in episode.skill_ids]
            rivals = [episode.outcome for episode in group if skill.id in episode.withheld_ids]
            if not (own and rivals):
                contest.idle += 1
                continue
            sums = withholding.group_sums(group, skill.id)
            contest.evidence += GAIN * sums.extra_wins - GAIN**2 / 2 * sums.variance
            contest.groups += 1
            contest.idle = 0
            contest.wins += sum(own)
            contest.episodes += len(own)
            contest.rival_wins += sum(rivals)
            contest.rival_episodes += len(rivals)


def settle(library: Library, rules: ContestRules, step: int) -> None:
    """A winner takes its rival's place, and the others that wanted it start again, against the winner."""
    by_id = {skill.id: skill for skill in library.skills}
    for skill, contest in sorted(_open_contests(library), key=lambda pair: -pair[1].evidence):
        if skill.contest is not contest:  # it has just been started again
            continue
        contest.result = result_of(contest, rules)
        if contest.result == "won":
            library.move(skill, "active", step, "won its contest")
            if contest.rival in by_id and by_id[contest.rival].state != "retired":
                library.move(by_id[contest.rival], "retired", step, f"lost its place to {skill.id}")
            for sibling, other in _open_contests(library):
                if sibling.parent == skill.parent or (other.rival and other.rival == contest.rival):
                    _start_again(sibling, other, skill.id if sibling.parent else None, rules)
                elif is_near_copy(sibling.principle, skill.principle):  # its gain may be the winner's, counted twice
                    _start_again(sibling, other, other.rival, rules)
        elif contest.result != "open":
            library.move(
                skill, "retired", step, "lost its contest" if contest.result == "lost" else "contest undecided"
            )


def _start_again(skill: Skill, contest: Contest, rival: str | None, rules: ContestRules) -> None:
    """What it showed against another prompt no longer counts for it. One that is beaten already stays so."""
    if result_of(contest, rules) in ("open", "won"):
        skill.contest = Contest(rival, contest.retrieved_as, contest.about)


def replace_retired_rivals(library: Library, rules: ContestRules) -> None:
    """A contender whose rival has been retired meanwhile plays against its own absence."""
    live = {skill.id for skill in library.live()}
    for skill, contest in _open_contests(library):
        if contest.rival is not None and contest.rival not in live:
            _start_again(skill, contest, None, rules)
