"""Lift and the contest (ours): two uses of one randomised trial, at no extra episodes.

A GRPO group plays one task several times. Give its two halves different skills, and the difference in their success
says what those skills do. Lift asks that of the live skills, and the contest of a new one, which lessons.py has
written. docs/trials.md has the formulas.
"""

import functools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import chain, cycle, islice, zip_longest
from statistics import fmean
from typing import Any

from skillforge import edits, ranks
from skillforge.config import ContestRules, Rules
from skillforge.episodes import Episode, Task
from skillforge.rollout import Job
from skillforge.skills import Contest, Library, Lift, Skill, describe_events
from skillforge.stats import derive_seed, mean_outcome
from skillforge.text import shorten, terms

SUSPECT_HARM = 1.5  # past this evidence of harm, a skill is retrieved more often in training
LIFT_DECAY = 0.97  # the share of the evidence about a skill's lift that is kept from one step to the next

Group = list[tuple[list[Skill], list[str]]]  # for each episode: the skills that it sees, and the ids that it lacks


def plan_jobs(
    library: Library,
    tasks: list[Task],
    train: list[Task],
    rules: Rules,
    top_k: int,
    group_size: int,
    explore: bool,
    seed: int,
    step: int,
) -> list[Job]:
    """Retrieve skills for each task, and make a group of jobs for it. Without a trial they differ only in the seed.

    Contests choose their own tasks from `train`.
    """
    library.rank_by(rules.min_uses, moving_average=rules.fitness == "average")
    rng = random.Random(derive_seed(seed, "withhold", step))
    groups = draw_contests(library, train, rules, top_k, group_size, len(tasks), rng)
    tasks = tasks[len(groups) :]
    suspected = suspects(library.live(), rules) if rules.fitness == "lift" else set()
    retrieved = library.retrieve_for_training(tasks, top_k, group_size, suspected, explore)
    for task, skills in zip(tasks, retrieved, strict=True):
        is_split = rules.fitness == "lift"
        groups.append((task, lift_group(skills, group_size, rng) if is_split else [(skills, [])] * group_size))
    jobs = []
    for number, (task, group) in enumerate(groups):
        for member, (shown, withheld) in enumerate(group):
            jobs.append(Job(task, shown, derive_seed(seed, "grpo", step, number, member), withheld))
    return jobs


def credit(library: Library, groups: list[list[Episode]], rules: Rules) -> None:
    """Count each outcome for the skills that were shown, and for the trials that the groups held."""
    library.credit(chain(*groups))
    if rules.fitness == "lift":  # the rest of a contest's group is a trial of the skill that would be pushed out
        contenders = {skill.id for skill in library.in_state("contender")}
        rests = [[episode for episode in group if contenders.isdisjoint(episode.skill_ids)] for group in groups]
        measure_lift(library.live(), rests)
    if rules.promotion == "contest":
        measure_contests(library, groups, rules)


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


def group_sums(group: Sequence[Episode], skill_id: str) -> Lift:
    """What one group says of a skill that only some of its episodes were shown.

    Halves also differ by their other skills. For a useless skill the coin sets only the sign of its extra wins, so
    their square is their variance.
    """
    with_skill = [episode.outcome for episode in group if skill_id in episode.skill_ids]
    extra_wins = sum(with_skill) - len(with_skill) * fmean(episode.outcome for episode in group)
    return Lift(extra_wins, len(with_skill) * (1 - len(with_skill) / len(group)), extra_wins**2)


def measure_lift(skills: Iterable[Skill], groups: Iterable[Sequence[Episode]]) -> None:
    """Add one step's groups to the lift of each of `skills`."""
    samples = defaultdict(list)
    for group in groups:
        withheld = {skill_id for episode in group for skill_id in episode.withheld_ids}
        for skill_id in withheld:
            samples[skill_id].append(group_sums(group, skill_id))
    for skill in skills:
        extra_wins = sum(sample.extra_wins for sample in samples[skill.id])
        weight = sum(sample.weight for sample in samples[skill.id])
        variance = sum(sample.variance for sample in samples[skill.id])
        skill.lift.add(extra_wins, weight, variance, LIFT_DECAY)


def judge_by_lift(library: Library, rules: Rules, step: int) -> None:
    """In place of the paper's demote, retire and stabilise. A stable skill that harms is demoted and retired at once.

    A long skill stays: one bad line can make it harm, and an edit can mend that.
    """
    harmful = [skill for skill in library.live() if skill.state != "trial" and skill.lift.harm > rules.retire_harm]
    for skill in library.in_state("stable"):
        if skill.lift.z < rules.demote_z or skill in harmful:
            library.move(skill, "active", step, "demoted")
    if rules.retire:
        short = [skill for skill in harmful if not edits.is_long(skill)]
        for skill in sorted(short, key=lambda skill: -skill.lift.harm)[: rules.max_retirements]:
            library.move(skill, "retired", step, "harmful lift")
    for skill in library.in_state("active"):
        if skill.lift.z > rules.stable_z and skill not in harmful:
            library.move(skill, "stable", step, "stabilised")


# --- Which training tasks are alike ---


INDEXED = 5000  # of a larger split, this many stand for all


@functools.lru_cache(maxsize=2 * INDEXED)
def goal_words(goal: str) -> frozenset[str]:
    return frozenset(terms(shorten(goal, 1000)))


class Goals:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.by_id = {str(task.id): task for task in tasks}
        self.tasks = random.Random(0).sample(tasks, min(len(tasks), INDEXED))
        self.counts = Counter(word for task in self.tasks for word in goal_words(task.goal))

    def shape(self, goal: str) -> frozenset[str]:
        """Its words but the rarest, which is mostly a value such as a name."""
        return frozenset(sorted(goal_words(goal), key=lambda word: (self.counts[word], word))[1:])

    @functools.cached_property
    def shapes(self) -> Counter[frozenset[str]]:
        return Counter(self.shape(task.goal) for task in self.tasks)

    def telling(self, words: Iterable[str]) -> set[str]:
        """Those that mark a kind of task: several goals have them, but at most half."""
        return {word for word in words if 2 <= self.counts[word] <= len(self.tasks) / 2}

    def weight(self, words: Set[str]) -> float:
        return math.fsum(math.log((len(self.tasks) + 1) / self.counts[word]) for word in words if self.counts[word])

    def likeness(self, words: Set[str], others: Set[str]) -> float:
        """From 0 to 1: how much of `words` the `others` have, and how little else.

        A rare word that is missing counts for more. A rare word too many does not, since it is mostly a task's value.
        """
        shared = words & others
        if not self.weight(shared):
            return 0.0
        return round(self.weight(shared) / self.weight(words) * math.sqrt(len(shared) / len(others)), 9)


# --- The contest: a new skill gets in only by beating what is shown today, and by beating nothing ---


SCREEN = 8  # episodes, of which one must do better than the failure that the contender came from
STAKES = (0.55, 1.0)  # a bold bet proves a large gain soon, and a careful one outlasts the noise around a small one
GAIN = 0.2  # a contender that gains this much is lost at most once in --drop-odds, in each of its two tests
NEAREST = 200  # tasks that are looked at for one contender
MAX_IDLE = 100  # groups


def odds(gains: Iterable[float]) -> float:
    """Bet a share of your money on each gain, from -1 to 1. This is by how much the money grows.

    If the gains average 0 or less, it ever grows N-fold at most once in N, however tasks differ. So we may look at it
    after every group.
    """
    gains = list(gains)
    return fmean(math.prod(1 + stake * gain for gain in gains) for stake in STAKES)


def result_of(contest: Contest, rules: ContestRules) -> str:
    tests = (contest.over_today, contest.over_nothing)
    if all(_is_proven(gains, rules) for gains in tests):
        return "won"
    shortfalls = ([min((GAIN - gain) / (1 - GAIN), 1) for gain in gains] for gains in tests)
    if contest.result == "lost" or any(each and odds(each) >= rules.drop_odds for each in shortfalls):
        return "lost"
    return "undecided" if contest.groups >= rules.contest_groups or contest.idle >= MAX_IDLE else "open"


def _is_proven(gains: list[float], rules: ContestRules) -> bool:
    return bool(gains) and odds(gains) >= rules.admit_odds


def contests_of(library: Library) -> list[tuple[Skill, Contest]]:
    """The most promising first: by their evidence, and then by the number of tasks that they are known to fit."""
    contests = [(skill, skill.contest) for skill in library.in_state("contender") if skill.contest]
    return sorted(contests, key=lambda pair: (-pair[1].evidence, -len(pair[0].cues("helped"))))


def _playing(library: Library, rules: ContestRules) -> list[tuple[Skill, Contest]]:
    """The others wait."""
    return [pair for pair in contests_of(library) if result_of(pair[1], rules) == "open"][: rules.contests]


def _tasks_like(contest: Contest, goals: Goals, rng: random.Random) -> list[Task]:
    """Those that it has played least come first, and of them the most alike. Never the one that it came from."""

    def problem(task: Task) -> str:
        return str(task.family or task.id)

    known = [goals.by_id[name] for name in (contest.origin, *contest.played) if name in goals.by_id]
    played = Counter(map(problem, known))
    own = problem(goals.by_id[contest.origin]) if contest.origin in goals.by_id else None
    about = set(contest.about.split())  # with none, all tasks are alike, and so come in a random order
    others = [task for task in rng.sample(goals.tasks, len(goals.tasks)) if problem(task) != own]
    likeness = {task: goals.likeness(about, goal_words(task.goal)) for task in others}
    least = max(likeness.values(), default=0) / 2
    alike = sorted((task for task in others if likeness[task] >= least), key=lambda task: -likeness[task])
    turns = {}
    for task in alike[:NEAREST]:
        turns[task] = played[problem(task)]
        played[problem(task)] += 1
    return sorted(turns, key=lambda task: turns[task])


def _place_for(contest: Contest, today: list[Skill], admitted: list[Skill], top_k: int) -> int:
    """In its rival's place, else in that of the last skill that it pushes out, else at the end."""
    ids = [skill.id for skill in today]
    if contest.rival in ids:
        return ids.index(contest.rival)
    pushed_out = [place for place, skill in enumerate(today) if skill not in admitted]
    return max(pushed_out, default=top_k - 1) if len(today) == top_k else len(today)


def contest_group(
    today: list[Skill],
    contender: Skill,
    contest: Contest,
    place: int,
    size: int,
    rules: ContestRules,
    rng: random.Random,
) -> Group:
    """Half of it sees the contender in `place`. The others see what it has yet to beat there."""
    before, after = today[:place], today[place + 1 :]
    others: Group = []
    if place == len(today) or not _is_proven(contest.over_today, rules):
        others.append((today, [contender.id]))
    if place < len(today) and not _is_proven(contest.over_nothing, rules):
        others.append((before + after, [contender.id, today[place].id]))
    rng.shuffle(others)
    with_contender: Group = [([*before, contender, *after], [])] * ((size + 1) // 2)
    return with_contender + list(islice(cycle(others), size // 2))


def _changed(library: Library, skills: list[Skill]) -> Library:
    """A copy, with these skills in the place of those with their ids."""
    by_id = {skill.id: skill for skill in skills}
    return replace(library, skills=[by_id.get(skill.id, skill) for skill in library.skills])


def _groups_for(
    skill: Skill,
    contest: Contest,
    library: Library,
    goals: Goals,
    rules: ContestRules,
    top_k: int,
    size: int,
    seed: float,
) -> Iterator[tuple[Task, Group]]:
    """Its screen, or else its confirmation on the tasks that would retrieve it."""
    rng = random.Random(seed)
    if contest.to_beat is not None and contest.origin in goals.by_id:
        task = goals.by_id[contest.origin]
        today = library.retrieve(task, top_k)
        place = _place_for(contest, today, today, top_k)
        yield task, [([*today[:place], skill, *today[place + 1 :]], [])] * size
        return
    winner = replace(skill, state="active")
    changes = [winner]
    unhidden = library  # a cue may hide the rival from the very tasks that it harms, and it would never be judged
    for rival in library.skills:
        if rival.id == contest.rival:
            changes.append(replace(rival, state="retired"))
            unhidden = _changed(library, [replace(rival, extra=rival.extra | {"harmed_on": []})])
    as_if_won = _changed(library, changes)
    for task in _tasks_like(contest, goals, rng):
        today = library.retrieve(task, top_k)
        if contest.rival and contest.rival not in [other.id for other in today]:
            today = unhidden.retrieve(task, top_k)
        admitted = as_if_won.retrieve(task, top_k)
        if contest.rival in [other.id for other in today] if contest.rival else winner in admitted:
            place = _place_for(contest, today, admitted, top_k)
            yield task, contest_group(today, skill, contest, place, size, rules, rng)


def draw_contests(
    library: Library, train: Sequence[Task], rules: ContestRules, top_k: int, size: int, batch: int, rng: random.Random
) -> list[tuple[Task, Group]]:
    """Groups, dealt to the contenders in turn. Each at most doubles its count, since it may end soon.

    They leave a quarter of the `batch`, in which new failures can show.
    """
    playing = _playing(library, rules) if rules.promotion == "contest" and top_k else []
    goals = Goals(train if playing else [])
    places = batch - batch // 4
    queues = []
    for skill, contest in playing:
        most = min(max(3, contest.groups), rules.contest_groups - contest.groups, places)
        queues.append(list(islice(_groups_for(skill, contest, library, goals, rules, top_k, size, rng.random()), most)))
        contest.idle = 0 if queues[-1] else contest.idle + places
    return [group for group in chain(*zip_longest(*queues)) if group][:places]


def _screen(contest: Contest, own: list[Episode], to_beat: float) -> None:
    """A win on its own task is no evidence for it. But one that still fails there, at the same turn, is dropped."""
    contest.screened += len(own)
    fails_elsewhere = fmean(len(episode.turns) != contest.turns for episode in own) > 0.5
    if fails_elsewhere or any(episode.outcome > to_beat for episode in own):
        contest.to_beat = None
    elif contest.screened >= SCREEN:
        contest.result = "lost"


def _confirm(skill: Skill, contest: Contest, own: list[Episode], others: list[Episode], rules: ContestRules) -> None:
    """Only differences within a group count, so hard tasks cost no side. A test that it has passed is over."""
    today = [episode for episode in others if episode.withheld_ids == [skill.id]]
    nothing = [episode for episode in others if set(episode.skill_ids) <= set(own[0].skill_ids)]
    for gains, rivals in ((contest.over_today, today), (contest.over_nothing, nothing)):
        if rivals and not _is_proven(gains, rules):
            gains.append(round(mean_outcome(own) - mean_outcome(rivals), 4))
    if contest.rival and today and nothing:
        contest.rival_harm.append(round(mean_outcome(nothing) - mean_outcome(today), 4))
    contest.evidence = math.log(min(odds(contest.over_today), odds(contest.over_nothing)) or 1e-300)
    contest.played.append(str(own[0].task.id))
    contest.groups += 1
    contest.wins += sum(episode.outcome for episode in own)
    contest.episodes += len(own)
    contest.rival_wins += sum(episode.outcome for episode in others)
    contest.rival_episodes += len(others)


def measure_contests(library: Library, groups: Iterable[Sequence[Episode]], rules: ContestRules) -> None:
    """Add one step's groups to the contests."""
    contests = contests_of(library)
    for group in groups:
        for skill, contest in contests:
            own = [episode for episode in group if skill.id in episode.skill_ids]
            others = [episode for episode in group if skill.id in episode.withheld_ids]
            if own and others:
                _confirm(skill, contest, own, others, rules)
            elif own and contest.to_beat is not None:
                _screen(contest, own, contest.to_beat)
            elif any(skill.id in episode.dropped_ids for episode in group):  # it does not fit the prompt
                contest.groups += 1


def _retire_harmful_rival(library: Library, contest: Contest, rules: ContestRules, step: int) -> None:
    """Once the policy has learnt a rule, no correction beats an empty place. The false skill must still go."""
    if rules.retire and _is_proven(contest.rival_harm, rules):
        for rival in library.live():
            if rival.id == contest.rival and not edits.is_long(rival):
                library.move(rival, "retired", step, "did worse than no skill")


def settle_contests(library: Library, rules: ContestRules, step: int) -> None:
    """A winner takes its rival's place. Those that wanted the same place start again: one gain must not admit two."""
    by_id = {skill.id: skill for skill in library.skills}
    for skill, contest in contests_of(library):
        contest.result = result_of(contest, rules)
        if contest.result == "won":
            library.move(skill, "active", step, "won its contest")
            for rival in library.live():
                if rival.id == contest.rival and rules.retire:
                    library.move(rival, "retired", step, f"lost its place to {skill.id}")
            parent = by_id.get(skill.parent or "")
            for sibling, other in contests_of(library):
                same_parent = skill.parent and sibling.parent == skill.parent
                if same_parent or (other.about and other.about == contest.about):
                    other.over_today = []
                    other.rival_harm = []
                    other.evidence = 0.0
                    other.rival = skill.id if same_parent else other.rival
                if same_parent and parent and edits.is_long(parent):  # it must keep the winner's edit
                    sibling.principle = edits.rebased(parent.principle, sibling.principle, skill.principle)
                    sibling.parent = skill.id
        elif contest.result == "lost":
            library.move(skill, "retired", step, "lost its contest" if contest.groups else "failed its screen")
        elif contest.result == "undecided":
            library.move(skill, "retired", step, "contest undecided")
        if contest.result != "open":
            _retire_harmful_rival(library, contest, rules, step)
            contest.origin = ""  # an id may be the user's data, which an export must not carry
            contest.played = []


def decide_contests(library: Library, rules: ContestRules, step: int) -> list[dict[str, Any]]:
    """After every step, so that a winner need not wait for the next cycle. Prints and returns the events."""
    known = len(library.events)
    if rules.promotion == "contest":
        settle_contests(library, rules, step)
    for line in describe_events(library, library.events[known:]):
        ranks.say(line)
    return library.events[known:]


def replace_retired_rivals(library: Library) -> None:
    """Once its rival is gone, a contender's gain over that rival says nothing."""
    live = {skill.id for skill in library.live()}
    for _, contest in contests_of(library):
        if contest.rival is not None and contest.rival not in live:
            contest.rival = None
            contest.over_today = list(contest.over_nothing)
