"""Measuring lift. C/U mostly measures how easy a skill's tasks are. But a group already plays one task several times,
so withholding each skill from a few of those episodes is a small randomised trial, at no extra episodes.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from skillforge.episodes import Episode
from skillforge.library.lift import CLEAR_HARM, CLEAR_Z, Lift
from skillforge.library.skill import Skill
from skillforge.ranges import AtLeastOne, NotNegative, ZeroToOne


@dataclass(kw_only=True)
class LiftThresholds:
    HEADING = "lift"

    retire_harm: NotNegative = CLEAR_HARM
    """Under --fitness lift, a skill is retired when the evidence that it harms is over this."""
    stable_z: NotNegative = CLEAR_Z
    """Under --fitness lift, an active skill becomes stable when its lift is this many standard errors above zero."""
    demote_z: NotNegative = 1.0
    """Under --fitness lift, a stable skill becomes active when its lift falls below this many standard errors."""


@dataclass(kw_only=True)
class Withholding(LiftThresholds):
    withhold: AtLeastOne = 2
    """Under --fitness lift, the episodes of a group that go without each skill. At most half of them do."""
    split_share: ZeroToOne = 0.0
    """Above 0, lift is measured faster: this share of the groups deal their skills to two halves. No others test."""
    lift_trials: AtLeastOne | None = None
    """The most skills that one group tests, a contender included. Default: all. With 1 a group has only two prompts."""
    suspect_harm: NotNegative = 1.5
    """Past this evidence of harm a skill is tried more often, and withheld from half of each group."""
    lift_decay: ZeroToOne = 0.97
    """The share of the evidence about a skill's lift that is kept from one step to the next."""


def suspects(skills: Iterable[Skill], flags: Withholding) -> set[str]:
    """The ids of the skills that seem to harm, though not yet clearly."""
    return {skill.id for skill in skills if flags.suspect_harm < skill.lift.harm <= flags.retire_harm}


def plan_group(
    skills: Sequence[Skill], group_size: int, rng: random.Random, flags: Withholding, other_trials: int = 0
) -> list[list[str]]:
    """For each episode of a group, the ids that it goes without."""
    if flags.split_share:
        is_split = not other_trials and rng.random() < flags.split_share
        return split(skills if is_split else [], group_size, rng)
    half = group_size // 2
    suspected = suspects(skills, flags)
    if flags.lift_trials:
        shuffled = rng.sample(skills, len(skills))
        suspects_first = sorted(shuffled, key=lambda skill: skill.id not in suspected)
        skills = suspects_first[: flags.lift_trials - other_trials]
    counts = [half if skill.id in suspected else min(flags.withhold, half) for skill in skills]
    return withhold(skills, counts, group_size, rng)


def withhold(skills: Sequence[Skill], counts: Sequence[int], group_size: int, rng: random.Random) -> list[list[str]]:
    """Each skill is withheld from its count of episodes, drawn independently of the other skills."""
    withheld: list[list[str]] = [[] for _ in range(group_size)]
    for skill, count in zip(skills, counts, strict=True):
        for member in rng.sample(range(group_size), count):
            withheld[member].append(skill.id)
    return withheld


def split(skills: Sequence[Skill], group_size: int, rng: random.Random) -> list[list[str]]:
    """A coin for each skill says which half goes without it. So two prompts test them all."""
    halves: list[list[str]] = [[], []]
    for skill in skills:
        rng.choice(halves).append(skill.id)
    return [halves[member % 2].copy() for member in range(group_size)]


def group_sums(group: Sequence[Episode], skill_id: str) -> Lift:
    """What one group says of a skill that only some of its episodes were shown."""
    success = fmean(episode.outcome for episode in group)
    between_0_and_1 = fmean(episode.outcome * (1 - episode.outcome) for episode in group)  # such scores vary less
    variance = max(success * (1 - success) - between_0_and_1, 0) * len(group) / max(len(group) - 1, 1)
    with_skill = [episode.outcome for episode in group if skill_id in episode.skill_ids]
    weight = len(with_skill) * (1 - len(with_skill) / len(group))
    return Lift(sum(with_skill) - len(with_skill) * success, weight, weight * variance)


def measure(
    skills: Iterable[Skill], groups: Iterable[Sequence[Episode]], decay: float, in_halves: bool = False
) -> None:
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
        variance = sum(sample.extra_wins**2 if in_halves else sample.variance for sample in samples[skill.id])
        skill.lift.add(extra_wins, weight, variance, decay)
