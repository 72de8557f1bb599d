"""What the teacher is shown of training: recent failures, and the request to improve a skill."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from skillforge.episodes import Episode
from skillforge.library.skill import Skill
from skillforge.library.teacher import ASK, FORM
from skillforge.text import shorten


@dataclass
class Evidence:
    """Only training episodes are ever added."""

    of_skill: dict[str, list[str]] = field(default_factory=dict)  # id -> its latest failures, as text
    of_type: dict[str, list[str]] = field(default_factory=dict)
    outcomes: dict[str, list[bool]] = field(default_factory=dict)  # task type -> results since the last cycle

    def add(self, episodes: Iterable[Episode], keep: int) -> None:
        for episode in episodes:
            if episode.error is not None:
                continue
            task_type = episode.task.type or ""
            self.outcomes.setdefault(task_type, []).append(episode.success)
            if episode.success:
                continue
            failure = describe_episode(episode)
            _remember(self.of_type.setdefault(task_type, []), failure, keep)
            for skill_id in episode.skill_ids:
                _remember(self.of_skill.setdefault(skill_id, []), failure, keep)


def _remember(latest: list[str], text: str, keep: int) -> None:
    """`latest` stays the last `keep` distinct texts."""
    if text in latest:
        latest.remove(text)
    latest.append(text)
    while len(latest) > keep:
        del latest[0]


def describe_episode(episode: Episode) -> str:
    """Goal, every action, the outcome and the last observations. Whatever is shortened says so."""
    actions = "; ".join(shorten(turn.action or "(no action)", 200) for turn in episode.turns)
    last = " / ".join(shorten(turn.result, 400) for turn in episode.turns[-2:])
    outcome = "Won with" if episode.success else "Failed with"
    return f"Task: {shorten(episode.task.goal, 1000)}\nActions: {shorten(actions, 3000)}\n{outcome}: {last}"


def mutation_request(environment: str, parent: Skill, fitness: float, failures: Sequence[str]) -> str:
    paragraphs = [f"An agent plays {environment}."]
    if failures:
        paragraphs += ["Some episodes that it lost:", *failures]
    condition = f" When: {parent.when_to_apply}" if parent.when_to_apply else ""
    record = f"It won {parent.successes} of the {parent.uses} episodes that showed it (fitness {fitness:.2f})."
    paragraphs.append(f'Its rule is "{parent.title}": {parent.principle}{condition}\n{record}')
    paragraphs.append(f"{ASK} {FORM} The rule to improve: {parent.principle}")
    return "\n\n".join(paragraphs)
