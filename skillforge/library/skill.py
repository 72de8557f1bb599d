"""The record of one skill."""

from dataclasses import asdict, dataclass, field
from typing import Any

from skillforge.library.lift import SAVED_AS, Lift


@dataclass
class Skill:
    id: str
    title: str
    principle: str
    when_to_apply: str = ""
    task_type: str | None = None  # None: a general skill
    state: str = "active"  # trial, active, stable or retired
    uses: int = 0  # U: episodes that retrieved it
    successes: int = 0  # C: those of them that succeeded
    generation: int = 0
    parent: str | None = None
    average: float = 0.5  # moving average of success, for --fitness average
    extra: dict[str, Any] = field(default_factory=dict)  # keys of the user's own, kept as they are
    lift: Lift = field(default_factory=Lift)  # measured only under --fitness lift

    def fitness(self, min_uses: int = 5) -> float:
        """C/U, and 0.5 until there is some evidence."""
        return self.successes / self.uses if self.uses >= max(min_uses, 1) else 0.5

    def record(self) -> dict[str, Any]:
        """As it is saved."""
        record = asdict(self)
        sums = record.pop("lift")
        if any(sums.values()):
            record["lift"] = {SAVED_AS[name]: value for name, value in sums.items()}
        extra = record.pop("extra")
        return record | extra

    @property
    def text(self) -> str:
        return f"{self.title} {self.principle} {self.when_to_apply}"
