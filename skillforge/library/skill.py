"""The record of one skill."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from skillforge.library import examples
from skillforge.library.contest_record import Contest
from skillforge.library.lift import SAVED_AS, Lift


@dataclass
class Skill:
    id: str
    title: str
    principle: str
    when_to_apply: str = ""
    task_type: str | None = None  # None: a general skill
    state: str = "active"  # trial, active, stable or retired; or contender, while it plays its contest
    uses: int = 0  # U: episodes that retrieved it
    successes: float = 0  # C: those of them that succeeded. Under --reward score, the sum of their scores
    generation: int = 0
    parent: str | None = None
    average: float = 0.5  # moving average of success, for --fitness average
    extra: dict[str, Any] = field(default_factory=dict)  # keys of the user's own, kept as they are
    lift: Lift = field(default_factory=Lift)  # measured only under --fitness lift
    contest: Contest | None = None  # only under --promotion contest

    def fitness(self, min_uses: int = 5, moving_average: bool = False) -> float:
        """C/U or its moving average, and 0.5 until there is some evidence."""
        if moving_average and self.uses >= min_uses:
            return self.average
        return self.successes / self.uses if self.uses >= max(min_uses, 1) else 0.5

    def tried_elsewhere(self, parent: str | None) -> bool:
        """A contest for another skill's place, not won, says nothing of how its rule would do in this one."""
        return self.contest is not None and self.contest.result != "won" and self.parent != parent

    def record(self) -> dict[str, Any]:
        """As it is saved."""
        record = asdict(self)
        sums = record.pop("lift")
        if any(sums.values()):
            record["lift"] = {SAVED_AS[name]: value for name, value in sums.items()}
        if self.contest is None:
            del record["contest"]
        extra = record.pop("extra")
        return record | extra

    @property
    def text(self) -> str:
        return f"{self.title} {self.principle} {self.when_to_apply}"

    @property
    def search_text(self) -> str:
        text = self.contest.retrieved_as if self.contest and self.contest.retrieved_as else self.text
        return f"{text} {examples.search_text(self.extra)}" if "examples" in self.extra else text


def describe(skill: Skill, goal: str = "") -> str:
    """As the agent reads it. Of the examples that a skill carries, it shows the one nearest to the task's goal."""
    condition = f" When: {skill.when_to_apply}" if skill.when_to_apply else ""
    example = examples.nearest(skill.extra, goal) if "examples" in skill.extra else ""
    return f"- {skill.title}: {skill.principle}{condition}{example}"


def as_prompt(skills: Sequence[Skill], goal: str = "") -> str:
    return "\n".join(["Skills:", *(describe(skill, goal) for skill in skills)]) if skills else ""
