"""The requests for skills that have no parent: SkillRL's growth, and a first library."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from skillforge.episodes import Episode
from skillforge.library.evidence import Evidence, describe_episode
from skillforge.library.teacher import ASK, FORM

_PER_TYPE = 3  # SkillRL's limit of new skills for a task type, in one cycle


def growth_request(environment: str, task_type: str | None, failures: Sequence[str]) -> str:
    opening = f"An agent plays {environment}, and often loses tasks of the type {task_type or 'general'}:"
    return "\n\n".join([opening, *failures, f"{ASK} {FORM}"])


def growth_requests(environment: str, evidence: Evidence, below: float, most: int) -> list[tuple[str, Any]]:
    """For each task type whose success is `below` this, a few requests that each show other failures."""
    requests = []
    for task_type, outcomes in evidence.outcomes.items():
        if fmean(outcomes) >= below:
            continue
        failures = evidence.of_type.get(task_type, [])
        for part in range(min(_PER_TYPE, most, len(failures))):
            request = growth_request(environment, task_type, failures[part::_PER_TYPE])
            requests.append((request, {"title": "Lesson", "task_type": task_type or None}))
    return requests


def seed_request(environment: str, task_type: str | None, episodes: Sequence[Episode]) -> str:
    of_type = f" of the type {task_type}" if task_type else ""
    opening = f"An agent plays {environment}. Some of its tasks{of_type}:"
    lesson = "Find what decided these tasks, and would decide others like them."
    return "\n\n".join([opening, *map(describe_episode, episodes), f"{lesson} {ASK} {FORM}"])
