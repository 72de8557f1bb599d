"""A skill's lift (ours): how much more often its tasks are won with it than without it. withholding.py measures it."""

import math
from dataclasses import dataclass

CLEAR_Z = 2.75  # well above 1.96, since every skill is looked at again in every cycle
CLEAR_HARM = 5.0
HARM_EFFECT = 0.7  # the loss, in log-odds, that `harm` is quickest to find
_LEAST_VARIANCE = 1.0  # about three groups' worth. Without this floor, sums that fade together would keep their z
SAVED_AS = {"extra_wins": "a", "weight": "b", "variance": "v", "harm": "harm"}  # the keys in a skills file


@dataclass
class Lift:
    """Fading sums over groups. The lift is extra_wins / weight: the slope of success against being shown."""

    extra_wins: float = 0.0  # wins with the skill, beyond what its groups' mean success would give
    weight: float = 0.0  # the sum of (shown - the share of its group that was shown it)^2
    variance: float = 0.0  # of `extra_wins`, if the skill does nothing
    harm: float = 0.0  # a CUSUM: the log-likelihood ratio of harm to no effect, since it was last zero

    def add(self, extra_wins: float, weight: float, variance: float, decay: float) -> None:
        """One step's sums. Older steps fade, since what a skill does changes as the policy learns."""
        self.harm = max(0.0, self.harm - HARM_EFFECT * extra_wins - HARM_EFFECT**2 / 2 * variance)
        self.extra_wins = decay * self.extra_wins + extra_wins
        self.weight = decay * self.weight + weight
        self.variance = decay**2 * self.variance + variance

    @property
    def z(self) -> float:
        """The lift in standard errors."""
        return self.extra_wins / math.sqrt(max(self.variance, _LEAST_VARIANCE))

    def interval(self) -> tuple[float, float, float] | None:
        """The lift, as a share of episodes, and its 95% interval. None if it was never measured."""
        if not self.weight:
            return None
        estimate = self.extra_wins / self.weight
        margin = 1.96 * math.sqrt(self.variance + 0.25) / self.weight  # a few groups, all won, prove no lift of 0
        return estimate, max(-1.0, estimate - margin), min(1.0, estimate + margin)

    def verdict(self) -> str:
        has_faded = self.variance < _LEAST_VARIANCE  # `harm` itself does not fade
        if (self.harm > CLEAR_HARM and not has_faded) or self.z < -CLEAR_Z:
            return "harms"
        return "helps" if self.z > CLEAR_Z else "not enough evidence"

    def describe(self) -> str:
        interval = self.interval()
        if not interval:
            return "not measured"
        estimate, low, high = interval
        return f"{estimate:+.2f} [{low:+.2f}, {high:+.2f}] {self.verdict()}"
