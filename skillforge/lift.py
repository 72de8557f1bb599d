"""A skill's lift (ours): how much more often its tasks are won with it than without it.

C/U mostly measures how easy a skill's tasks are. But a group already plays one task several times, so withholding each
skill from a few of those episodes is a small randomised trial, at no extra episodes.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skillforge.episodes import Episode
    from skillforge.skills import Skill

CLEAR_Z = 2.75  # well above 1.96, since every skill is looked at again in every cycle
CLEAR_HARM = 5.0
HARM_EFFECT = 0.7  # the loss, in log-odds, that `harm` is quickest to find


@dataclass
class Lift:
    """Fading sums over groups, with x = shown and y = success. The lift is the slope a / b."""

    a: float = 0.0  # sum of (x - mean x) y
    b: float = 0.0  # sum of (x - mean x)^2
    v: float = 0.0  # the variance of `a` if the skill does nothing
    harm: float = 0.0  # a CUSUM: the log-likelihood ratio of harm to no effect, since it was last zero

    def add(self, a: float, b: float, v: float, decay: float) -> None:
        """One step's sums. Older steps fade, since what a skill does changes as the policy learns."""
        self.harm = max(0.0, self.harm - HARM_EFFECT * a - HARM_EFFECT**2 / 2 * v)
        self.a, self.b, self.v = decay * self.a + a, decay * self.b + b, decay**2 * self.v + v

    @property
    def z(self) -> float:
        return self.a / math.sqrt(self.v) if self.v else 0.0

    def interval(self) -> tuple[float, float, float] | None:
        """The lift, as a share of episodes, and its 95% interval. None if it was never measured."""
        if not self.b:
            return None
        estimate = self.a / self.b
        margin = 1.96 * math.sqrt(self.v + 0.25) / self.b  # a few groups that were all won do not prove a lift of 0
        return estimate, max(-1.0, estimate - margin), min(1.0, estimate + margin)

    def verdict(self) -> str:
        if self.harm > CLEAR_HARM or self.z < -CLEAR_Z:
            return "harms"
        return "helps" if self.z > CLEAR_Z else "not enough evidence"

    def describe(self) -> str:
        found = self.interval()
        return "{:+.2f} [{:+.2f}, {:+.2f}] ".format(*found) + self.verdict() if found else "not measured"


def withhold(skills: Sequence[Skill], counts: Sequence[int], group_size: int, rng: random.Random) -> list[list[str]]:
    """For each episode of a group, the ids that it goes without. Each skill is drawn on its own, `counts` times."""
    drawn = [rng.sample(range(group_size), count) for count in counts]
    pairs = list(zip(skills, drawn, strict=True))
    return [[skill.id for skill, members in pairs if member in members] for member in range(group_size)]


def measure(skills: Iterable[Skill], groups: Iterable[Sequence[Episode]], decay: float) -> None:
    """Add one step's groups to the lift of each of `skills`."""
    samples = defaultdict(list)
    for group in groups:
        won = fmean(episode.success for episode in group)
        variance = won * (1 - won) * len(group) / max(len(group) - 1, 1)
        for skill_id in {skill_id for episode in group for skill_id in episode.withheld_ids}:
            shown = [episode.success for episode in group if skill_id in episode.skill_ids]
            b = len(shown) * (1 - len(shown) / len(group))
            samples[skill_id].append((sum(shown) - len(shown) * won, b, b * variance))
    for skill in skills:
        a, b, v = (sum(sample[part] for sample in samples[skill.id]) for part in range(3))
        skill.lift.add(a, b, v, decay)
